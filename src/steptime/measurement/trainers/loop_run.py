"""Times a `TrainStep`."""

import sys
from importlib import import_module

import torch

from steptime.measurement import ranks
from steptime.measurement.environment import synchronize
from steptime.measurement.memory import cpu_tensor_peak
from steptime.measurement.summary import confirm_compiled, timed_result
from steptime.measurement.support import needs_bitsandbytes
from steptime.measurement.timer import Rule, Timing, time_calls
from steptime.measurement.train import TrainStep
from steptime.measurement.watch import Watch
from steptime.spec.case import Train
from steptime.spec.result import Result


def measure_loop(case: Train, rule: Rule, real_weights: bool) -> Result:
    if case.method == "lora" and not needs_bitsandbytes(case):
        _hide_bitsandbytes()
    watch = Watch()
    step = TrainStep(case, real_weights=real_weights)

    def before() -> None:
        step.load_batches()
        ranks.barrier()

    timing = time_calls(step, watch.lengthen(rule), sync=synchronize, before=before, agree=ranks.agree, watch=watch)
    losses: list[float] = []

    def untimed() -> None:
        losses.append(float(step()))
        step.run_longest()

    peak = None
    if step.device.type == "cpu":
        peak = cpu_tensor_peak(untimed, step.tensors())
    else:
        untimed()
    if ranks.largest(float(not torch.tensor(losses).isfinite().all())):
        return diverged(case)
    result = training_result(case, timing, step.tokens, step.params)
    watch.annotate(result, timing, peak)
    if case.loss == "fused":
        result.warnings += ("The fused loss ran as plain torch operators; Liger's kernel is faster.",)
    return result


def diverged(case: Train) -> Result:
    return Result(case, "measured", "failed", message=f"the loss is not finite in precision {case.precision}")


def training_result(case: Train, timing: Timing, tokens: float, params: int) -> Result:
    """`tokens` are the real ones of a step, over all GPUs."""
    times = {"step_ms": [seconds * 1e3 for seconds in timing.seconds]}
    if case.objective == "grpo":
        times["generation_ms"] = [generating * 1e3 for generating, _ in timing.laps]
    rates = {"tokens_per_s": [tokens / seconds for seconds in timing.seconds]}
    result = timed_result(case, timing, times, rates, compiled=bool(case.compile))
    result.metrics["params"] = params
    if case.compile:
        confirm_compiled(result)
    return result


def _hide_bitsandbytes() -> None:
    """peft would spend two seconds importing it, only to find that no layer is quantised."""
    if "bitsandbytes" not in sys.modules:
        sys.modules["bitsandbytes"] = None  # type: ignore[assignment]
        import_module("peft.import_utils").is_bnb_available.cache_clear()
