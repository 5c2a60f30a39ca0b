"""Axolotl configs. Defaults are from utils/schemas/ and utils/config/ in axolotl 0.21."""

from steptime.formats.configs import adapters, axolotl_kernels, choices, effects, objectives, trainer
from steptime.formats.configs.distributed import DistributedBackend, add_offload, read_backend, read_fsdp
from steptime.formats.configs.effects import Label
from steptime.formats.configs.settings import Settings

NAME, ENGINE = "Axolotl 0.21", "axolotl"
MARKS = frozenset({"base_model", "micro_batch_size", "sequence_len", "sample_packing"})
_HARMLESS = """
    base_model_config model_type type_of_model cls_model_config revision_of_model tokenizer_* is_*_derived_model strict
    auto_resume_from_checkpoints resize_token_embeddings_to_32x mean_resizing_embeddings shrink_embeddings
    shuffle_* skip_prepare_dataset push_dataset_to_hub hf_* ddp loss_watchdog_* gc_*steps min_sample_len
    excess_length_strategy sample_packing_* eval_sample_packing curriculum_sampling multipack_real_batches
    pretrain_multipack_* pretraining_sample_concatenation streaming_multipack_buffer_size
    special_tokens tokens *_tokens added_tokens_overrides default_system_message evals_per_epoch saves_per_epoch
    eval_strategy evaluation_strategy eval_table_* early_stopping_patience use_tensorboard include_tkps
    train_on_inputs embedding_lr* cosine_* lora_alpha lora_model_dir lora_fan_in_fan_out loraplus_* peft_use_rslora
    qlora_sharded_model_loading lora_on_cpu gpu_memory_limit experimental_skip_move_to_device fsdp_version
    fsdp_final_state_dict_type use_wandb use_mlflow mlflow_* use_comet comet_* use_trackio use_swanlab swanlab_*
    *otel_metrics* gradio_* lm_eval_* use_ray ray_run_name dynamic_checkpoint chunked_cross_entropy_num_chunks
    eta_min base_model_ignore_patterns torch_compile_* bnb_config_kwargs embeddings_skip_upcast
    image_* processor_* freeze_mm_modules num_labels reinit_weights torch_dtype device_map gptq_* relora* jagged_*
    lisa_step_interval lisa_layers_attribute eaft_* fp8_* expert_parallel_* *causal_lm_eval eval_causal_lm_metrics
    flex_attn_compile_kwargs llmcompressor diffusion vllm model_config rl_* dpo_* trl full_finetune
"""
_LABELS = {
    "*unsloth*": Label("Unsloth", effects.FUSED_KERNELS),
    "unfrozen_parameters": Label("partly frozen weights", effects.PARTLY_FROZEN),
    "lisa_n_layers": Label("LISA", effects.PARTLY_FROZEN),
    "peft_layers_to_transform": Label("adapters on some layers", effects.FEWER_ADAPTERS),
    "qat": Label("quantisation-aware training", effects.WEIGHT_COPIES),
    "use_onebitllms": Label("ternary weights", effects.WEIGHT_COPIES),
    "use_eaft": Label("another loss", effects.WHOLE_LOGITS),
    "layer_offloading": Label("offloaded layers", effects.MORE_OFFLOAD),
    "tiled_mlp*": Label("a tiled MLP", effects.FEWER_ACTIVATIONS),
}
_ADAPTER_KEYS = ("lora_r", "lora_dropout", "lora_target_modules", "lora_target_linear", "lora_modules_to_save")
# The last release on transformers 4, and so one that runs FSDP1.
_WITH_FSDP1 = "0.13"


