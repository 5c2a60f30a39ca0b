"""Configs for TRL's commands. Defaults are from trainer/*_config.py in TRL 1.20."""

import re

from steptime.formats.configs import adapters, choices, effects, objectives, trainer
from steptime.formats.configs.distributed import add_offload
from steptime.formats.configs.effects import Label
from steptime.formats.configs.settings import Settings

NAME, ENGINE = "TRL 1.20", "trl"
# Keys that only one of TRL's trainers has. Most of them have beta, so it comes last.
_METHOD_KEYS = {
    "grpo": ("num_generations", "reward_funcs", "reward_weights", "use_vllm", "scale_rewards", "vllm_mode"),
    "ppo": ("num_ppo_epochs", "reward_model_path", "total_episodes"),
    "kto": ("desirable_weight", "undesirable_weight"),
    "distillation": ("teacher_model_name_or_path",),
    "reward": ("center_rewards_coefficient",),
    "simpo": ("simpo_gamma", "cpo_alpha"),
    "dpo": ("ref_model_init_kwargs", "reference_free", "rpo_alpha"),
}
_PREFERENCE_KEYS = ("beta", "precompute_ref_log_probs", "sync_ref_model", "max_prompt_length", "max_completion_length")
_METHOD_LOSSES = {
    "grpo": ("grpo", "dr_grpo", "dapo", "bnpo", "cispo", "sapo"),
    "dpo": ("sigmoid", "hinge", "ipo", "robust", "apo_zero", "apo_down"),
    "kto": ("kto", "apo_zero_unpaired"),
    "simpo": ("simpo",),
}
_METHOD_WORDS = ("sft", "dpo", "grpo", "rloo", "kto", "orpo", "cpo", "simpo", "ppo", "reward")
MARKS = frozenset(
    {"use_peft", "lora_r", "lora_target_modules", "max_length", "max_seq_length", "load_in_4bit", "load_in_8bit"}
    | {"dataset_text_field", "dataset_mixture", "dataset_num_proc", "datasets", "loss_type", "packing_strategy"}
    | {"padding_free", "assistant_only_loss", "completion_only_loss", "activation_offloading", "model_init_kwargs"}
    | {"accelerate_config", "num_processes", "use_liger", *_PREFERENCE_KEYS}
    | {key for keys in _METHOD_KEYS.values() for key in keys}
)
_HARMLESS = """
    env lora_alpha use_rslora bnb_4bit_* truncation_mode shuffle_dataset packing_strategy
    eval_packing completion_only_loss assistant_only_loss router_aux_loss_coef max_completion_length
    test_split_size ignore_bias_buffers system_prompt num_of_sequences chars_per_token
"""
_LABELS = {"*unsloth*": Label("Unsloth", effects.FEWER_ACTIVATIONS)}
_LENGTH = ("max_length", "max_seq_length")
_ADAPTER_KEYS = ("lora_r", "lora_dropout", "lora_target_modules", "lora_task_type", "lora_modules_to_save")


def read(settings: Settings) -> None:
    objective = _read_objective(settings)
    _read_adapters(settings)
    loading = settings.section("model_init_kwargs")
    dtype = ("dtype", "torch_dtype")
    weights = next(filter(None, [choices.read_dtype(loading, *dtype), choices.read_dtype(settings, *dtype)]), "fp32")
    attention = settings.text("attn_implementation")
    source = loading if loading.has("attn_implementation") else settings
    choices.put_attention(source, loading.text("attn_implementation") or attention, "attn_implementation")
    loading.finish("revision trust_remote_code use_cache")

    settings.put_count("seq", *_LENGTH, default=1024)
    if "max_length" in settings.nulls:
        settings.unmodelled("max_length", "null, so samples have no cap", effects.NO_LENGTH_CAP)
    packing = settings.put("packing", settings.flag("packing"), "packing")
    choices.read_padding(settings)
    if not packing:
        settings.saving("padding_free", effect=effects.FEWER_ACTIVATIONS)
    # Since 1.7 the default loss never holds all the logits. Until 1.20, naming nll asked for the plain one.
    if settings.names("loss_type") == ["nll"]:
        settings.remark("Before TRL 1.20, loss_type nll could hold all the logits; if so, --loss plain.")

    cast = trainer.autocast(settings, bf16_by_default=True)
    trainer.read_arguments(settings, weights, cast, checkpointing=True, loss="chunked")
    # TRL turns Liger's loss off, in favour of its own.
    settings.put("loss", "chunked", "loss_type")
    if settings.number("label_smoothing_factor"):
        settings.put("loss", "plain")
    if settings.flag("activation_offloading"):
        add_offload(settings, "activations")
    if objective == "grpo":
        objectives.read_rollouts(settings, new_tokens=512)
    settings.finish(trainer.HARMLESS + objectives.HARMLESS + _HARMLESS, _LABELS)


