"""LLaMA-Factory configs. Defaults are from hparams/ and model/adapter.py in llamafactory 0.9.5."""

import re

from steptime.formats.configs import adapters, choices, effects, objectives, trainer
from steptime.formats.configs.distributed import add_offload
from steptime.formats.configs.effects import Label
from steptime.formats.configs.settings import Settings

NAME, ENGINE = "LLaMA-Factory 0.9.5", "llama-factory"
MARKS = frozenset(
    {"stage", "finetuning_type", "template", "cutoff_len", "lora_target", "quantization_bit", "pure_bf16"}
)
_HARMLESS = """
    eval_dataset media_dir train_on_prompt mask_history buffer_size mix_strategy interleave_probs val_size
    ignore_pad_token_for_loss eval_on_each_dataset tool_format default_system *_thinking tokenized_path
    data_shared_file_system lora_alpha loraplus_* use_rslora pissa_* create_new_adapter adapter_* use_swanlab swanlab_*
    disable_shuffling early_stopping_steps plot_loss include_effective_tokens_per_second resize_vocab *_tokens
    new_special_tokens_config rope_scaling moe_aux_loss_coef use_reentrant_gc train_from_scratch print_param_status
    quantization_type double_quantization freeze_multi_modal_projector ray_* master_* infer_* pref_* use_llama_pro
    placement_strategy resources_per_worker image_* video_* oft_* freeze_trainable_* freeze_extra_modules galore_*
    apollo_* badam_* *sft_alpha eaft_alpha fp8_* fsdp_transformer_layer_cls_to_wrap
"""
_LABELS = {
    "use_galore": Label("GaLore", effects.LAYERWISE_UPDATE),
    "use_apollo": Label("APOLLO", effects.LAYERWISE_UPDATE),
    "use_badam": Label("BAdam", effects.PARTLY_FROZEN),
    "use_adam_mini": Label("Adam-mini", effects.LESS_STATE),
    "use_asft_loss": Label("a reference model", effects.SECOND_MODEL),
    "use_*_loss": Label("another loss", effects.WHOLE_LOGITS),
    "mixture_of_depths": Label("skipped layers", effects.FEWER_ACTIVATIONS),
    "freeze_language_model": Label("partly frozen weights", effects.PARTLY_FROZEN),
    "ref_model*": Label("another reference model, taken to be no larger", effects.UNQUANTIZED_COPY),
    "upcast_*": Label("fp32 activations", effects.MORE_ACTIVATIONS),
}
_ATTENTION = {"fa2": "flash", "fa3": "flash3", "true": "flash", "disabled": "eager", "off": "eager", "false": "eager"}
_MULTIMODAL = re.compile(r"vl(_|$)|llava|paligemma|pixtral|mllama|omni|audio|minicpm_[vo]|glm4(_\d)?v")


def read(settings: Settings) -> None:
    stage, loss = settings.text("stage", default="sft").lower(), settings.text("pref_loss").lower()
    objective = objectives.put_objective(
        settings, loss if stage == "dpo" and loss in ("orpo", "simpo") else stage, f"stage: {stage}"
    )
    if not settings.flag("do_train", default=not settings.has("export_dir", "infer_backend", "do_predict")):
        objectives.refuse(settings, "inference or export", "do_train is not set")
    _read_method(settings)
    settings.put_count("seq", "cutoff_len", default=2048)
    packing = settings.flag("packing", default=stage == "pt") | settings.flag("neat_packing")
    # Preference stages ignore it (data/loader.py).
    settings.put("packing", packing and objective == "sft", "packing", "neat_packing")
    attention = settings.text("flash_attn").lower()
    choices.put_attention(settings, _ATTENTION.get(attention, attention), "flash_attn")
    trains_vision = not settings.flag("freeze_vision_tower", default=True)
    if _MULTIMODAL.search(settings.text("template")) or settings.has("image_max_pixels"):
        choices.note_images(settings, "template", trains_vision=trains_vision)
    choices.put_layout(settings, context_parallel=settings.count("sequence_parallel_size"))
    settings.get("sequence_parallel_mode")
    _read_arguments(settings)
    choices.note_sample_cap(settings, "max_samples")
    if settings.count("ray_num_workers") > 1:
        settings.put("gpus", settings.count("ray_num_workers"))
    settings.finish(trainer.HARMLESS + objectives.HARMLESS + _HARMLESS, _LABELS)


def _read_arguments(settings: Settings) -> None:
    # Weights load as the checkpoint has them. Those that train are then upcast, which in a full run is all of them.
    cast, pure = trainer.autocast(settings), settings.flag("pure_bf16")
    weights = "bf16" if pure else "fp32" if settings.fields["method"] == "full" else cast or "auto"
    checkpointing = not settings.flag("disable_gradient_checkpointing")
    trainer.read_arguments(settings, weights, cast, checkpointing=checkpointing, loss="plain")
    # LLaMA-Factory turns checkpointing on itself, whatever Trainer's gradient_checkpointing says.
    if checkpointing or settings.has("disable_gradient_checkpointing"):
        either = checkpointing or settings.fields["checkpointing"]
        settings.put("checkpointing", either, "disable_gradient_checkpointing", "gradient_checkpointing")
    if settings.flag("use_muon"):
        settings.put("optimizer", "muon")
    choices.read_fp8(settings, "fp8")
    if settings.enabled("use_unsloth_gc", "use_unsloth"):
        add_offload(settings, "activations")
    if settings.enabled("use_unsloth"):
        settings.put("engine", "unsloth")
        settings.put("loss", "fused")


def _read_method(settings: Settings) -> None:
    tuning = settings.text("finetuning_type", default="lora").lower()
    if tuning not in ("full", "freeze", "lora", "oft"):
        raise settings.invalid(("finetuning_type",), "full, freeze, lora or oft")
    if tuning == "freeze":
        settings.unmodelled("finetuning_type", tuning, effects.PARTLY_FROZEN)
    if tuning in ("full", "freeze"):
        settings.get("lora_rank", "lora_dropout", "lora_target")
        settings.put("method", "full")
        return
    if tuning != "lora":
        settings.unmodelled("finetuning_type", tuning, effects.OTHER_ADAPTERS)
    library = settings.text("quantization_method", default="bnb")
    adapters.read_bits(settings, settings.number("quantization_bit"), library, "quantization_bit")
    settings.put("method", settings.fields["method"], "finetuning_type")
    settings.put_count("lora_rank", "lora_rank", default=8)
    settings.put("lora_dropout", settings.number("lora_dropout"), "lora_dropout")
    adapters.read_targets(settings, "lora_target", "all")
    adapters.read_extras(settings, saved_key="additional_target", dora_key="use_dora")
