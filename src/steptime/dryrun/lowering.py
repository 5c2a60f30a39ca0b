"""Turns a recording into a graph of stages, with the kernels that one device would pick."""

from collections import Counter
from collections.abc import Iterator, Sequence

from steptime.dryrun.recording import GRADIENT_REDUCTION, QueuedCall, RecordedStep, Recording, Segment
from steptime.graph.blocks.sdpa import CUDNN_MAX_HEAD_DIM
from steptime.graph.graph import Graph, Launch, Memory, Stage
from steptime.graph.setup import has_grouped_mm, prefers_cudnn
from steptime.ops.attention import FusedAttention
from steptime.ops.gemm import Gemm
from steptime.ops.operator import Operator
from steptime.spec.case import Train
from steptime.spec.device import Device

_MOMENTS = {
    "setup": "while the model is set up",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer step",
}
_PARTS = ("weights", "gradients", "optimizer", "activations", "buffers")
_ROLES = {"mm": "matmul", "addmm": "matmul", "bmm": "matmul", "_to_copy": "cast"}
# Only some builds of torch let SDPA pick cuDNN. This constant sets its time between that and FlashAttention's.
SDPA_BUILD = "sdpa_build_ratio"
_UNEVEN_STEPS = 1.05


def lower_recording(recording: Recording, case: Train, device: Device) -> Graph:
    steps = recording.steps
    stages = [
        stage._replace(repeats=1 / len(steps)) for step in steps for stage in _stages(step, device, case.gpus > 1)
    ]
    sizes: Counter[str] = Counter()
    for live in recording.at_peak:
        sizes[live.part] += live.size
    memory = Memory({part: sizes[part] for part in _PARTS if sizes[part]}, _MOMENTS[recording.peak_phase])
    passes = [[queued for queued in calls_of(step) if queued.site.module != "optimizer"] for step in steps]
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


def calls_of(step: RecordedStep) -> Iterator[QueuedCall]:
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
            if any(is_cudnn(launch.op) for launch in stage.launches):
                stage = stage._replace(ratios=(("attention", SDPA_BUILD),))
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
        for kernel, times in on_device(call.name, call.kernels, device)
    ]


def _role(name: str) -> str:
    return "attention" if name.startswith("_scaled_dot_product") else _ROLES.get(name, name.lstrip("_"))


def on_device(name: str, kernels: Sequence[Operator], device: Device) -> Iterator[tuple[Operator, int]]:
    """What differs between devices that a script cannot tell apart."""
    for kernel, count in Counter(kernels).items():
        if isinstance(kernel, Gemm) and kernel.dtype == "tf32" and not device.supports("tf32"):
            kernel = kernel._replace(dtype="fp32")
        if isinstance(kernel, Gemm) and name == "_grouped_mm" and not has_grouped_mm(device, kernel.dtype):
            kernel, count = kernel._replace(batch=1), count * kernel.batch
        if isinstance(kernel, FusedAttention) and kernel.head_dim <= CUDNN_MAX_HEAD_DIM:
            kernel = kernel._replace(kernel="cudnn") if prefers_cudnn(device, kernel.dtype) else kernel
        yield kernel, count


def is_cudnn(kernel: Operator) -> bool:
    return isinstance(kernel, FusedAttention) and kernel.kernel == "cudnn"
