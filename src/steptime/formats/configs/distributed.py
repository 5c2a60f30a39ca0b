"""DeepSpeed, FSDP and accelerate settings, as transformers 5.27 and its accelerate apply them."""

from typing import Literal, NamedTuple

from steptime.formats.configs import effects
from steptime.formats.configs.effects import Label
from steptime.formats.configs.settings import Settings


class DistributedBackend(NamedTuple):
    name: Literal["ddp", "deepspeed", "fsdp"] = "ddp"
    #: The 16-bit format that it turns on, whatever the training arguments say.
    dtype: str | None = None
    #: Whether FSDP keeps its trainable shards in fp32.
    upcasts: bool = True


_ZERO_STAGES = ("ddp", "zero1", "zero2", "zero3")
# SHARD_GRAD_OP keeps whole weights from forward to backward, as ZeRO-2 does.
_FSDP_STRATEGIES = {
    **dict.fromkeys(("full_shard", "true", "1"), "fsdp"),
    **dict.fromkeys(("shard_grad_op", "false", "2"), "zero2"),
    **dict.fromkeys(("no_shard", "3"), "ddp"),
    **dict.fromkeys(("hybrid_shard", "4"), "hsdp"),
}
_DEEPSPEED_HARMLESS = """
    train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping scheduler
    steps_per_print wall_clock_breakdown zero_allow_untested_optimizer zero_force_ds_cpu_optimizer prescale_gradients
    gradient_predivide_factor dump_state memory_breakdown flops_profiler comms_logger tensorboard wandb csv_monitor
    comms_config monitor_config checkpoint aio activation_checkpointing
"""
_ZERO_HARMLESS = """
    overlap_comm contiguous_gradients reduce_scatter allgather_partitions *_bucket_size sub_group_size
    round_robin_gradients *param_persistence_threshold *max_live_parameters *max_reuse_distance
    *gather_*_weights_on_model_save ignore_unused_parameters
"""
_FSDP_HARMLESS = """
    version *state_dict_type cpu_ram_efficient_loading cpu_offload_pin_memory transformer_layer_cls_to_wrap
    sync_module_states use_orig_params limit_all_gathers *_prefetch *_prefetch_policy min_num_params
"""
_ACCELERATE_HARMLESS = """
    compute_environment debug distributed_type downcast_bf16 enable_cpu_affinity gpu_ids machine_rank main_*
    rdzv_backend same_network
"""
# The configs that TRL 1.20 ships under these names; all but single_gpu ask for 8 processes.
_TRL_PRESETS: dict[str, dict[str, object]] = {
    "single_gpu": {"num_processes": 1},
    "multi_gpu": {},
    **{f"zero{stage}": {"deepspeed_config": {"zero_stage": stage}} for stage in (1, 2, 3)},
    **{f"fsdp{version}": {"distributed_type": "FSDP"} for version in (1, 2)},
}


def add_offload(settings: Settings, what: str) -> None:
    """Offloading the parameters implies the optimizer."""
    parts = {*settings.fields.get("offload", "none").split("+"), what}
    implied = {"optimizer"} if "parameters" in parts else set()
    settings.put("offload", "+".join(sorted(parts - implied - {"none"}, reverse=True)))


def read_backend(settings: Settings) -> DistributedBackend:
    """Sets sharding, and offload, gpus, checkpointing or optimizer where these settings decide them."""
    settings.put("sharding", "ddp", "deepspeed", "fsdp", "accelerate_config")
    launched = _read_accelerate(settings)
    if settings.enabled("deepspeed"):
        settings.get("fsdp", "fsdp_config")
        return read_deepspeed(settings.section("deepspeed"))
    if settings.enabled("fsdp"):
        return read_fsdp(settings)._replace(dtype=launched.dtype)
    settings.get("fsdp_config")
    return launched


def read_fsdp(settings: Settings) -> DistributedBackend:
    """Reads the words in `fsdp`, and `fsdp_config`, whose keys may start with fsdp_."""
    words = [word.lower() for word in settings.names("fsdp")]
    given = settings.section("fsdp_config")
    values = {key.removeprefix("fsdp_"): value for key, value in given.values.items()}
    config = Settings(values, given.path, given.found, given.prefix)

    default = next((word for word in words if "shard" in word), "full_shard")
    strategy = config.text("sharding_strategy", "reshard_after_forward", default=default).lower()
    if strategy not in _FSDP_STRATEGIES:
        settings.unmodelled("fsdp", strategy, effects.LESS_SHARDING)
    settings.put("sharding", _FSDP_STRATEGIES.get(strategy, "fsdp"))
    if config.enabled("offload_params", "cpu_offload") or "offload" in words:
        add_offload(settings, "parameters")
    if config.flag("activation_checkpointing"):
        settings.put("checkpointing", True)
    if (policy := config.text("auto_wrap_policy").upper()) not in ("", "TRANSFORMER_BASED_WRAP"):
        config.unmodelled("auto_wrap_policy", policy, effects.LESS_SHARDING)
    config.finish(_FSDP_HARMLESS)
    return DistributedBackend("fsdp")


