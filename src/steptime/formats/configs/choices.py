"""Choices that all the tools spell alike, since they pass them on to transformers and peft."""

import re
from typing import NoReturn

from steptime.formats.configs.distributed import DistributedBackend
from steptime.formats.configs.settings import Settings
from steptime.spec.errors import SteptimeError

_OPTIMIZERS = {
    "adamw_torch": "adamw",
    "adamw_hf": "adamw",
    "adamw_torch_fused": "adamw-fused",
    "adamw_apex_fused": "adamw-fused",
    "adamw_8bit": "adamw-8bit",
    "adamw_bnb_8bit": "adamw-8bit",
    "adamw_torch_8bit": "adamw-8bit",
    "paged_adamw_8bit": "paged-adamw-8bit",
    "adafactor": "adafactor",
    "sgd": "sgd",
}
_DTYPES = {"float32": "fp32", "float": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16"}
_EMBEDDINGS = ("embed_tokens", "lm_head", "wte", "embed_in", "embed_out")
_SLIGHT_PADDING = 64


def refuse(settings: Settings, method: str, evidence: str) -> NoReturn:
    raise SteptimeError(
        f"{settings.path} is a config for {method} ({evidence}), which is not modelled; "
        "only supervised fine-tuning and pre-training are"
    )


def read_model(settings: Settings, key: str) -> None:
    if model := settings.text(key):
        # A bare name such as gpt2 must not pick up a folder of that name far above the config.
        beside = settings.path.parent / model
        located = settings.locate(model) if "/" in model or model.endswith(".json") else None
        settings.put("model", str(located or (beside if beside.is_dir() else model)))


def read_optimizer(settings: Settings, key: str) -> None:
    """Needs method and precision. The default is that of transformers under torch 2.8 or later."""
    name, fields = settings.text(key, default="adamw_torch_fused").lower(), settings.found.fields
    has_fp32_state = fields["method"] != "full" or fields["precision"] not in ("bf16", "fp16")
    if name not in _OPTIMIZERS and not (name == "paged_adamw_32bit" and has_fp32_state):
        settings.unmodelled(key, name)
    settings.put("optimizer", _OPTIMIZERS.get(name, "adamw-8bit" if name.endswith("8bit") else "adamw-fused"), key)


def put_attention(settings: Settings, name: str, *keys: str) -> None:
    """`name` is an attn_implementation of transformers, perhaps a kernel on the Hub."""
    attention = "flash" if "flash" in name else "eager" if name == "eager" else "sdpa"
    if attention == "sdpa" and name not in ("sdpa", "", "auto"):
        settings.unmodelled(next(key for key in keys if settings.enabled(key)), name)
    settings.put("attention", attention, *keys)


def read_targets(settings: Settings, key: str, default: str) -> None:
    names = list(dict.fromkeys(settings.names(key) or [default]))
    if embeddings := [embedding for embedding in _EMBEDDINGS if any(embedding in name for name in names)]:
        settings.unmodelled(key, f"adapters on {', '.join(embeddings)}")
    if not all(re.fullmatch(r"[\w+-]+|(self_attn|mlp)\.\w+", name) for name in names):
        settings.found.savings.append(f"the pattern in {key} (taken as all-linear)")
        names = ["all-linear"]
    linear = [name.rpartition(".")[2] for name in names if name not in embeddings]
    everything = not linear or "all" in linear or "all-linear" in linear
    settings.put("lora_targets", "all-linear" if everything else "+".join(linear), key)


def read_dtype(settings: Settings, *keys: str) -> str | None:
    """The format that weights are loaded in: fp32, bf16, fp16, auto (the checkpoint's), or None when omitted."""
    name = settings.text(*keys).lower().removeprefix("torch.")
    if name and name not in (*_DTYPES, *_DTYPES.values(), "auto"):
        raise settings.invalid(keys, "auto, bfloat16, float16 or float32")
    return _DTYPES.get(name, name) or None


def put_precision(
    settings: Settings, weights: str, cast: str | None, backend: DistributedBackend, *keys: str, tf32: bool
) -> None:
    """For a run that holds `weights` and asks for 16-bit arithmetic with `cast`. Needs method."""
    method, autocast = settings.found.fields["method"], backend.dtype or cast
    precision = settings.put("precision", _precision(weights, autocast, backend, method == "full", tf32), *keys)
    if method == "lora" and precision == autocast:
        settings.put("autocast", True)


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
        offload_activations(settings, f"{options.prefix}offload")
    if options.count("every_n_layers") > 1:
        options.unmodelled("every_n_layers")
    options.finish("use_reentrant preserve_rng_state determinism_check debug")


def offload_activations(settings: Settings, key: str) -> None:
    """Call after the backend is read: a case offloads one thing, and the backend's offload saves more."""
    if settings.found.fields.get("offload", "none") in ("none", "activations"):
        settings.put("offload", "activations")
    else:
        settings.unmodelled(key, "together with another offload")


def read_padding(settings: Settings, *, to_cap: bool = False) -> None:
    """Needs seq."""
    multiple = settings.count("pad_to_multiple_of") if settings.enabled("pad_to_multiple_of") else 1
    if to_cap or multiple >= int(str(settings.found.fields["seq"])) > _SLIGHT_PADDING:
        settings.found.pads_to_cap = True
        settings.found.remarks.append("Every row is padded to the cap, so short samples save no time.")
    elif multiple > _SLIGHT_PADDING:
        settings.unmodelled("pad_to_multiple_of")


def note_sample_cap(settings: Settings, key: str) -> None:
    if settings.enabled(key):
        settings.found.remarks.append(
            f"{key} keeps {settings.count(key):,} samples of a dataset; --samples counts those."
        )


def read_length(settings: Settings, epochs_key: str, default_epochs: float) -> None:
    """A positive max_steps overrides the epochs."""
    epochs = settings.number(epochs_key, default=default_epochs)
    if settings.number("max_steps") > 0:
        settings.found.max_steps = settings.count("max_steps")
    elif epochs > 0:
        settings.put("epochs", epochs, epochs_key)
    else:
        raise settings.invalid((epochs_key,), "above 0")
