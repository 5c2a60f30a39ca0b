"""Measuring a plain loop on transformers and peft."""

from collections.abc import Iterator

from steptime.measurement.timer import Rule
from steptime.measurement.trainers.runner import TORCH_OPTIMIZERS, TrainRunner
from steptime.spec.case import Train
from steptime.spec.result import Result


def _measure(case: Train, rule: Rule, real_weights: bool) -> Result:
    from steptime.measurement.trainers.loop_run import measure_loop

    return measure_loop(case, rule, real_weights)


def _refusals(case: Train, device_type: str) -> Iterator[str]:
    if case.offload == "optimizer" and case.optimizer not in TORCH_OPTIMIZERS:
        yield f"optimizer {case.optimizer} cannot be offloaded here; use adamw-fused"
    if case.offload == "parameters" and case.gpus > 1 and case.sharding not in ("fsdp", "zero3"):
        yield f"offload parameters needs sharding fsdp or zero3, not {case.sharding}"


RUNNER = TrainRunner(
    _measure,
    fields=("precision", "phase", "loss"),
    choices={
        "objective": ("sft",),
        "sharding": ("ddp", "zero1", "zero2", "fsdp", "zero3"),
        "checkpointing": (False, True),
        "attention": ("sdpa", "flash", "eager"),
        "optimizer": (*TORCH_OPTIMIZERS, "adamw-8bit", "paged-adamw-8bit", "adafactor"),
        "offload": ("none", "optimizer", "parameters", "activations"),
        "quantization": ("none",),
    },
    refusals=_refusals,
    can_trace=True,
)
