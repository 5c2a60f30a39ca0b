"""From a training tool's config to cases, and back to what their results can be trusted for."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import ceil, inf
from pathlib import Path

from steptime.api.bounds import qualified
from steptime.formats.configs.read import TrainingConfig, read_training_config
from steptime.prediction.job import prepare
from steptime.spec.case import Train
from steptime.spec.device import device_of
from steptime.spec.errors import SteptimeError
from steptime.spec.fields import choices, expand
from steptime.spec.result import Result
from steptime.spec.train import ROLLOUT_SERVER_FIELDS

# Fields that a bare transformers loop does not run.
_TOOL_FEATURES = (
    *("fused_kernels", "fused_lora", "dora", "modules_to_save", "quantization", "quantize_experts"),
    *("sync_each_batch", "optimizer_in_backward"),
)
_OF_A_ROLLOUT_SERVER = {*ROLLOUT_SERVER_FIELDS, "generation_tensor_parallel"}


@dataclass(frozen=True)
class Config(TrainingConfig):
    """A training config, read. `cases()` says what to predict, and `qualify()` what the prediction leaves open."""

    def under(self, fields: Mapping[str, object]) -> "Config":
        """The file as its tool would take it with the `method` and `objective` of `fields`, where they name one.

        The method decides which weights are upcast, and the objective which keys are read.
        """
        lists = {name: choices(name, fields[name]) for name in ("method", "objective") if fields.get(name) is not None}
        single = {name: values[0] for name, values in lists.items() if len(values) == 1}
        checked = Train(model="any").replace(**single).given()
        changed = {name: checked[name] for name in single if checked[name] != self.fields.get(name)}
        return Config(**vars(self.reread({**self.overrides, **changed}))) if changed and self.reread else self

    def merged(self, **fields: object) -> dict[str, object]:
        """The file's fields under those given, as `steptime.spec.fields.expand` takes them."""
        given = {name: value for name, value in fields.items() if value is not None}
        # A list of one keeps a comma in a path from starting a sweep.
        merged: dict[str, object] = {name: [value] for name, value in self.fields.items() if name not in given}
        if "tokens" in given:
            merged.pop("epochs", None)
        if "lora_targets" in self.assumed and self.targets_follow_model and "engine" not in given:
            # The engine knows the model, and the file's reader does not.
            merged.pop("lora_targets", None)
        if "generation_engine" in self.assumed and given.keys() & _OF_A_ROLLOUT_SERVER:
            merged.pop("generation_engine", None)
        if "engine" in given:
            merged.pop("engine_version", None)
        if "gpus" in given:
            merged.pop("nodes", None)
        if "model" not in merged | given:
            raise SteptimeError(f"{self.path} names no model; give MODEL too")
        return merged | given

    def cases(self, **fields: object) -> list[Train]:
        """One case for each combination of `fields`, which override the file."""
        given = {name for name, value in fields.items() if value is not None}
        # Reading the file again also opens those that it points to, so it is done once for each way to read it.
        readings: dict[tuple[str, str], Config] = {}
        cases = []
        for case in self._expanded(fields):
            own = {name: [getattr(case, name)] for name in given}
            if (way := (case.method, case.objective)) not in readings:
                readings[way] = self.under(own)
            config = readings[way]
            as_read = case if config is self else config._expanded(own)[0]
            cases.append(config._sized(config._padded(config._completed(as_read, given)), given))
        return cases

    def in_bare_loop(self, case: Train) -> tuple[Train, str]:
        """The nearest case that `measure` runs without the tool, and a sentence on the difference."""
        dropped = ("engine", "engine_version", *_TOOL_FEATURES)
        own = {name: value for name, value in case.given().items() if name not in dropped}
        if case.attention == "flash3":
            own["attention"] = "flash"
        left_out = [name for name in _TOOL_FEATURES if case.effective().get(name)]
        without = f", without {', '.join(left_out)}" if left_out else ""
        return Train(**own), f"{self.tool} itself is not run; its settings run in a bare transformers loop{without}."

    def qualify(self, result: Result) -> Result:
        """`result` with warnings about what its case leaves out, and `fits` undecided where that could change it."""
        if result.status == "error":
            return result
        left_out = (*self.unmodelled, *self.savings)
        if self.unmodelled:
            result = replace(result, tags=result.tags | {"unmodelled": "; ".join(self.unmodelled)})
        if result.source != "predicted":
            not_run = (f"Not run: {', '.join(left_out)}.",) if left_out else ()
            return replace(result, warnings=(*result.warnings, *not_run))
        return qualified(result, self.effects, self.cautions, self.fields)

    def notes(self) -> list[str]:
        """How the file was read, for the user."""
        defaults = ", ".join(f"{name} {str(self.fields[name]).lower()}" for name in self.assumed)
        read = f"Read {self.path} as {self.tool}" + (f", whose defaults are {defaults}." if defaults else ".")
        return [read, *self.remarks]

    def _expanded(self, fields: Mapping[str, object]) -> list[Train]:
        return [case for case in expand(**self.merged(**fields) | {"kind": "train"}) if isinstance(case, Train)]

    def _completed(self, case: Train, given: set[str]) -> Train:
        """With what the tool works out once it knows the model and the GPUs."""
        if self.global_batch and "accumulation" not in given:
            case = case.replace(accumulation=ceil(self.global_batch / (case.batch * case.data_parallel)))
        if self.follows_device and case.device and "precision" not in given and not device_of(case).supports("bf16"):
            case = case.replace(precision=case.precision.replace("bf16", "fp16"))
        if self.has_images and "images" not in given and _has_room_for_an_image(case):
            case = case.replace(images=1)
        return case

    def _padded(self, case: Train) -> Train:
        """Padding is work like any other, so it counts as tokens."""
        if not self.pads_to_cap or case.packing or not case.mean_seq:
            return case
        return case.replace(mean_seq=None, tokens=case.tokens and round(case.tokens * case.seq / case.mean_seq))

    def _sized(self, case: Train, given: set[str]) -> Train:
        """With the job's tokens, where the dataset's size alone does not give them."""
        if case.tokens:
            return case
        tokens = case.job_tokens * self.generations
        length = case.seq if case.packing else case.mean_seq or case.seq
        samples = case.rollouts or case.data_parallel * case.batch * case.accumulation
        step_tokens = samples * case.sample_sequences * length
        if self.max_epoch_steps:
            tokens = min(case.epochs * self.max_epoch_steps * step_tokens, tokens or inf)
        elif self.max_steps and not (case.samples and "epochs" in given):
            tokens = self.max_steps * step_tokens
        return case if tokens == case.job_tokens else case.replace(tokens=round(tokens), samples=None, epochs=1)


def read_config(path: Path | str) -> Config:
    """Read an Axolotl, LLaMA-Factory, ms-swift, torchtune, TRL or Trainer config, with the files that it points to."""
    return Config(**vars(read_training_config(path)))


def _has_room_for_an_image(case: Train) -> bool:
    """A stand-in for the model may have no vision tower, and a short sample no room."""
    try:
        prepare(case.replace(images=1))
    except SteptimeError:
        return False
    return True
