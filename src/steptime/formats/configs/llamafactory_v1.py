"""Configs for LLaMA-Factory's v1 trainer. Defaults are from v1/config/ in llamafactory 0.9.5."""

from steptime.formats.configs import adapters, choices, effects, objectives
from steptime.formats.configs.distributed import DistributedBackend, add_offload, read_deepspeed
from steptime.formats.configs.settings import Settings

NAME, ENGINE = "LLaMA-Factory 0.9.5 (v1)", "llama-factory"
MARKS = frozenset({"peft_config", "dist_config", "kernel_config", "quant_config", "model_class", "train_dataset"})
_HARMLESS = """
    template trust_remote_code init_config train_dataset eval_dataset output_dir learning_rate max_grad_norm
    batching_workers lr_scheduler_config seed full_determinism resume_from_checkpoint save_* logging_steps
    sample_backend max_new_tokens cp_mode pref_*
"""


def read(settings: Settings) -> None:
    _read_method(settings)
    objective = _read_objective(settings)
    choices.read_model(settings, "model")
    batch = settings.put_count("batch", "micro_batch_size", default=1)
    if settings.has("global_batch_size"):
        settings.found.global_batch = max(batch, settings.count("global_batch_size"))
    settings.put_count("seq", "cutoff_len", default=2048)
    if settings.text("batching_strategy", default="normal") != "normal":
        settings.saving("batching_strategy", effect=effects.FEWER_ACTIVATIONS)
    choices.read_length(settings, "num_train_epochs", 3)
    key = "enable_activation_checkpointing"
    settings.put("checkpointing", settings.flag(key, default=True), key)
    choices.put_attention(settings, settings.text("flash_attn"), "flash_attn")
    # Kernels chosen by "auto" are for NPUs.
    with_liger = "liger" in settings.section("kernel_config").text("name")
    settings.put("loss", "fused" if with_liger and objective == "sft" else "plain", "kernel_config")
    if with_liger:
        settings.put("fused_kernels", True)
    optimizer = settings.section("optim_config")
    choices.read_optimizer(optimizer, "name", default="adamw_torch")

    backend, cast = _read_backend(settings), "bf16" if settings.flag("bf16", default=True) else None
    # A full run upcasts every weight.
    weights = "fp32" if settings.fields["method"] == "full" else "bf16"
    choices.put_precision(settings, weights, cast, backend, "bf16", tf32=False)
    settings.finish(_HARMLESS)


def _read_objective(settings: Settings) -> str:
    """The command names the trainer, so only the data can tell."""
    if settings.text("model_class", default="llm") == "cls":
        return objectives.put_objective(settings, "reward", "")
    if "dpo" in f"{settings.text('train_dataset')} {settings.path.stem}".lower() or settings.has("pref_loss"):
        settings.remark("Taken for DPO, by its own name or its dataset's; if not, give --objective.")
        return objectives.put_objective(settings, "dpo", "")
    return objectives.put_objective(settings, "sft", "")


def _read_method(settings: Settings) -> None:
    peft, quantizing = settings.section("peft_config"), settings.section("quant_config")
    if peft.has("export_dir"):
        objectives.refuse(settings, "export", "it has export_dir")
    name = peft.text("name")
    if name != "lora":
        if name:
            peft.unmodelled("name", name, effects.PARTLY_FROZEN if name == "freeze" else effects.UNKNOWN)
        settings.put("method", "full", "peft_config")
        return
    bits = quantizing.number("quantization_bit", default=4 if quantizing.values else 0)
    adapters.read_bits(quantizing, bits, quantizing.text("name", default="bnb"), "quantization_bit")
    peft.put_count("lora_rank", "r", default=8)
    peft.put("lora_dropout", peft.number("lora_dropout", default=0.05), "lora_dropout")
    adapters.read_targets(peft, "target_modules", "all")
    adapters.read_extras(peft, saved_key="modules_to_save", dora_key="use_dora")
    peft.finish("lora_alpha use_rslora adapter_name_or_path")


def _read_backend(settings: Settings) -> DistributedBackend:
    config = settings.section("dist_config")
    name = config.text("name")
    context = max(settings.count("cp_size"), config.count("cp_size"))
    choices.put_layout(settings, context_parallel=context, expert_parallel=config.count("ep_size"))
    if name == "deepspeed":
        return read_deepspeed(config.section("config_file"))
    settings.put("sharding", "fsdp" if name.startswith("fsdp") else "ddp", "dist_config")
    if config.flag("offload_params"):
        add_offload(settings, "parameters")
    if not config.flag("reshard_after_forward", default=True):
        settings.put("sharding", "zero2")
    config.finish("dcp_path pin_memory ep_dispatcher cp_mode timeout")
    return DistributedBackend("fsdp" if name.startswith("fsdp") else "ddp")
