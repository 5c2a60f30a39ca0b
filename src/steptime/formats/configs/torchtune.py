"""torchtune configs, as the recipes of torchtune 0.6 read them. Each part is a `_component_` with its arguments."""

import re

from steptime.formats.configs import choices, effects, objectives
from steptime.formats.configs.distributed import add_offload
from steptime.formats.configs.effects import Label
from steptime.formats.configs.settings import Settings

NAME, ENGINE = "torchtune 0.6", "torchtune"
MARKS = frozenset({"checkpointer", "metric_logger", "optimizer_in_bwd", "fsdp_cpu_offload", "max_steps_per_epoch"})
_HARMLESS = """
    output_dir seed shuffle resume_from_checkpoint lr_scheduler clip_grad_norm device metric_logger log_* profiler
    save_* low_cpu_ram custom_sharded_layers tensor_parallel_plan dataloader *checkpointer kd_*
    memory_efficient_fsdp_wrap fsdp datasets dataset_val run_val_every_n_steps batch_size_val ac_option
"""
_LABELS = {
    "quantizer": Label("quantisation-aware training", effects.WEIGHT_COPIES),
    "teacher_model": Label("distillation", effects.UNKNOWN),
    "ac_mode": Label("selective checkpointing", effects.FEWER_CHECKPOINTS),
}
# From a package of torchtune.models to how the catalogue's names begin.
_FAMILIES = {
    "llama2": "llama-2", "llama3": "llama-3", "llama3_1": "llama-3.1", "llama3_2": "llama-3.2", "llama3_3": "llama-3.3",
    "gemma2": "gemma-2", "qwen2_5": "qwen2.5",
}  # fmt: skip
_PHI = {"phi3": "phi-3-mini-4k", "phi4": "phi-4"}
_OPTIMIZERS = {"pagedadamw8bit": "paged_adamw_8bit", "pagedadamw": "paged_adamw_32bit", "adamw8bit": "adamw_8bit"}
_OPTIMIZERS |= {"adamw4bit": "adamw_torch_4bit", "adam": "adamw_torch", "adamw": "adamw_torch"}
_TARGETS = {"output_proj": "o_proj"}


def read(settings: Settings) -> None:
    if settings.has("policy_model"):
        objectives.refuse(settings, "PPO", "it has policy_model")
    if not settings.has("optimizer"):
        objectives.refuse(settings, "inference, evaluation or export", "it has no optimizer")
    loss = settings.section("loss").text("_component_")
    objective = objectives.put_objective(settings, "dpo" if "DPO" in loss or "RSO" in loss else "sft", loss)
    chunked = objective == "sft" and ("Chunked" in loss or "Linear" in loss)
    settings.put("loss", "chunked" if chunked else "plain")
    _read_model(settings)
    _read_batches(settings)
    _read_optimizer(settings)
    settings.put("precision", choices.read_dtype(settings, "dtype") or "bf16", "dtype")
    key = "enable_activation_checkpointing"
    settings.put("checkpointing", settings.flag(key), key)
    settings.put("compile", settings.enabled("compile"))
    settings.put("sharding", "fsdp" if settings.flag("fsdp_reshard_after_forward", default=True) else "zero2")
    settings.put("offload", "parameters" if settings.flag("fsdp_cpu_offload") else "none")
    if settings.flag("enable_activation_offloading"):
        add_offload(settings, "activations")
    tensor, context = settings.count("tensor_parallel_dim"), settings.count("context_parallel_dim")
    choices.put_layout(settings, tensor_parallel=tensor, context_parallel=context)
    settings.finish(_HARMLESS, _LABELS)


def _read_model(settings: Settings) -> None:
    model = settings.section("model")
    *path, builder = model.text("_component_").split(".")
    prefix = re.match(r"(q?lora)_", builder)
    settings.put("method", prefix[1] if prefix else "full")
    checkpoint = settings.section("checkpointer").text("checkpoint_dir")
    folder = settings.locate(checkpoint) if checkpoint else None
    if folder and (folder / "config.json").is_file():
        settings.put("model", str(folder))
    elif path and (size := re.search(rf"{re.escape(path[-1])}_(\d+(?:_\d+)?b|mini)", builder)):
        family = _FAMILIES.get(path[-1], path[-1])
        settings.put("model", _PHI.get(path[-1], f"{family}-{size[1].replace('_', '.')}"))
    if "vision" in builder or settings.enabled("collate_fn"):
        choices.note_images(settings, "collate_fn", trains_vision=False)
    if prefix:
        _read_adapters(model)
    model.finish("lora_alpha *_trainable image_size")


def _read_adapters(model: Settings) -> None:
    targets = [_TARGETS.get(name, name) for name in model.names("lora_attn_modules")]
    # Phi's own checkpoints join these projections.
    if "phi" in model.text("_component_"):
        targets.append("qkv_proj")
    if model.flag("apply_lora_to_mlp"):
        targets += ["gate_proj", "up_proj", "down_proj"]
    model.put("lora_targets", "+".join(targets) or "all-linear")
    model.put_count("lora_rank", "lora_rank", default=8)
    model.put("lora_dropout", model.number("lora_dropout"), "lora_dropout")
    if model.flag("quantize_base"):
        model.put("method", "qlora")
    if model.flag("use_dora"):
        model.put("dora", True)
    if model.flag("apply_lora_to_output"):
        model.unmodelled("apply_lora_to_output", effect=effects.MORE_ACTIVATIONS)


def _read_batches(settings: Settings) -> None:
    settings.put_count("batch", "batch_size", default=1)
    settings.put_count("accumulation", "gradient_accumulation_steps", default=1)
    settings.put("epochs", settings.count("epochs"), "epochs")
    if settings.enabled("max_steps_per_epoch"):
        settings.found.max_epoch_steps = settings.count("max_steps_per_epoch")
        settings.remark("max_steps_per_epoch caps each epoch, unless you give --tokens.")
    if (tokenizer := settings.section("tokenizer")).has("max_seq_len"):
        settings.put("seq", tokenizer.count("max_seq_len"))
    else:
        settings.remark("The file gives no max_seq_len; set the longest sample's with --seq.")
    if isinstance(listed := settings.get("dataset"), list):
        # torchtune packs all of them or none.
        settings.values["dataset"] = next((one for one in listed if isinstance(one, dict)), {})
    settings.put("packing", settings.section("dataset").flag("packed"))


def _read_optimizer(settings: Settings) -> None:
    """Call it once `method` is set."""
    optimizer = settings.section("optimizer")
    kind = optimizer.text("_component_").rpartition(".")[2].lower()
    name = _OPTIMIZERS.get(kind, kind)
    optimizer.values["_component_"] = f"{name}_fused" if name == "adamw_torch" and optimizer.flag("fused") else name
    choices.read_optimizer(optimizer, "_component_")
    settings.put("optimizer_in_backward", settings.flag("optimizer_in_bwd"))
