"""Configs for `swift sft` and `swift rlhf`. Defaults are from arguments/ and trainers/arguments.py in ms-swift 4.6."""

from steptime.formats.configs import adapters, choices, effects, objectives, trainer
from steptime.formats.configs.effects import Label
from steptime.formats.configs.settings import Settings
from steptime.spec.errors import either

NAME, ENGINE = "ms-swift 4.6", "ms-swift"
MARKS = frozenset(
    {"tuner_type", "train_type", "rlhf_type", "split_dataset_ratio", "attn_impl", "model_author", "quant_bits"}
    | {"use_hf", "freeze_vit", "dataset_shuffle", "load_from_cache_file"}
)
_HARMLESS = """
    ENV model_type model_name model_author model_kwargs system template use_hf val_dataset columns load_* lora_alpha
    lora_bias lora_dtype use_rslora lorap_lr_ratio init_weights adapters truncation_strategy loss_scale agent_template
    lazy_tokenize strict add_version create_checkpoint_symlink check_model acc_strategy use_logits_to_keep swanlab_*
    freeze_aligner vit_* aligner_lr max_pixels bnb_4bit_* packing_* router_aux_loss_coef external_plugins use_chat_*
    *_thinking response_prefix rope_scaling max_model_len early_stop_interval galore_* lisa_step_interval loss_type
    offload_model offload_optimizer move_model_batches max_completion_length num_labels
"""
_LABELS = {
    "freeze_*": Label("partly frozen weights", effects.PARTLY_FROZEN),
    "trainable_parameters*": Label("partly frozen weights", effects.UNKNOWN),
    "lisa_activated_layers": Label("LISA", effects.PARTLY_FROZEN),
    "use_galore": Label("GaLore", effects.LESS_STATE),
    "enable_*_loss": Label("another loss", effects.WHOLE_LOGITS),
}
_TUNERS = (
    "lora", "lora_llm", "longlora", "adalora", "llamapro", "adapter", "vera", "boft", "fourierft", "reft", "bone",
)  # fmt: skip
_CPU = {"device": "cpu"}
# The DeepSpeed configs that ms-swift ships under these names.
_DEEPSPEED_PRESETS: dict[str, dict[str, object]] = {
    **{f"zero{stage}": {"stage": stage} for stage in range(4)},
    "zero2_offload": {"stage": 2, "offload_optimizer": _CPU},
    "zero3_offload": {"stage": 3, "offload_optimizer": _CPU, "offload_param": _CPU},
}
# With no accumulation given, a step has at least this many samples.
_STEP_SAMPLES = 16


def read(settings: Settings) -> None:
    classifies = settings.text("task_type") == "seq_cls"
    method = settings.text("rlhf_type", default="rm" if classifies else "sft")
    objective = objectives.put_objective(settings, method, f"rlhf_type: {method}")
    _read_method(settings)
    if settings.has("max_length"):
        settings.put("seq", settings.count("max_length"))
    else:
        settings.remark("The file gives no max_length; set the longest sample's with --seq.")
    if not settings.put("packing", settings.flag("packing"), "packing"):
        settings.saving("padding_free", effect=effects.FEWER_ACTIVATIONS)
    settings.get("padding_free")
    choices.put_attention(settings, settings.text("attn_impl"), "attn_impl")
    choices.put_layout(settings, context_parallel=settings.count("sequence_parallel_size"))
    if settings.has("freeze_vit", "max_pixels"):
        choices.note_images(settings, "freeze_vit", trains_vision=not settings.flag("freeze_vit", default=True))
    _read_arguments(settings)
    if objective == "grpo":
        objectives.read_rollouts(settings, new_tokens=512, beta=0.04, share=0.9, prompt_key="max_length")
    settings.finish(trainer.HARMLESS + objectives.HARMLESS + _HARMLESS, _LABELS)


def _read_arguments(settings: Settings) -> None:
    if isinstance(name := settings.get("deepspeed"), str) and name in _DEEPSPEED_PRESETS:
        settings.values["deepspeed"] = {"zero_optimization": _DEEPSPEED_PRESETS[name]}
    # The format of the weights also turns on autocast to it.
    weights = (choices.read_dtype(settings, "torch_dtype") or "auto").replace("auto", "bf16")
    cast = trainer.autocast(settings) or (None if weights == "fp32" else weights)
    trainer.read_arguments(settings, weights, cast, checkpointing=True, loss="plain", batch=1)
    choices.read_model(settings, "model")
    if not settings.has("gradient_accumulation_steps"):
        settings.found.global_batch = _STEP_SAMPLES
        settings.found.assumed.remove("accumulation")
    if settings.number("split_dataset_ratio") or settings.enabled("val_dataset"):
        settings.put_count("eval_batch", "per_device_eval_batch_size", default=1)
    if settings.text("optimizer") == "muon":
        settings.put("optimizer", "muon")
    processes = settings.section("ENV")
    if processes.has("NPROC_PER_NODE"):
        settings.put("gpus", processes.count("NPROC_PER_NODE") * processes.count("NNODES"))


def _read_method(settings: Settings) -> None:
    keys = ("tuner_type", "train_type")
    tuner = settings.text(*keys, default="lora").lower()
    if tuner == "full":
        settings.get("lora_rank", "lora_dropout", "target_modules")
        settings.put("method", "full")
        return
    if tuner not in _TUNERS:
        raise settings.invalid(keys, either(("full", *_TUNERS)))
    if tuner != "lora":
        settings.unmodelled(keys[0], tuner, effects.OTHER_ADAPTERS)
    adapters.read_bits(
        settings, settings.number("quant_bits"), settings.text("quant_method", default="bnb"), "quant_bits"
    )
    settings.put("method", settings.fields["method"], *keys)
    settings.put_count("lora_rank", "lora_rank", default=8)
    settings.put("lora_dropout", settings.number("lora_dropout", default=0.05), "lora_dropout")
    adapters.read_targets(settings, "target_regex" if settings.has("target_regex") else "target_modules", "all-linear")
    adapters.read_expert_targets(settings, "target_parameters")
    adapters.read_extras(settings, saved_key="modules_to_save", dora_key="use_dora")
    if settings.text("tuner_backend") == "unsloth":
        settings.put("engine", "unsloth")
