"""Prices a recording on a device, and says where the time and memory go."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from math import exp, hypot, log
from typing import NamedTuple

from steptime.dryrun.lowering import SDPA_BUILD, calls_of, is_cudnn, lower_recording, on_device
from steptime.dryrun.recording import Recording
from steptime.graph.graph import Graph
from steptime.ops.attention import FusedAttention
from steptime.ops.gemm import Gemm
from steptime.prediction.cost.table import KernelTable
from steptime.prediction.explain import Explanation, explain_job
from steptime.prediction.job import Job
from steptime.prediction.predictor import predict_jobs
from steptime.prediction.profile import Profile
from steptime.spec.case import Train
from steptime.spec.device import Device
from steptime.spec.errors import SteptimeError
from steptime.spec.result import Result

# Bytes give only a lower bound on a kernel's time. This is how many times longer such kernels are allowed to take.
_MAX_UNMODELLED_SLOWDOWN = 4
_NOTABLE_SHARE = 0.01


class Share(NamedTuple):
    """A module's, a source line's or an operator's part of a step."""

    name: str
    #: Kernel time, forward and backward. Waiting for the host is not in it.
    time_ms: float
    #: What it holds at the peak.
    memory_bytes: int = 0


@dataclass(slots=True, kw_only=True, repr=False)
class DryRun(Result):
    """A prediction made by running code. Each list of shares has the longest time first."""

    explanation: Explanation
    modules: tuple[Share, ...]
    lines: tuple[Share, ...]
    #: Operators with no cost model, which are priced by their bytes.
    unmodelled: tuple[Share, ...]
    #: The lines at which the host waits for the device, and how often in a step.
    syncs: dict[str, int]


def price(recording: Recording, case: Train, device: Device, profile: Profile) -> DryRun:
    """`case` names the code, the device and the host. Unless it gives a precision, it gets the one recorded."""
    graph = lower_recording(recording, case, device)
    job = Job(case.with_defaults(precision=_main_format(graph)), device, None, graph)
    modules, lines, unmodelled = _shares(recording, job, profile)
    result = _widen_intervals(unmodelled, predict_jobs([job], profile)[0])
    result.metrics["params"] = recording.params
    if not recording.steps[-1].token_shapes:
        if case.job_tokens:
            raise SteptimeError(f"no model in {case.model} was given token ids, so its job cannot be sized in tokens")
        result.metrics = {name: value for name, value in result.metrics.items() if not name.startswith("tokens_per_s")}
    return DryRun(
        **{field.name: getattr(result, field.name) for field in fields(Result)},
        explanation=explain_job(job, profile),
        modules=modules,
        lines=lines,
        unmodelled=unmodelled,
        syncs=recording.steps[-1].syncs,
    )


def _main_format(graph: Graph) -> str:
    flops: Counter[str] = Counter({"fp32": 0})
    for launch in (launch for stage in graph.stages for launch in stage.launches):
        if isinstance(launch.op, Gemm | FusedAttention):
            flops[launch.op.dtype] += round(launch.op.flops * launch.calls)
    return flops.most_common(1)[0][0]


def _shares(recording: Recording, job: Job, profile: Profile) -> list[tuple[Share, ...]]:
    """By module, by line, and by operator with no cost model."""
    counts = Counter((queued.call, queued.site) for step in recording.steps for queued in calls_of(step))
    kernels = {call: list(on_device(call.name, call.kernels, job.device)) for call, _ in counts}
    distinct = list({kernel for launched in kernels.values() for kernel, _ in launched})
    constants = profile.constants(job.device, job.case.host)
    times_us = KernelTable(distinct, job.device, "step").time_us(constants)
    times_us = times_us * [constants[SDPA_BUILD] if is_cudnn(kernel) else 1 for kernel in distinct]
    kernel_ms = dict(zip(distinct, (times_us / 1e3).tolist(), strict=True))
    module_ms, line_ms, unmodelled_ms = (defaultdict[str, float](float) for _ in range(3))
    for (call, site), count in counts.items():
        time_ms = sum(kernel_ms[kernel] * each for kernel, each in kernels[call]) * count / len(recording.steps)
        module_ms[site.module] += time_ms
        line_ms[site.line] += time_ms
        if not call.modelled:
            unmodelled_ms[call.name] += time_ms
    module_bytes, line_bytes = Counter[str](), Counter[str]()
    for live in recording.at_peak:
        module_bytes[live.site.module] += live.size
        line_bytes[live.site.line] += live.size
    return [_ranked(module_ms, module_bytes), _ranked(line_ms, line_bytes), _ranked(unmodelled_ms, {})]


def _ranked(times_ms: Mapping[str, float], sizes: Mapping[str, int]) -> tuple[Share, ...]:
    shares = (Share(name, times_ms.get(name, 0), sizes.get(name, 0)) for name in {**times_ms, **sizes})
    return tuple(sorted(shares, key=lambda share: -share.time_ms))


def _widen_intervals(unmodelled: Sequence[Share], result: Result) -> Result:
    """Widen the slow end of each interval by what operators with no cost model could add."""
    metrics = result.metrics
    share = sum(operator.time_ms for operator in unmodelled) / metrics["step_ms"]
    high = metrics["step_ms_high"] / metrics["step_ms"]
    widening = exp(hypot(log(high), log(1 + share * (_MAX_UNMODELLED_SLOWDOWN - 1)))) / high
    for name in metrics.keys() & {"step_ms_high", "hours_high", "cost_high"}:
        metrics[name] *= widening
    if "tokens_per_s_low" in metrics:
        metrics["tokens_per_s_low"] /= widening
    if share < _NOTABLE_SHARE:
        return result
    names = ", ".join(operator.name for operator in unmodelled[:3])
    warning = f"{share:.0%} of the time is in operators priced only by their bytes, such as {names}, so it errs low."
    return replace(result, warnings=(*result.warnings, warning))
