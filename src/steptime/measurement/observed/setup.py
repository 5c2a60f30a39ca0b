"""Reads the fields of a case from a live Trainer's model, optimizer and arguments."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from accelerate.state import AcceleratorState

from steptime.formats.configs import choices, trainer
from steptime.formats.configs.distributed import DistributedBackend, add_offload, read_backend
from steptime.formats.configs.settings import Settings
from steptime.measurement.environment import hardware_at_hand
from steptime.measurement.observed.trl import read_trl
from steptime.spec.dtypes import TORCH_DTYPE_NAMES
from steptime.spec.errors import SteptimeError
from steptime.spec.models import catalogue
from steptime.spec.models.load import architecture_from_config, load_architecture
from steptime.spec.paths import home
from steptime.spec.whole_file import write_whole

_PEFT_EXTRAS = ("use_dora", "modules_to_save", "target_parameters", "layers_to_transform", "rank_pattern")


class Setup(NamedTuple):
    #: All but the shapes of the batches, which only the steps show.
    fields: dict[str, Any]
    unmodelled: list[str]
    versions: dict[str, str]


def describe_setup(args: Any, model: Any, optimizer: Any, model_name: str | None) -> Setup:
    settings = Settings(_launcher_settings(), Path("the Trainer's arguments"))
    backend = read_backend(settings)
    settings.put("model", model_name or _name_model(settings, model.config))
    _read_method(settings, model)
    _read_precision(settings, args, model, backend)
    _read_optimizer(settings, optimizer)
    _read_kernels(settings, args, model)

    hardware = hardware_at_hand()
    settings.put("engine_version", hardware.versions.get("transformers"))
    read_trl(settings, args, hardware.versions.get("trl"))
    fields = settings.fields | {"device": hardware.name, "host": hardware.host, "gpus": args.world_size}
    fields["nodes"] = max(1, args.world_size // int(os.environ.get("LOCAL_WORLD_SIZE", args.world_size)))
    if args.n_gpu > 1 or len({weight.device for weight in model.parameters()}) > 1:
        settings.unmodelled("several devices in one process")
    if getattr(args, "parallelism_config", None):
        settings.unmodelled("parallelism_config")
    return Setup(fields, settings.found.unmodelled, hardware.versions)


def _launcher_settings() -> dict[str, Any]:
    """accelerate's state, unlike the arguments, also knows what `accelerate launch` asked for."""
    state = AcceleratorState()
    if deepspeed := getattr(state, "deepspeed_plugin", None):
        return {"deepspeed": deepspeed.deepspeed_config}
    if fsdp := getattr(state, "fsdp_plugin", None):
        strategy = fsdp.sharding_strategy or fsdp.reshard_after_forward
        offloads = getattr(fsdp.cpu_offload, "offload_params", "CPUOffload" in type(fsdp.cpu_offload).__name__)
        config = {
            "sharding_strategy": getattr(strategy, "name", strategy),
            "cpu_offload": offloads or fsdp.cpu_offload is True,
            "activation_checkpointing": fsdp.activation_checkpointing,
        }
        return {"fsdp": True, "fsdp_config": config}
    return {}


def _name_model(settings: Settings, config: Any) -> str:
    """A catalogue name, or else a copy of the config, which outlives the run's folders and needs no network."""
    text = config.to_json_string(use_diff=False)
    try:
        params = architecture_from_config(json.loads(text)).params
    except SteptimeError as error:
        settings.unmodelled("the model", str(error))
        return str(config.name_or_path or config.model_type)
    if (name := catalogue.name_of_hub_id(str(config.name_or_path))) and load_architecture(name).params == params:
        return name
    # Where it was loaded from, and by which version, must not make one model two.
    volatile = ("_name_or_path", "transformers_version", "use_cache", "architectures")
    text = json.dumps({key: value for key, value in json.loads(text).items() if key not in volatile}, sort_keys=True)
    path = home().absolute() / "models" / f"{config.model_type}-{hashlib.sha256(text.encode()).hexdigest()[:12]}.json"
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, text)
    return str(path)