def _read_adapters(settings: Settings) -> None:
    bits = 4 if settings.flag("load_in_4bit") else 8 if settings.flag("load_in_8bit") else 0
    if not settings.flag("use_peft"):
        if bits:
            settings.unmodelled(f"load_in_{bits}bit", "without use_peft")
        settings.get(*_ADAPTER_KEYS, "use_bnb_nested_quant")
        settings.put("method", "full", "use_peft")
        return
    adapters.read_bits(settings, bits, "bnb", "load_in_8bit")
    settings.saving("use_bnb_nested_quant", effect=effects.NESTED_SCALES)
    settings.put_count("lora_rank", "lora_r", default=16)
    settings.put("lora_dropout", settings.number("lora_dropout", default=0.05), "lora_dropout")
    # peft's own choice for Llama, Mistral, Qwen and Gemma.
    adapters.read_targets(settings, "lora_target_modules", "q_proj+v_proj")
    settings.found.targets_follow_model = True
    adapters.read_expert_targets(settings, "lora_target_parameters")
    adapters.read_extras(settings, saved_key="lora_modules_to_save", dora_key="use_dora")
    if settings.text("lora_task_type", default="CAUSAL_LM") not in ("CAUSAL_LM", "SEQ_CLS"):
        settings.unmodelled("lora_task_type")


def _read_objective(settings: Settings) -> str:
    """A TRL config does not name its trainer; the command does. So its keys, and failing them its names, must tell."""
    if given := settings.found.overrides.get("objective"):
        return objectives.put_objective(settings, given, "")
    method, evidence = _method_by_keys(settings) or _method_by_names(settings) or ("", "")
    preference_key = next((key for key in _PREFERENCE_KEYS if settings.has(key)), None)
    if preference_key and method in ("", "sft"):
        method, evidence = "dpo", f"it has {preference_key}"
    if not method:
        settings.remark("Assuming SFT, as nothing in the file names a trainer; if not, give --objective.")
    elif method != "sft":
        settings.remark(f"Taken for {method.upper()} ({evidence}); if not, give --objective.")
    return objectives.put_objective(settings, method or "sft", evidence)


def _method_by_keys(settings: Settings) -> tuple[str, str] | None:
    losses = settings.names("loss_type")
    for method, keys in _METHOD_KEYS.items():
        if key := next((key for key in keys if settings.has(key)), None):
            return method, f"it has {key}"
        if loss := next((loss for loss in losses if loss in _METHOD_LOSSES.get(method, ())), None):
            return method, f"loss_type is {loss}"
    return None


def _method_by_names(settings: Settings) -> tuple[str, str] | None:
    """The last such word of a name counts, since a DPO run is often named after the SFT model that it starts from."""
    names = {"its name": settings.path.stem} | {key: settings.text(key) for key in ("output_dir", "run_name")}
    for source, name in names.items():
        if words := [word for word in re.split(r"[^a-z]+", name.lower()) if word in _METHOD_WORDS]:
            return words[-1], f"by {source}"
    return None
