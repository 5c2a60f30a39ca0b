"""Measures one case in a process that serves nothing else. A sweep calls it in a fresh child, on each rank."""

import os
import sys
from importlib import import_module

import torch

from steptime.measurement import ranks
from steptime.measurement.engines.registry import RUNNERS
from steptime.measurement.environment import synchronize, torch_device
from steptime.measurement.memory import cpu_tensor_peak
from steptime.measurement.operators import measure_op
from steptime.measurement.summary import confirm_compiled, timed_result
from steptime.measurement.support import needs_bitsandbytes
from steptime.measurement.timer import Rule, time_calls
from steptime.measurement.train import TrainStep
from steptime.measurement.watch import Watch
from steptime.spec.case import Generate, Op, Train
from steptime.spec.result import Result


def measure_case(case: Train | Generate | Op, rule: Rule, real_weights: bool = False) -> Result:
    """`case` is localised and supported. Running out of memory raises."""
    if isinstance(case, Op):
        result = measure_op(case, rule)
    else:
        if isinstance(case, Train):
            result = _measure_train(case, rule, real_weights)
        else:
            result = RUNNERS[case.engine].measure(case, rule, real_weights)
        result.tags["weights"] = "real" if real_weights else "random"
    result.tags["process"] = os.getpid()
    if torch_device() == "cpu":
        result.tags["threads"] = torch.get_num_threads()
    return result


def _measure_train(case: Train, rule: Rule, real_weights: bool) -> Result:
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
        return Result(case, "measured", "failed", message=f"the loss is not finite in precision {case.precision}")
    times = {"step_ms": [seconds * 1e3 for seconds in timing.seconds]}
    rates = {"tokens_per_s": [step.tokens / seconds for seconds in timing.seconds]}
    result = timed_result(case, timing, times, rates, compiled=case.compile)
    result.metrics["params"] = step.params
    watch.annotate(result, timing, peak)
    if case.loss == "fused":
        result.warnings += ("The fused loss ran as plain torch operators; Liger's kernel is faster.",)
    if case.compile:
        confirm_compiled(result)
    return result


def _hide_bitsandbytes() -> None:
    """peft would spend two seconds importing it, only to find that no layer is quantised."""
    if "bitsandbytes" not in sys.modules:
        sys.modules["bitsandbytes"] = None  # type: ignore[assignment]
        import_module("peft.import_utils").is_bnb_available.cache_clear()
