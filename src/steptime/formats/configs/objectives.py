"""Preference and reinforcement methods, which the tools take from TRL."""

from typing import NoReturn

from steptime.formats.configs import effects
from steptime.formats.configs.settings import Settings
from steptime.spec.errors import SteptimeError

# Each method is costed as the objective that runs the same passes.
_OBJECTIVES = {"sft": "sft", "pt": "sft", "kto": "kto", "rm": "reward", "reward": "reward"}
_OBJECTIVES |= dict.fromkeys(("dpo", "ipo", "orpo", "simpo", "cpo"), "dpo")
_OBJECTIVES |= dict.fromkeys(("grpo", "gdpo", "rloo"), "grpo")
_WITHOUT_REFERENCE = ("orpo", "simpo", "cpo")
_USUAL_GENERATIONS = 8
#: Keys that shape the loss on a few numbers for each sample, or say where a server listens.
HARMLESS = """
    beta *_beta rpo_alpha orpo_alpha cpo_alpha simpo_gamma ld_alpha *label_smoothing loss_weights f_* discopop_tau
    *desirable_weight kto_*_weight center_rewards_coefficient disable_dropout sync_ref_model ref_model_* reward_func*
    reward_weights scale_rewards epsilon* delta temperature top_* min_p repetition_penalty importance_sampling_level
    mask_truncated_completions multi_objective_aggregation log_* num_completions_to_print vllm_server_* vllm_group_port
    vllm_importance_* vllm_max_model_len* vllm_model_impl precompute_ref_batch_size max_prompt_length num_generations*
    generation_kwargs ds3_gather_for_generation use_bias_correction_kl
"""
# `read_rollouts` reads these. They mean nothing once a flag names another objective.
HARMLESS += """
    use_vllm vllm_mode vllm_tensor_parallel_size vllm_gpu_memory_utilization vllm_enable_sleep_mode sleep_level
    generation_batch_size steps_per_generation num_iterations
"""


def refuse(settings: Settings, method: str, evidence: str) -> NoReturn:
    raise SteptimeError(
        f"{settings.path} is a config for {method} ({evidence}), which is not modelled; "
        "supervised training, DPO, KTO, reward models and GRPO are"
    )


def put_objective(settings: Settings, method: str, evidence: str) -> str:
    """`method` is the tool's word for it."""
    if (method := method.lower()) not in _OBJECTIVES:
        refuse(settings, method.upper(), evidence)
    if method in _WITHOUT_REFERENCE or settings.enabled("precompute_ref_log_probs", "reference_free"):
        settings.put("reference", False)
    return settings.put("objective", _OBJECTIVES[method])


def read_rollouts(
    settings: Settings, *, new_tokens: int, beta: float = 0, share: float = 0.3, prompt_key: str = "max_prompt_length"
) -> None:
    """The keys of TRL's GRPOConfig, with a tool's own defaults. Call it once `accumulation` is set."""
    length = settings.put_count("new_tokens", "max_completion_length", default=new_tokens)
    settings.put("reference", settings.number("beta", default=beta) != 0, "beta")
    settings.found.generations = generations = settings.count("num_generations", default=_USUAL_GENERATIONS)
    settings.remark(f"--samples counts the dataset's prompts, and each gets {generations} completions.")
    if settings.has(prompt_key):
        settings.put("seq", length + settings.count(prompt_key))
    elif settings.fields.get("seq", 0) <= length or "seq" in settings.found.assumed:
        settings.put("seq", length + 512)
        settings.remark("Prompts are taken as 512 tokens; --seq gives prompt and completion together.")
    if settings.has("generation_batch_size"):
        settings.put("rollouts", settings.count("generation_batch_size"))
    for key in ("steps_per_generation", "num_iterations"):
        if settings.count(key) > 1:
            settings.unmodelled(key, effect=effects.MORE_ACTIVATIONS if "steps" in key else effects.ONLY_TIME)
    _read_generator(settings, share)


def _read_generator(settings: Settings, share: float) -> None:
    with_vllm, mode = settings.flag("use_vllm"), settings.text("vllm_mode", default="colocate")
    settings.put("generation_engine", "vllm" if with_vllm else "transformers", "use_vllm")
    parallel = settings.count("vllm_tensor_parallel_size")
    share = settings.number("vllm_gpu_memory_utilization", default=share)
    sleeps = settings.enabled("vllm_enable_sleep_mode", "sleep_level")
    if not with_vllm:
        return
    settings.put("generation_tensor_parallel", parallel)
    if mode == "server":
        settings.put("generation_gpus", parallel)
        settings.put("gpus", settings.fields.get("gpus", 1) + parallel)
        settings.remark(f"vLLM's server is taken to have {parallel} GPU(s), which --gpus counts too.")
    else:
        settings.put("memory_utilization", share, "vllm_gpu_memory_utilization")
        settings.put("sleep_mode", sleeps, "vllm_enable_sleep_mode", "sleep_level")
