"""Axolotl configs. Defaults are from utils/schemas/ and utils/config/ in axolotl 0.21."""

from steptime.formats.configs import choices, trainer
from steptime.formats.configs.distributed import DistributedBackend, read_backend, read_fsdp
from steptime.formats.configs.settings import Settings

NAME = "Axolotl 0.21"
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
"""
_LABELS = {
    "*unsloth*": "Unsloth",
    "processor_*": "images",
    "image_*": "images",
    "load_in_8bit": "8-bit weights",
    "lora_modules_to_save": "modules trained in full",
    "unfrozen_parameters": "partly frozen weights",
}
_PARALLELISM = {
    "context_parallel_size": "context parallelism",
    "sequence_parallel_degree": "context parallelism",
    "tensor_parallel_size": "tensor parallelism",
    "expert_parallel_size": "expert parallelism",
    "dp_replicate_size": "hybrid sharding",
    "dp_shard_size": "a device mesh",
}
_ATTENTION_SWITCHES = {
    "flash_attention": "flash",
    "sdp_attention": "sdpa",
    "eager_attention": "eager",
    "xformers_attention": "xformers",
    "flex_attention": "flex",
    "sage_attention": "sage",
}
_LORA_KERNELS = ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel", "lora_embedding_kernel")
_FUSED_KERNELS = (
    *("liger_rope", "liger_rms_norm", "liger_rms_norm_gated", "liger_layer_norm", "liger_swiglu"),
    *("liger_glu_activation", "liger_cross_entropy", "flash_attn_cross_entropy", "flash_attn_rms_norm"),
    *("flash_attn_fuse_mlp", "flash_attn_fuse_qkv", "use_kernels", *_LORA_KERNELS),
)
_KNOWN_PLUGINS = ("LigerPlugin", "CutCrossEntropyPlugin", "LMEvalPlugin", "SwanLabPlugin")


def read(settings: Settings) -> None:
    if settings.enabled("rl"):
        choices.refuse(settings, settings.text("rl").upper(), f"rl: {settings.text('rl')}")
    if settings.enabled("reward_model", "process_reward_model"):
        choices.refuse(settings, "reward modelling", "it has reward_model or process_reward_model")
    choices.read_model(settings, "base_model")
    _read_method(settings)
    _read_batches(settings)
    _read_kernels(settings)
    checkpointing = settings.text("gradient_checkpointing").lower()
    offloads = checkpointing in ("offload", "offload_disk", "unsloth")
    settings.put("checkpointing", offloads or settings.flag("gradient_checkpointing"), "gradient_checkpointing")

    backend = _read_backend(settings)
    weights = _read_dtype(settings)
    cast = None if weights == "fp32" else weights
    keys = ("bf16", "fp16", "bfloat16", "float16", "deepspeed")
    choices.put_precision(settings, weights, cast, backend, *keys, tf32=settings.enabled("tf32"))
    if "optimizer" in settings.found.fields:
        settings.get("optimizer")
    else:
        choices.read_optimizer(settings, "optimizer")
    choices.read_checkpointing_options(settings, "gradient_checkpointing_kwargs")
    if settings.enabled("activation_offloading") or offloads:
        key = "gradient_checkpointing" if offloads else "activation_offloading"
        choices.offload_activations(settings, key)
        if "disk" in settings.text(key):
            settings.unmodelled(key, "to disk")
    settings.finish(trainer.HARMLESS + _HARMLESS, _LABELS)


def _read_method(settings: Settings) -> None:
    adapter, quantized = settings.text("adapter").lower(), settings.flag("load_in_4bit")
    # Training dequantises an MXFP4 checkpoint, which is what a case assumes too.
    if settings.section("model_quantization_config_kwargs").flag("dequantize"):
        settings.get("model_quantization_config")
    if not settings.enabled("adapter"):
        if quantized:
            settings.unmodelled("load_in_4bit", "without an adapter")
        settings.get("lora_r", "lora_dropout", "lora_target_modules", "lora_target_linear")
        settings.put("method", "full", "adapter")
        return
    if adapter not in ("lora", "qlora"):
        settings.unmodelled("adapter", adapter)
    settings.put_count("lora_rank", "lora_r", default=8)
    settings.put("lora_dropout", settings.number("lora_dropout"), "lora_dropout")
    choices.read_targets(settings, "lora_target_modules", "q_proj+v_proj")
    if settings.flag("lora_target_linear"):
        settings.put("lora_targets", "all-linear")
    if settings.flag("load_in_8bit"):
        settings.unmodelled("load_in_8bit", "8-bit weights")
    elif not settings.has(*_LORA_KERNELS) and not settings.enabled("trust_remote_code"):
        settings.found.savings.append("the LoRA kernels that Axolotl turns on itself")
    settings.put("method", "qlora" if quantized or adapter == "qlora" else "lora")


def _read_batches(settings: Settings) -> None:
    batch = settings.put_count("batch", "micro_batch_size", default=1)
    implied = max(1, settings.count("batch_size") // batch)
    accumulation = settings.count("gradient_accumulation_steps", default=implied)
    settings.put("accumulation", accumulation, "gradient_accumulation_steps", "batch_size")
    seq = settings.put_count("seq", "sequence_len", default=512)
    packing = settings.put("packing", settings.flag("sample_packing"), "sample_packing")
    choices.read_padding(settings, to_cap=settings.flag("pad_to_sequence_len") and not packing)
    if settings.enabled("batch_flattening") and not packing:
        settings.saving("batch_flattening")
    choices.read_length(settings, "num_epochs", 1.0)
    settings.get("pretraining_dataset", "eval_batch_size", "eval_sequence_len")
    if settings.enabled("val_set_size", "test_datasets"):
        settings.put_count("eval_batch", "eval_batch_size", default=batch)
        if settings.count("eval_sequence_len", default=seq) > seq:
            settings.unmodelled("eval_sequence_len")


def _read_kernels(settings: Settings) -> None:
    plugins = [name.rpartition(".")[2] for name in settings.names("plugins")]
    for plugin in plugins:
        if plugin not in _KNOWN_PLUGINS:
            settings.unmodelled("plugins", plugin)
    # A plug-in's keys do nothing unless it is listed.
    cut = settings.flag("cut_cross_entropy", default=True) and "CutCrossEntropyPlugin" in plugins
    liger = settings.flag("liger_fused_linear_cross_entropy") and "LigerPlugin" in plugins
    if settings.enabled("liger_fused_linear_cross_entropy", "cut_cross_entropy") and not (cut or liger):
        settings.found.remarks.append("The fused loss has no effect, since its plug-in is not under plugins.")
    chunked = settings.flag("chunked_cross_entropy")
    settings.put(
        "loss", "fused" if cut or liger else "chunked" if chunked else "plain", "plugins", "chunked_cross_entropy"
    )
    settings.saving(*_FUSED_KERNELS)

    switched = [name for key, name in _ATTENTION_SWITCHES.items() if settings.flag(key)]
    attention = settings.text("attn_implementation", default=switched[0] if switched else "")
    choices.put_attention(settings, attention, "attn_implementation", *_ATTENTION_SWITCHES)
    settings.put("compile", settings.enabled("torch_compile"))


def _read_backend(settings: Settings) -> DistributedBackend:
    for key, what in _PARALLELISM.items():
        if settings.number(key) > 1:
            settings.unmodelled(key, what)
    if settings.flag("use_ray"):
        settings.put("gpus", settings.count("ray_num_workers"))
    if settings.enabled("deepspeed") or not settings.enabled("fsdp", "fsdp_config"):
        return read_backend(settings)
    # Axolotl wraps a model for FSDP2 itself, without accelerate's upcast. The `fsdp` list dates from FSDP1.
    default = settings.section("fsdp_config").number("fsdp_version", default=1 if settings.enabled("fsdp") else 2)
    return read_fsdp(settings)._replace(upcasts=settings.number("fsdp_version", default=default) == 1)


def _read_dtype(settings: Settings) -> str:
    """bf16 defaults to auto, which on any GPU since the A100 means true, unless fp16 is asked for."""
    fp16 = settings.enabled("fp16", "float16")
    automatic = settings.text("bf16", default="auto").lower() == "auto"
    if settings.enabled("bfloat16") or (not fp16 if automatic else settings.enabled("bf16")):
        return "bf16"
    return "fp16" if fp16 else "fp32"