def read(settings: Settings) -> None:
    objective = _read_objective(settings)
    choices.read_model(settings, "base_model")
    _read_method(settings)
    _read_batches(settings)
    axolotl_kernels.read_kernels(settings)
    if settings.enabled("processor_type"):
        choices.note_images(settings, "processor_type", trains_vision=False)
    backend = _read_backend(settings)
    weights = _read_dtype(settings)
    cast = None if weights == "fp32" else weights
    keys = ("bf16", "fp16", "bfloat16", "float16", "deepspeed")
    tf32 = settings.enabled("tf32") or not settings.has("tf32")
    choices.put_precision(settings, weights, cast, backend, *keys, tf32=tf32)
    choices.read_fp8(settings, "fp8")
    if "optimizer" in settings.fields:
        settings.get("optimizer")
    else:
        choices.read_optimizer(settings, "optimizer")
    _read_checkpointing(settings)
    trainer.read_accelerator_options(settings)
    if objective == "grpo":
        _read_rollouts(settings)
    settings.finish(trainer.HARMLESS + objectives.HARMLESS + _HARMLESS, _LABELS)


def _read_objective(settings: Settings) -> str:
    if settings.enabled("process_reward_model"):
        settings.saving("process_reward_model", effect=effects.FEWER_ACTIVATIONS, what="costed on pairs")
    if settings.enabled("reward_model", "process_reward_model"):
        return objectives.put_objective(settings, "reward", "")
    method = settings.text("rl") if settings.enabled("rl") else "sft"
    return objectives.put_objective(settings, method, f"rl: {method}")


def _read_rollouts(settings: Settings) -> None:
    """TRL's keys are in one section, and vLLM's in another."""
    own, server = settings.section("trl"), settings.section("vllm")
    own.values = {f"vllm_{key}": value for key, value in server.values.items()} | {"vllm_mode": "server"} | own.values
    objectives.read_rollouts(own, new_tokens=512)
    own.finish(objectives.HARMLESS + "loss_type vllm_* rollout_func")


def _read_method(settings: Settings) -> None:
    adapter = settings.text("adapter").lower()
    quantized = settings.flag("load_in_4bit") or adapter == "qlora"
    # Training dequantises an MXFP4 checkpoint, which is what a case assumes too.
    if settings.section("model_quantization_config_kwargs").flag("dequantize"):
        settings.get("model_quantization_config")
    if not settings.enabled("adapter"):
        if quantized:
            settings.unmodelled("load_in_4bit", "without an adapter")
        settings.get(*_ADAPTER_KEYS, "quantize_moe_experts", "llama4_linearized_experts")
        settings.put("method", "full", "adapter")
        return
    if adapter not in ("lora", "qlora"):
        settings.unmodelled("adapter", adapter, effects.OTHER_ADAPTERS)
    if settings.flag("gptq"):
        adapters.read_bits(settings, 4, "gptq", "gptq")
    else:
        adapters.read_bits(settings, 4 if quantized else 8 if settings.flag("load_in_8bit") else 0, "bnb", "")
    if settings.enabled("quantize_moe_experts", "llama4_linearized_experts"):
        settings.put("quantize_experts", True)
    if settings.enabled("dsv4_fp4_grouped_mode", "nvfp4_merge_aware"):
        settings.put("quantization", "nvfp4")
        settings.put("quantize_experts", True)
    settings.section("peft").finish("loftq_config")
    settings.put_count("lora_rank", "lora_r", default=8)
    settings.put("lora_dropout", settings.number("lora_dropout"), "lora_dropout")
    adapters.read_targets(settings, "lora_target_modules", "q_proj+v_proj")
    if settings.flag("lora_target_linear"):
        settings.put("lora_targets", "all-linear")
    adapters.read_expert_targets(settings, "lora_target_parameters")
    adapters.read_extras(settings, saved_key="lora_modules_to_save", dora_key="peft_use_dora")


