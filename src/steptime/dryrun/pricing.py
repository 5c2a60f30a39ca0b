"""Turns a recording into a graph, prices it on a device, and says where the time and memory go."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from math import exp, hypot, log
from typing import NamedTuple

from steptime.dryrun.recording import GRADIENT_REDUCTION, QueuedCall, RecordedStep, Recording, Segment
from steptime.graph.blocks.sdpa import CUDNN_MAX_HEAD_DIM
from steptime.graph.graph import Graph, Launch, Memory, Stage
from steptime.graph.setup import has_grouped_mm, prefers_cudnn
from steptime.ops.attention import FusedAttention
from steptime.ops.gemm import Gemm
from steptime.ops.operator import Operator
from steptime.prediction.cost.table import KernelTable
from steptime.prediction.explain import Explanation, explain_job
from steptime.prediction.job import Job
from steptime.prediction.predictor import predict_jobs
from steptime.prediction.profile import Profile
from steptime.spec.case import Train
from steptime.spec.device import Device
from steptime.spec.errors import SteptimeError
from steptime.spec.result import Result

_MOMENTS = {
    "setup": "while the model is set up",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer step",
}
_PARTS = ("weights", "gradients", "optimizer", "activations", "buffers")
_ROLES = {"mm": "matmul", "addmm": "matmul", "bmm": "matmul", "_to_copy": "cast"}
# Bytes give only a lower bound on a kernel's time. This is how many times longer such kernels are allowed to take.
_MAX_UNMODELLED_SLOWDOWN = 4
# Only some builds of torch let SDPA pick cuDNN. This constant sets its time between that and FlashAttention's.
_SDPA_BUILD = "sdpa_build_ratio"
_NOTABLE_SHARE = 0.01
_UNEVEN_STEPS = 1.05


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
    graph = _graph(recording, case, device)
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


def _graph(recording: Recording, case: Train, device: Device) -> Graph:
    steps = recording.steps
    stages = [
        stage._replace(repeats=1 / len(steps)) for step in steps for stage in _stages(step, device, case.gpus > 1)
    ]
    sizes: Counter[str] = Counter()
    for live in recording.at_peak:
        sizes[live.part] += live.size
    memory = Memory({part: sizes[part] for part in _PARTS if sizes[part]}, _MOMENTS[recording.peak_phase])
    passes = [[queued for queued in _calls(step) if queued.site.module != "optimizer"] for step in steps]
    work = [sum(kernel.bytes for queued in calls for kernel in queued.call.kernels) for calls in passes]
    warnings = recording.warnings
    if max(work) > _UNEVEN_STEPS * min(work):
        warnings += (
            f"The steps differ in size, and only {len(steps)} were seen. A longer batch would need more memory;"
            " raise --steps.",
        )
    tokens = sum(rows * length for step in steps for rows, length in step.token_shapes) / len(steps)
    return Graph(
        stages=stages,
        memory=memory,
        model_flops=0,
        tokens=tokens * case.gpus or 1,
        assumptions=("Loading data keeps up with the device.", *recording.assumptions),
        warnings=warnings,
    )


def _calls(step: RecordedStep) -> Iterator[QueuedCall]:
    return (queued for segment in step.segments for queued in segment.calls)


def _stages(step: RecordedStep, device: Device, several_gpus: bool) -> Iterator[Stage]:
    """The stages and host constants of `predict train`, so that one calibration serves both."""
    passes = step.backward_passes
    yield Stage("forward", (), blocking={"micro_step_us": passes, "module_walk_us": passes * step.walked_modules})
    tensors = step.optimizer_tensors
    for segment in step.segments:
        for name, calls in _split_off_loss(segment):
            reductions = [queued for queued in calls if queued.call.name == GRADIENT_REDUCTION]
            calls = [queued for queued in calls if queued.call.name != GRADIENT_REDUCTION]
            stage = Stage(name, _launches(calls, device), overlapped=_launches(reductions, device))
            if any(_is_cudnn(launch.op) for launch in stage.launches):
                stage = stage._replace(ratios=(("attention", _SDPA_BUILD),))
            by_autograd = [queued for queued in calls if segment.phase == "backward" and not queued.recomputed]
            host_work = {"dispatch_us": len(calls) - len(by_autograd), "backward_dispatch_us": len(by_autograd)}
            if name == "optimizer":
                host_work["optimizer_tensor_us"], tensors = tensors, 0
                stage = stage._replace(scaled_by="optimizer_factor", queued_early=not segment.after_sync)
            elif several_gpus:
                stage = stage._replace(scaled_by="slowest_gpu_ratio")
            yield stage._replace(queued=host_work)


def _split_off_loss(segment: Segment) -> list[tuple[str, list[QueuedCall]]]:
    """The head and the loss are a few long kernels, which hide none of the host's work on the repeated layers."""
    calls = segment.calls
    in_layers = [place for place, queued in enumerate(calls) if "*" in queued.site.module]
    if not in_layers:
        return [(segment.phase, calls)]
    if segment.phase == "forward":
        parts = [("forward", calls[: in_layers[-1] + 1]), ("loss", calls[in_layers[-1] + 1 :])]
    else:
        parts = [("loss", calls[: in_layers[0]]), ("backward", calls[in_layers[0] :])]
    return [part for part in parts if part[1]]