def read_deepspeed(config: Settings) -> DistributedBackend:
    """Trainer stops when the batch sizes here differ from its own, so they add nothing."""
    zero = config.section("zero_optimization")
    _put_stage(zero, "stage")
    for key, offload in (("offload_optimizer", "optimizer"), ("offload_param", "parameters")):
        section = zero.section(key)
        _put_offload(section, "device", offload)
        if section.number("ratio", default=1) != 1:
            section.unmodelled("ratio", "partial offload", effects.LESS_OFFLOAD)
    if zero.flag("cpu_offload"):
        add_offload(zero, "optimizer")
    if zero.number("zero_hpz_partition_size") > 1:
        zero.unmodelled("zero_hpz_partition_size", effect=effects.LESS_SHARDING)
    zero.finish(_ZERO_HARMLESS, {"zero_quantized_*": Label("", effects.OTHER_KERNEL)})

    if optimizer := config.section("optimizer").text("type"):
        config.put("optimizer", "adamw-fused")
        if optimizer.lower() not in ("adam", "adamw"):
            config.unmodelled("optimizer", optimizer, effects.OTHER_OPTIMIZER)
    switches = {"fp16": config.section("fp16"), "bf16": config.section("bf16", "bfloat16")}
    dtype = next((name for name, each in switches.items() if each.text("enabled").lower() == "true"), None)
    for each in switches.values():
        each.finish("enabled auto_cast *loss_scale* initial_scale_power *hysteresis")
    config.finish(_DEEPSPEED_HARMLESS, {"tensor_parallel": Label("AutoTP", effects.MORE_SHARDING)})
    return DistributedBackend("deepspeed", dtype)


def _read_accelerate(settings: Settings) -> DistributedBackend:
    if (name := settings.get("accelerate_config")) and isinstance(name, str) and name in _TRL_PRESETS:
        config = Settings({"num_processes": 8} | _TRL_PRESETS[name], settings.path, settings.found)
    else:
        config = settings.section("accelerate_config", "config_file")
    for source in (config, settings):
        if source.has("num_processes"):
            source.put("gpus", source.count("num_processes"))
        if source.count("num_machines") > 1:
            source.put("nodes", source.count("num_machines"))

    mixed = config.text("mixed_precision").lower()
    if mixed == "fp8":
        config.unmodelled("mixed_precision", "fp8", effects.OTHER_KERNEL)
    backend = DistributedBackend(dtype=mixed if mixed in ("bf16", "fp16") else None)
    if config.text("distributed_type").upper() == "FSDP":
        backend = read_fsdp(config)._replace(dtype=backend.dtype)
    elif (plugin := config.section("deepspeed_config")).enabled("deepspeed_config_file"):
        backend = read_deepspeed(plugin.section("deepspeed_config_file"))
    elif plugin.values:
        _put_stage(plugin, "zero_stage")
        _put_offload(plugin, "offload_optimizer_device", "optimizer")
        _put_offload(plugin, "offload_param_device", "parameters")
        plugin.finish("deepspeed_* zero3_* gradient_*")
        backend = backend._replace(name="deepspeed")
    dynamo = config.section("dynamo_config")
    if dynamo.enabled("dynamo_backend"):
        settings.put("compile", "layers" if dynamo.flag("dynamo_use_regional_compilation") else True)
    config.finish(_ACCELERATE_HARMLESS)
    return backend


def _put_stage(settings: Settings, key: str) -> None:
    if (stage := settings.number(key)) not in range(len(_ZERO_STAGES)):
        raise settings.invalid((key,), "0, 1, 2 or 3")
    settings.put("sharding", _ZERO_STAGES[int(stage)])


def _put_offload(settings: Settings, key: str, offload: str) -> None:
    if settings.enabled(key):
        add_offload(settings, offload)
        if settings.text(key).lower() != "cpu":
            settings.unmodelled(key, settings.text(key), effects.ONLY_TIME)
