"""Measuring TRL's own trainers."""

from collections.abc import Iterator

from steptime.measurement.timer import Rule
from steptime.measurement.trainers.runner import TrainRunner, uses_fsdp
from steptime.spec.case import Train
from steptime.spec.result import Result

#: The `optim` of each optimizer.
OPTIM = {
    "adamw": "adamw_torch",
    "adamw-fused": "adamw_torch_fused",
    "adamw-8bit": "adamw_bnb_8bit",
    "paged-adamw": "paged_adamw_32bit",
    "paged-adamw-8bit": "paged_adamw_8bit",
    "adafactor": "adafactor",
    "sgd": "sgd",
}


def updates_of(case: Train) -> int:
    """Optimizer steps in one measured step. GRPO may learn from one batch of rollouts in several."""
    if case.objective != "grpo" or not case.rollouts:
        return 1
    return case.rollouts // (case.batch * case.accumulation * case.gpus)


def _measure(case: Train, rule: Rule, real_weights: bool) -> Result:
    from steptime.measurement.trainers.trl_run import measure_trl

    return measure_trl(case, rule, real_weights)


def _refusals(case: Train, device_type: str) -> Iterator[str]:
    if device_type != "cuda" and uses_fsdp(case):
        yield "Trainer applies sharding fsdp only on GPUs; use sharding ddp"
    if device_type != "cuda" and case.precision.endswith("fp16"):
        yield f"Trainer applies precision {case.precision} only on a GPU; use fp32 or bf16"
    if case.precision == "fp16" and case.method == "full":
        yield "Trainer cannot scale the loss of fp16 weights; use precision amp-fp16"
    if case.packing and case.objective != "sft":
        yield f"TRL has no packing for objective {case.objective}; leave packing out"
    if case.objective == "dpo" and not case.reference:
        yield "objective dpo is measured with its reference; leave reference out"
    if case.objective == "grpo":
        yield from _grpo_refusals(case)


def _grpo_refusals(case: Train) -> Iterator[str]:
    if case.offload != "none":
        yield f"TRL has no offload {case.offload} for objective grpo; use offload none"
    if case.mean_seq:
        yield "grpo is measured with every completion at new_tokens; leave mean_seq out"
    if case.eval_batch:
        yield "grpo is measured without evaluation; leave eval_batch out"
    if case.new_tokens and case.new_tokens >= case.seq:
        yield f"seq counts a prompt and its completion, so it must exceed new_tokens {case.new_tokens}"
    update = case.batch * case.accumulation * case.gpus
    if (rollouts := case.rollouts or update) % update:
        yield f"TRL needs rollouts to be a multiple of batch x accumulation x gpus, which is {update}"
    if rollouts < 2:
        yield "grpo compares the completions of a prompt, so rollouts must be at least 2"


RUNNER = TrainRunner(
    _measure,
    fields=("dora", "modules_to_save", "reference", "rollouts", "new_tokens"),
    choices={
        "objective": ("sft", "dpo", "grpo"),
        "generation_engine": ("transformers",),
        "phase": ("step",),
        "precision": ("fp32", "tf32", "bf16", "fp16", "amp-bf16", "amp-fp16"),
        "sharding": ("ddp", "fsdp"),
        "checkpointing": (False, True),
        "attention": ("sdpa", "flash", "eager"),
        "optimizer": tuple(OPTIM),
        "loss": ("chunked",),
        "offload": ("none", "activations"),
        "quantization": ("none",),
    },
    refusals=_refusals,
    extra="trl",
)