def _read_batches(settings: Settings) -> None:
    batch = settings.put_count("batch", "micro_batch_size", default=1)
    implied = max(1, settings.count("batch_size") // batch)
    accumulation = settings.count("gradient_accumulation_steps", default=implied)
    settings.put("accumulation", accumulation, "gradient_accumulation_steps", "batch_size")
    seq = settings.put_count("seq", "sequence_len", default=512)
    packing = settings.put("packing", settings.flag("sample_packing"), "sample_packing")
    # Axolotl turns this on for a reward model, and its trainers for `rl` never read it.
    objective = settings.fields["objective"]
    pads = settings.flag(
        "pad_to_sequence_len", default=objective == "reward" and not settings.enabled("process_reward_model")
    )
    choices.read_padding(settings, to_cap=pads and objective in ("sft", "reward") and not packing)
    if settings.enabled("batch_flattening") and not packing:
        settings.saving("batch_flattening", effect=effects.FEWER_ACTIVATIONS)
    choices.read_length(settings, "num_epochs", 1.0)
    settings.get("pretraining_dataset", "eval_batch_size", "eval_sequence_len")
    if settings.enabled("val_set_size", "test_datasets"):
        settings.put_count("eval_batch", "eval_batch_size", default=batch)
        if (longer := settings.count("eval_sequence_len", default=seq)) > seq:
            settings.unmodelled("eval_sequence_len", effect=effects.Effect(most=effects.Extreme({"seq": longer})))


def _read_checkpointing(settings: Settings) -> None:
    key = "gradient_checkpointing"
    offloads = settings.text(key).lower() in ("offload", "offload_disk", "unsloth")
    if not settings.fields.get("checkpointing"):
        settings.put("checkpointing", offloads or settings.flag(key), key)
    choices.read_checkpointing_options(settings, "gradient_checkpointing_kwargs")
    if settings.enabled("activation_offloading") or offloads:
        add_offload(settings, "activations")
        key = key if offloads else "activation_offloading"
        if "disk" in settings.text(key):
            settings.unmodelled(key, "to disk", effects.ONLY_TIME)


def _read_backend(settings: Settings) -> DistributedBackend:
    backend = _read_sharding(settings)
    replicas = settings.count("dp_replicate_size")
    if replicas > 1 and settings.count("dp_shard_size") > 1:
        settings.put("sharding", "hsdp")
    choices.put_layout(
        settings,
        replicas * settings.count("dp_shard_size"),
        tensor_parallel=settings.count("tensor_parallel_size"),
        context_parallel=settings.count("context_parallel_size", "sequence_parallel_degree"),
        expert_parallel=settings.count("expert_parallel_size"),
    )
    if settings.flag("use_ray"):
        settings.put("gpus", settings.count("ray_num_workers"))
    return backend


def _read_sharding(settings: Settings) -> DistributedBackend:
    if settings.enabled("deepspeed") or not settings.enabled("fsdp", "fsdp_config"):
        return read_backend(settings)
    version = settings.number("fsdp_version", default=settings.section("fsdp_config").number("fsdp_version", default=2))
    if settings.enabled("fsdp") or version == 1:
        settings.put("engine_version", _WITH_FSDP1)
        settings.found.cautions.append(
            f"{NAME} will not start with FSDP1 or an fsdp list, so this answer is for Axolotl {_WITH_FSDP1}."
            " For today's, keep only fsdp_config."
        )
    # Axolotl wraps a model for FSDP2 itself, without accelerate's upcast.
    with_fsdp1 = version == 1 or (settings.enabled("fsdp") and not settings.has("fsdp_version"))
    return read_fsdp(settings)._replace(upcasts=with_fsdp1)


def _read_dtype(settings: Settings) -> str:
    """bf16 defaults to auto, which on any GPU since the A100 means true, unless fp16 is asked for."""
    fp16 = settings.enabled("fp16", "float16")
    automatic = settings.text("bf16", default="auto").lower() == "auto"
    if settings.enabled("bfloat16") or (not fp16 if automatic else settings.enabled("bf16")):
        settings.found.follows_device = automatic
        return "bf16"
    return "fp16" if fp16 else "fp32"