def _read_method(settings: Settings, model: Any) -> None:
    adapters = list(getattr(model, "peft_config", {}).values())
    in_4_bits = getattr(model, "is_loaded_in_4bit", False)
    if getattr(model, "is_quantized", False) and not in_4_bits:
        settings.unmodelled("quantised weights other than 4-bit bitsandbytes")
    settings.put("method", "full" if not adapters else "qlora" if in_4_bits else "lora")
    if not adapters:
        if not all(weight.requires_grad for weight in model.parameters()):
            settings.unmodelled("partly frozen weights")
        return
    adapter = adapters[0]
    if len(adapters) > 1 or adapter.peft_type != "LORA":
        settings.unmodelled("adapters other than one LoRA")
        return
    for extra in _PEFT_EXTRAS:
        if getattr(adapter, extra, None):
            settings.unmodelled(extra)
    targets = {name.rpartition(".")[2] for name, module in model.named_modules() if hasattr(module, "lora_A")}
    choices.read_targets(Settings({"targets": sorted(targets)}, settings.path, settings.found), "targets", "all-linear")
    settings.put("lora_rank", adapter.r)
    settings.put("lora_dropout", adapter.lora_dropout)


def _read_precision(settings: Settings, args: Any, model: Any, backend: DistributedBackend) -> None:
    method = settings.fields["method"]
    mixed = str(AcceleratorState().mixed_precision)
    cast = mixed if mixed in ("bf16", "fp16") else None
    weights = TORCH_DTYPE_NAMES[str(model.get_input_embeddings().weight.dtype).removeprefix("torch.")]
    if method == "qlora" and cast:
        # peft's preparation upcasts the embeddings, which the method already implies.
        weights = cast
    tf32 = args.device.type == "cuda" and bool(args.tf32)
    choices.put_precision(settings, weights, cast, backend, tf32=tf32)


def _read_optimizer(settings: Settings, optimizer: Any) -> None:
    """From the object, since a script may pass its own and leave `optim` at its default."""
    while getattr(optimizer, "optimizer", None) is not None:
        optimizer = optimizer.optimizer
    kind = type(optimizer).__name__.lower()
    if type(optimizer).__module__.startswith("bitsandbytes") and "adamw" in kind:
        name = f"{'paged_' if optimizer.is_paged else ''}adamw_{optimizer.args.optim_bits}bit"
    elif kind in ("adam", "adamw"):
        name = "adamw_torch_fused" if optimizer.defaults.get("fused") else "adamw_torch"
    else:
        name = "adamw_torch_fused" if kind in ("fusedadam", "deepspeedcpuadam") else kind
    choices.read_optimizer(Settings({"optimizer": name}, settings.path, settings.found), "optimizer")


def _read_kernels(settings: Settings, args: Any, model: Any) -> None:
    attention = str(model.config._attn_implementation)
    choices.put_attention(Settings({"attention": attention}, settings.path, settings.found), attention, "attention")
    if any(getattr(module, "gradient_checkpointing", False) for module in model.modules()):
        settings.put("checkpointing", True)
    settings.put("compile", bool(args.torch_compile))

    # Other tools swap in their kernels by replacing a module's class or its forward.
    forwards = (getattr(module.forward, "__func__", module.forward) for module in model.modules())
    patchers = {getattr(forward, "__module__", None) or "" for forward in forwards}
    arguments = Settings(vars(args), settings.path, settings.found)
    chunked = arguments.get("loss_type") == "chunked_nll" or "trl.trainer.utils" in patchers
    trainer.read_loss(arguments, "chunked" if chunked else "plain")
    choices.read_checkpointing_options(arguments, "activation_checkpointing_kwargs", "gradient_checkpointing_kwargs")
    if arguments.enabled("activation_offloading"):
        add_offload(arguments, "activations")
    if any(name.startswith(("liger_kernel.transformers.model", "cut_cross_entropy")) for name in patchers):
        settings.put("loss", "fused")
    if any(name.startswith("unsloth") for name in patchers):
        settings.unmodelled("Unsloth")