def _launches(calls: Sequence[QueuedCall], device: Device) -> list[Launch]:
    return [
        Launch(kernel, _role(call.name), count * times)
        for call, count in Counter(queued.call for queued in calls).items()
        for kernel, times in _on_device(call.name, call.kernels, device)
    ]


def _role(name: str) -> str:
    return "attention" if name.startswith("_scaled_dot_product") else _ROLES.get(name, name.lstrip("_"))


def _on_device(name: str, kernels: Sequence[Operator], device: Device) -> Iterator[tuple[Operator, int]]:
    """What differs between devices that a script cannot tell apart."""
    for kernel, count in Counter(kernels).items():
        if isinstance(kernel, Gemm) and kernel.dtype == "tf32" and not device.supports("tf32"):
            kernel = kernel._replace(dtype="fp32")
        if isinstance(kernel, Gemm) and name == "_grouped_mm" and not has_grouped_mm(device, kernel.dtype):
            kernel, count = kernel._replace(batch=1), count * kernel.batch
        if isinstance(kernel, FusedAttention) and kernel.head_dim <= CUDNN_MAX_HEAD_DIM:
            kernel = kernel._replace(kernel="cudnn") if prefers_cudnn(device, kernel.dtype) else kernel
        yield kernel, count


def _is_cudnn(kernel: Operator) -> bool:
    return isinstance(kernel, FusedAttention) and kernel.kernel == "cudnn"


def _main_format(graph: Graph) -> str:
    flops: Counter[str] = Counter({"fp32": 0})
    for launch in (launch for stage in graph.stages for launch in stage.launches):
        if isinstance(launch.op, Gemm | FusedAttention):
            flops[launch.op.dtype] += round(launch.op.flops * launch.calls)
    return flops.most_common(1)[0][0]


def _shares(recording: Recording, job: Job, profile: Profile) -> list[tuple[Share, ...]]:
    """By module, by line, and by operator with no cost model."""
    counts = Counter((queued.call, queued.site) for step in recording.steps for queued in _calls(step))
    kernels = {call: list(_on_device(call.name, call.kernels, job.device)) for call, _ in counts}
    distinct = list({kernel for launched in kernels.values() for kernel, _ in launched})
    constants = profile.constants(job.device, job.case.host)
    times_us = KernelTable(distinct, job.device, "step").time_us(constants)
    times_us = times_us * [constants[_SDPA_BUILD] if _is_cudnn(kernel) else 1 for kernel in distinct]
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
