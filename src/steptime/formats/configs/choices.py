"""Choices that all the tools spell alike, since they pass them on to transformers and peft."""

import re
from math import prod

from steptime.formats.configs import effects
from steptime.formats.configs.adapters import read_targets as read_targets
from steptime.formats.configs.distributed import DistributedBackend
from steptime.formats.configs.distributed import add_offload as add_offload
from steptime.formats.configs.settings import Settings
from steptime.spec.dtypes import TORCH_DTYPE_NAMES

_OPTIMIZERS = {
    "adamw_torch": "adamw",
    "adamw_hf": "adamw",
    "adamw_torch_fused": "adamw-fused",
    "adamw_apex_fused": "adamw-fused",
    "adamw_8bit": "adamw-8bit",
    "adamw_bnb_8bit": "adamw-8bit",
    "adamw_torch_8bit": "adamw-8bit",
    "adamw_torch_4bit": "adamw-4bit",
    "paged_adamw_8bit": "paged-adamw-8bit",
    "paged_adamw_32bit": "paged-adamw",
    "adafactor": "adafactor",
    "muon": "muon",
    "sgd": "sgd",
}
_SLIGHT_PADDING = 128


def read_model(settings: Settings, key: str) -> None:
    if model := settings.text(key):
        # A bare name such as gpt2 must not pick up a folder of that name far above the config.
        beside = settings.path.parent / model
        located = settings.locate(model) if "/" in model or model.endswith(".json") else None
        is_beside = settings.found.reads_files and beside.is_dir()
        settings.put("model", str(located or (beside if is_beside else model)))


def read_optimizer(settings: Settings, key: str, default: str = "adamw_torch_fused") -> None:
    """The default is that of transformers under torch 2.8 or later."""
    name = settings.text(key, default=default).lower()
    if name not in _OPTIMIZERS:
        settings.unmodelled(key, name, effects.LAYERWISE_UPDATE if "lomo" in name else effects.OTHER_OPTIMIZER)
    settings.put("optimizer", _OPTIMIZERS.get(name, "adamw-8bit" if name.endswith("8bit") else "adamw-fused"), key)


def put_attention(settings: Settings, name: str, *keys: str) -> None:
    """`name` is an attn_implementation of transformers, perhaps a kernel on the Hub."""
    attention = "eager" if name == "eager" else "sdpa"
    if re.search("flash|flex|xformers|sage", name):
        # All of these skip what a mask hides, as FlashAttention does.
        attention = "flash3" if re.search(r"flash\w*(-attn)?_?[34]", name) else "flash"
    if "flash" not in name and name not in ("eager", "sdpa", "", "auto"):
        settings.unmodelled(next(key for key in keys if settings.enabled(key)), name, effects.OTHER_KERNEL)
    settings.put("attention", attention, *keys)


def put_layout(settings: Settings, replicas: int = 1, **degrees: int) -> None:
    """Degrees of parallelism by field. The file then needs at least as many GPUs as they take."""
    for name, degree in degrees.items():
        if degree > 1:
            settings.put(name, degree)
    experts = degrees.pop("expert_parallel", 1)
    if (gpus := prod(degrees.values()) * replicas * experts) > 1:
        settings.put("gpus", gpus)


def note_images(settings: Settings, key: str, *, trains_vision: bool) -> None:
    settings.found.has_images = True
    settings.unmodelled(key, "how many images a sample has, and their size; one is assumed", effects.IMAGES)
    if trains_vision:
        settings.put("train_vision", True)


def read_fp8(settings: Settings, key: str) -> None:
    """Call it once `method` and `precision` are set. A case in fp8 has master weights."""
    fields = settings.fields
    if not settings.flag(key):
        return
    if fields["method"] == "full" and fields["precision"].startswith(("mixed", "amp")):
        settings.put("precision", "fp8")
    else:
        settings.unmodelled(key, "fp8 matmuls", effects.OTHER_KERNEL)


def read_dtype(settings: Settings, *keys: str) -> str | None:
    """The format that weights are loaded in: fp32, bf16, fp16, auto (the checkpoint's), or None when omitted."""
    name = settings.text(*keys).lower().removeprefix("torch.")
    if name and name not in (*TORCH_DTYPE_NAMES, *TORCH_DTYPE_NAMES.values(), "auto"):
        raise settings.invalid(keys, "auto, bfloat16, float16 or float32")
    return TORCH_DTYPE_NAMES.get(name, name) or None


def put_precision(
    settings: Settings, weights: str, cast: str | None, backend: DistributedBackend, *keys: str, tf32: bool
) -> None:
    """For a run that holds `weights` and asks for 16-bit arithmetic with `cast`. Call it once `method` is set."""
    method, autocast = settings.fields["method"], backend.dtype or cast
    precision = settings.put("precision", _precision(weights, autocast, backend, method == "full", tf32), *keys)
    if method == "lora" and precision in ("bf16", "fp16"):
        settings.put("autocast", precision == autocast)


def _precision(weights: str, autocast: str | None, backend: DistributedBackend, full: bool, tf32: bool) -> str:
    # DeepSpeed casts the model to 16 bits and keeps an fp32 master copy. Under FSDP, accelerate upcasts the trainable
    # shards to fp32 and gathers them in 16 bits. Otherwise the weights stay as they are.
    if autocast and (backend.name == "deepspeed" or (backend.name == "fsdp" and full and backend.upcasts)):
        return f"mixed-{autocast}"
    if weights == "fp32":
        return f"amp-{autocast}" if autocast else "tf32" if tf32 else "fp32"
    return autocast or weights


def read_checkpointing_options(settings: Settings, *keys: str) -> None:
    options = settings.section(*keys)
    if options.flag("offload"):
        add_offload(settings, "activations")
    if options.flag("selective") and settings.fields.get("checkpointing"):
        settings.put("checkpointing", "selective")
    if options.count("every_n_layers") > 1:
        options.unmodelled("every_n_layers", effect=effects.FEWER_CHECKPOINTS)
    options.finish("use_reentrant preserve_rng_state determinism_check debug")


def read_padding(settings: Settings, *, to_cap: bool = False) -> None:
    """Call it once `seq` is set."""
    key = "pad_to_multiple_of"
    multiple = settings.count(key) if settings.enabled(key) and settings.text(key) != "auto" else 1
    if to_cap or multiple >= settings.fields["seq"] > _SLIGHT_PADDING:
        settings.found.pads_to_cap = True
        settings.remark("Every row is padded to the cap, so short samples save no time.")
    elif multiple > _SLIGHT_PADDING:
        settings.unmodelled(key, effect=effects.ONLY_TIME)


def note_sample_cap(settings: Settings, key: str) -> None:
    if settings.enabled(key):
        settings.remark(f"{key} keeps {settings.count(key):,} samples of a dataset; --samples counts those.")


def read_length(settings: Settings, epochs_key: str, default_epochs: float) -> None:
    """A positive max_steps overrides the epochs."""
    epochs = settings.number(epochs_key, default=default_epochs)
    if settings.number("max_steps") > 0:
        settings.found.max_steps = settings.count("max_steps")
        settings.remark("max_steps sizes the job, unless you give --tokens, or --samples with --epochs.")
    elif epochs > 0:
        settings.put("epochs", epochs, epochs_key)
    else:
        raise settings.invalid((epochs_key,), "above 0")
