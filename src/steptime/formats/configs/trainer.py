"""TrainingArguments, which TRL and LLaMA-Factory extend. Defaults are from training_args.py in transformers 5.27."""

from steptime.formats.configs import choices, effects
from steptime.formats.configs.distributed import DistributedBackend, read_backend
from steptime.formats.configs.settings import Settings

NAME, ENGINE = "Trainer (transformers 5.27)", "transformers"
#: Keys of the example script run_clm.py. TrainingArguments' own keys tell no tool from another.
MARKS = frozenset({"block_size", "train_file", "validation_file", "dataset_config_name", "max_train_samples"})

#: Patterns of keys that change neither a step's time nor its memory on the GPU by anything that matters.
HARMLESS = """
    output_dir overwrite_output_dir learning_rate lr_* warmup_* weight_decay adam_* max_grad_norm seed data_seed
    logging_* log_* disable_tqdm report_to run_name project trackio_* wandb_* save_* push_to_hub* hub_* *_token
    eval_steps eval_delay eval_on_start eval_do_concat_batches eval_use_gather_object eval_accumulation_steps
    prediction_loss_only batch_eval_metrics load_best_model_at_end metric_for_best_model greater_is_better
    average_tokens_across_devices neftune_noise_alpha include_num_input_tokens_seen include_tokens_per_second
    enable_jit_checkpoint ignore_data_skip restore_callback_states_from_checkpoint resume_from_checkpoint
    dataloader_* remove_unused_columns label_names train_sampling_strategy group_by_length length_column_name
    ddp_* local_rank skip_memory_metrics do_train do_eval do_predict *_full_eval debug
    torch_compile_backend torch_compile_mode torch_empty_cache_steps half_precision_backend fp16_backend
    fp16_opt_level past_index ray_scope _n_gpu trust_remote_code model_revision cache_dir token use_fast_tokenizer
    tokenizer_name* low_cpu_mem_usage overwrite_cache preprocessing_* dataset* streaming chat_template*
"""
_SCRIPT_HARMLESS = "train_file validation_* max_eval_samples keep_linebreaks"
_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")
_LENGTH = ("block_size", "model_max_length")
_STRATEGY = ("eval_strategy", "evaluation_strategy")


def read(settings: Settings) -> None:
    """A script of the user's own, or run_clm.py. The script loads the model, so the file may not say how."""
    settings.put("method", "full")
    weights = choices.read_dtype(settings, "dtype", "torch_dtype")
    if settings.has(*_LENGTH):
        settings.put("seq", settings.count(*_LENGTH))
    else:
        settings.remark("The file gives no sequence length; set it with --seq.")
    choices.put_attention(settings, settings.text("attn_implementation"), "attn_implementation")
    read_arguments(settings, weights or "auto", autocast(settings), checkpointing=False, loss="plain")
    if settings.number("label_smoothing_factor"):
        settings.unmodelled("label_smoothing_factor", effect=effects.WHOLE_LOGITS)
    choices.note_sample_cap(settings, "max_train_samples")
    settings.finish(HARMLESS + _SCRIPT_HARMLESS)


def autocast(settings: Settings, *, bf16_by_default: bool = False) -> str | None:
    fp16 = settings.flag("fp16")
    return "bf16" if settings.flag("bf16", default=bf16_by_default and not fp16) else "fp16" if fp16 else None


def read_arguments(
    settings: Settings, weights: str, cast: str | None, *, checkpointing: bool, loss: str, batch: int = 8
) -> DistributedBackend:
    """Call it once `method` is set. `checkpointing`, `loss` and `batch` are the tool's defaults."""
    choices.read_model(settings, "model_name_or_path")
    settings.put_count("batch", "per_device_train_batch_size", default=batch)
    settings.put_count("accumulation", "gradient_accumulation_steps", default=1)
    settings.put("checkpointing", settings.flag(*_CHECKPOINTING, default=checkpointing), *_CHECKPOINTING)
    settings.put("compile", settings.flag("torch_compile") or settings.enabled("torch_compile_backend"))
    choices.read_length(settings, "num_train_epochs", 3.0)
    read_loss(settings, loss)
    if settings.enabled(*_STRATEGY, "do_eval", "eval_on_start"):
        settings.put_count("eval_batch", "per_device_eval_batch_size", default=batch)
    settings.get("per_device_eval_batch_size")
    if settings.flag("auto_find_batch_size"):
        settings.unmodelled("auto_find_batch_size", effect=effects.SMALLER_BATCH)
    read_accelerator_options(settings)

    backend = read_backend(settings)
    if weights == "auto":
        weights = cast or "bf16"
        settings.remark("The checkpoint is taken to hold 16-bit weights; otherwise pass --precision.")
    keys = ("bf16", "fp16", "pure_bf16", "dtype", "torch_dtype", "deepspeed")
    choices.put_precision(settings, weights, cast, backend, *keys, tf32=settings.flag("tf32"))
    if "optimizer" in settings.fields:
        settings.get("optim")
    else:
        choices.read_optimizer(settings, "optim")
    choices.read_checkpointing_options(settings, "activation_checkpointing_kwargs", "gradient_checkpointing_kwargs")
    return backend


def read_loss(settings: Settings, default: str) -> None:
    switches = ("use_liger_kernel", "use_liger", "enable_liger_kernel")
    options = settings.section("liger_kernel_config")
    fused = settings.enabled(*switches) and options.flag("fused_linear_cross_entropy", default=True)
    settings.put("loss", "fused" if fused else default, *switches)
    if settings.enabled(*switches):
        settings.put("fused_kernels", options.flag("rms_norm", default=True) and options.flag("swiglu", default=True))


def read_accelerator_options(settings: Settings) -> None:
    options = settings.section("accelerator_config")
    if options.section("gradient_accumulation_kwargs").flag("sync_each_batch"):
        settings.put("sync_each_batch", True)
    if options.flag("split_batches"):
        options.unmodelled("split_batches", effect=effects.SMALLER_BATCH)
