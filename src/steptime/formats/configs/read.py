"""Recognises which tool a training config is for, and reads it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from steptime.formats.configs import axolotl, llamafactory, llamafactory_v1, swift, torchtune, trainer, trl
from steptime.formats.configs.effects import Effect
from steptime.formats.configs.settings import Findings, Settings, load_mapping, parse_mapping
from steptime.spec.errors import SteptimeError, either
from steptime.spec.paths import user_path

#: Each is a module with a NAME, its ENGINE, the MARKS (keys) that identify it, and read(settings).
TOOLS = {
    "axolotl": axolotl,
    "llama-factory": llamafactory,
    "llama-factory-v1": llamafactory_v1,
    "ms-swift": swift,
    "torchtune": torchtune,
    "trl": trl,
    "trainer": trainer,
}
# These name their model with the key `model`, which no other tool has.
_WITH_MODEL_KEY = ("torchtune", "llama-factory-v1", "ms-swift")
_TRAINER_SIZES = ("per_device_train_batch_size", "num_train_epochs")
_NOT_TRAINING = {
    "zero_optimization": "a DeepSpeed config; give the training config whose deepspeed key points to it",
    "distributed_type": "an accelerate config; give a training config whose accelerate_config key points to it",
    "architectures": "a model's config; give it as MODEL",
    "log_history": "a trainer_state.json; read it with `steptime import`",
}
# Many tools extend TrainingArguments. One that has its own words for the method or the sizes is not TRL or Trainer.
_DECIDING_KEY = re.compile(r"lora|peft|adapter|tun(er|ing)|batch|seq_?len|max_?len|^model$|^pretrain|quant|4bit")


@dataclass(frozen=True)
class TrainingConfig:
    path: Path
    #: With the version whose defaults were taken.
    tool: str
    #: Fields of a Train case.
    fields: dict[str, object]
    #: Settings that no field describes.
    unmodelled: tuple[str, ...]
    #: Further such settings, which can only save some time and memory, as fused kernels do.
    savings: tuple[str, ...]
    #: The fields that took the tool's default.
    assumed: tuple[str, ...]
    remarks: tuple[str, ...]
    max_steps: int | None
    #: Every row is padded to the cap, however short its sample.
    pads_to_cap: bool
    #: The rest are as in `Findings`.
    effects: dict[str, Effect] = field(default_factory=dict)
    cautions: tuple[str, ...] = ()
    global_batch: int | None = None
    has_images: bool = False
    follows_device: bool = False
    targets_follow_model: bool = False
    max_epoch_steps: int | None = None
    generations: int = 1
    overrides: Mapping[str, object] = field(default_factory=dict)
    #: Reads the same file with other `overrides`.
    reread: "Callable[[Mapping[str, object]], TrainingConfig] | None" = field(default=None, compare=False, repr=False)


def read_training_config(path: Path | str) -> TrainingConfig:
    """`path` may start with a tool's name and a colon, as in trl:sft.yaml, where the keys leave the tool in doubt."""
    prefix, colon, rest = str(path).partition(":")
    named, path = (prefix, Path(rest)) if colon and prefix in TOOLS else (None, Path(path))
    return _read(load_mapping(user_path(path)), path, named, {}, reads_files=True)


def read_training_bytes(raw: bytes, name: str, tool: str | None = None) -> TrainingConfig:
    """Opens no file: settings that the config keeps in another one count as unmodelled. `tool` is one of `TOOLS`."""
    path = Path(name)
    return _read(parse_mapping(raw, path), path, tool, {}, reads_files=False)


def _read(
    values: Mapping[Any, Any], path: Path, named: str | None, overrides: Mapping[str, object], *, reads_files: bool
) -> TrainingConfig:
    found = Findings(reads_files=reads_files, overrides=overrides)
    settings = Settings(values, user_path(path) if reads_files else path, found)
    tool = named or _recognise(settings)
    reader = TOOLS[tool]
    settings.put("engine", reader.ENGINE)
    reader.read(settings)
    if not named:
        _check_recognised(settings, tool)
    return TrainingConfig(
        path=path,
        tool=reader.NAME,
        fields=found.fields,
        unmodelled=tuple(dict.fromkeys(found.unmodelled)),
        savings=tuple(dict.fromkeys(found.savings)),
        assumed=tuple(found.assumed),
        remarks=tuple(found.remarks),
        max_steps=found.max_steps,
        pads_to_cap=found.pads_to_cap,
        effects=found.effects,
        cautions=tuple(found.cautions),
        global_batch=found.global_batch,
        has_images=found.has_images,
        targets_follow_model=found.targets_follow_model,
        follows_device=found.follows_device,
        max_epoch_steps=found.max_epoch_steps,
        generations=found.generations,
        overrides=overrides,
        reread=partial(_read, values, path, tool, reads_files=reads_files),
    )


def _recognise(settings: Settings) -> str:
    if not settings.has("base_model", "model_name_or_path", *_TRAINER_SIZES):
        for key, what in _NOT_TRAINING.items():
            if settings.has(key):
                raise SteptimeError(f"{settings.path} is {what}")
    marks = {tool: sorted(reader.MARKS.intersection(settings.values)) for tool, reader in TOOLS.items()}
    if settings.has("model") and not settings.has("base_model", "model_name_or_path"):
        return _recognise_by_model(settings, [tool for tool in _WITH_MODEL_KEY if marks[tool]])
    if settings.has("policy_model", "checkpointer") and marks["torchtune"]:
        return "torchtune"
    if marks["axolotl"] and not settings.has("model_name_or_path", "per_device_train_batch_size"):
        # Axolotl shares many keys with TRL, but neither of these two.
        marks["trl"] = []
    tools = [tool for tool in ("axolotl", "llama-factory", "trl") if marks[tool]]
    if len(tools) > 1:
        evidence = " and ".join(f"{marks[tool][0]} ({tool})" for tool in tools)
        fix = either(f"{tool}:{settings.path}" for tool in tools)
        raise SteptimeError(f"{settings.path} is ambiguous: it has {evidence}. Name the tool, as in {fix}")
    if tools:
        return tools[0]
    if not settings.has("model_name_or_path", "output_dir", *_TRAINER_SIZES):
        raise _unknown_tool(settings, "has no key of a tool that is read")
    if marks["trainer"]:
        return "trainer"
    if settings.has("dataset"):
        return "llama-factory"
    # TRL's command reads YAML, and the example scripts of transformers read only JSON.
    is_yaml = settings.path.suffix.lower() != ".json"
    return "trl" if settings.has("packing") or (is_yaml and settings.has("dataset_name")) else "trainer"


def _recognise_by_model(settings: Settings, marked: list[str]) -> str:
    model = settings.values["model"]
    if isinstance(model, dict) and "_component_" in model:
        return "torchtune"
    marked = [tool for tool in marked if tool != "torchtune"]
    if isinstance(model, str) and (marked or (settings.has("dataset") and settings.has(*_TRAINER_SIZES))):
        return marked[0] if marked else "ms-swift"
    raise _unknown_tool(settings, "is for a tool that is not read")


def _check_recognised(settings: Settings, tool: str) -> None:
    unknown, is_generic = settings.found.unknown_keys, tool in ("trl", "trainer")
    deciding = [key for key in unknown if is_generic and _DECIDING_KEY.search(key)]
    if deciding or len(unknown) > max(1, len(settings.values) / 4):
        keys = ", ".join((deciding or unknown)[:5])
        raise _unknown_tool(
            settings, f"seems to be for a tool that is not read, since {TOOLS[tool].NAME} has no {keys}"
        )


def _unknown_tool(settings: Settings, why: str) -> SteptimeError:
    return SteptimeError(
        f"{settings.path} {why}. Give its settings as flags or, if it is for {either(TOOLS)},"
        f" name the tool, as in trl:{settings.path}"
    )
