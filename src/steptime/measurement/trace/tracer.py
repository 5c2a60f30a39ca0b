"""Runs one step under torch.profiler."""

import json
import tempfile
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from steptime.measurement.engines.registry import runner_of
from steptime.measurement.environment import Hardware, synchronize
from steptime.measurement.processes.child import explain
from steptime.measurement.support import check_supported, uses_fsdp
from steptime.measurement.timer import Rule, time_calls
from steptime.measurement.trace.attribution import attribute
from steptime.measurement.trace.ncu import ClockControl, join_counters, run_ncu
from steptime.measurement.trace.records import Trace, TracedKernel
from steptime.measurement.trace.roles import Marker
from steptime.measurement.trace.subjects import build_subject
from steptime.measurement.trainers.registry import TRAINERS
from steptime.spec.case import Generate, Train
from steptime.spec.collector import collector_paused
from steptime.spec.errors import SteptimeError
from steptime.spec.models.load import load_architecture
from steptime.spec.whole_file import write_whole

_WARMUP = Rule(min_warmup_s=0.1, max_warmup_s=0.5, min_time_s=0.1, max_time_s=0.5, min_samples=1)


def record_trace(
    case: Train | Generate,
    hardware: Hardware,
    *,
    layers: int | None = None,
    ncu: ClockControl | None = None,
    perfetto: Path | None = None,
) -> Trace:
    """The kernels of a localised case. `ncu` is None, or how Nsight Compute should treat the clocks."""
    _check(case, hardware, layers, ncu)
    depth, on_gpu = load_architecture(case.model).depth, hardware.type == "cuda"
    layers = layers if layers and layers < depth else None
    # First, while this process holds no model.
    counted = run_ncu(case, layers, ncu) if ncu else []
    try:
        profiled, marker, untraced_us = _profile_step(case, layers, on_gpu)
    except RuntimeError as error:
        # cuBLAS and cuDNN have their own words for it, and torch.compile wraps it.
        if explain(error).status != "oom":
            raise
        raise SteptimeError(f"{hardware.name} ran out of memory; trace fewer layers with --layers") from None
    kernels = attribute(profiled["traceEvents"], marker.marks, on_gpu=on_gpu)
    if not kernels:
        raise SteptimeError("the profiler saw no kernels; CUPTI may be missing, or held by another profiler")
    if perfetto:
        write_whole(perfetto, json.dumps(profiled))

    notes = [_overhead_note(kernels, untraced_us, on_gpu, scaled=bool(layers))]
    if on_gpu:
        kernels = _with_untraced_idle(kernels, untraced_us)
    if layers:
        notes.append(
            f"Traced {layers} of {depth} layers. Sums are scaled up to all {depth}; a kernel's own time is not."
        )
    if case.compile:
        notes.append("Compiling fuses across modules, so the model's kernels have no role.")
    elif runner := runner_of(case):
        notes += runner.trace_notes
    if ncu:
        kernels = join_counters(kernels, counted, ncu)
        notes.append(_ncu_note(kernels, ncu))
    return Trace(case, kernels, notes=tuple(notes))


def _check(case: Train | Generate, hardware: Hardware, layers: int | None, ncu: ClockControl | None) -> None:
    if case.gpus > 1 or (isinstance(case, Train) and uses_fsdp(case)):
        raise SteptimeError("a trace follows one device that holds its own weights; use --layers for a large model")
    if hardware.type == "mps":
        raise SteptimeError("torch.profiler cannot see kernels on MPS; use Xcode's Instruments")
    if ncu and hardware.type != "cuda":
        raise SteptimeError(f"--ncu needs an NVIDIA GPU, and the device at hand is {hardware.name}")
    if layers and case.compile:
        raise SteptimeError("a compiled step's kernels belong to no layer, so they cannot be scaled; drop --layers")
    if layers and (runner := runner_of(case)) and runner.layers_refusal:
        raise SteptimeError(runner.layers_refusal)
    if isinstance(case, Train) and case.engine in TRAINERS and not TRAINERS[case.engine].can_trace:
        raise SteptimeError(f"engine {case.engine} can be measured but not traced; leave engine out")
    check_supported(case, hardware)


def _profile_step(case: Train | Generate, layers: int | None, on_gpu: bool) -> tuple[dict[str, Any], Marker, float]:
    with ExitStack() as stack:
        if case.compile and not on_gpu:
            # Inductor's C++ kernels are otherwise invisible to the profiler.
            stack.enter_context(import_module("torch._inductor.config").patch({"cpp.enable_kernel_profile": True}))
        subject = build_subject(case, layers)
        untraced_us = time_calls(subject.run, _WARMUP, sync=synchronize).median * 1e6
        # The profiler's first use sets it up, which would be charged to the step.
        _profile(lambda: torch.ones(1, device="cuda" if on_gpu else "cpu"), on_gpu)
        return chrome_trace(_profile(subject.run_marked, on_gpu)), subject.marker, untraced_us


def _profile(work: Callable[[], object], on_gpu: bool) -> profile:
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    # One full collection takes longer than a small step, and would be charged to whatever it interrupts.
    with warnings.catch_warnings(), collector_paused():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with profile(activities=activities, record_shapes=True) as profiler:
            work()
            synchronize()
    recorded: profile = profiler
    return recorded


def chrome_trace(profiler: profile) -> dict[str, Any]:
    """Only the exported file holds block sizes, registers and strides."""
    with tempfile.TemporaryDirectory(prefix="steptime-") as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        content: dict[str, Any] = json.loads(path.read_text(encoding="utf-8", errors="replace"), strict=False)
    return content


def _with_untraced_idle(kernels: list[TracedKernel], untraced_us: float) -> list[TracedKernel]:
    """Profiling slows the host but not a GPU's kernels, so the gaps shrink to what the untraced step leaves them."""
    gaps_us = sum(kernel.idle_us for kernel in kernels)
    idle_us = max(untraced_us - sum(kernel.launch.time_us for kernel in kernels), 0)
    return [replace(kernel, idle_us=kernel.idle_us * idle_us / gaps_us) for kernel in kernels] if gaps_us else kernels


def _overhead_note(kernels: list[TracedKernel], untraced_us: float, on_gpu: bool, scaled: bool) -> str:
    traced_us = sum(kernel.launch.time_us + kernel.idle_us for kernel in kernels)
    what = "The traced layers" if scaled else "The step"
    times = f"{what} took {traced_us / 1e3:,.1f} ms under the profiler and {untraced_us / 1e3:,.1f} ms without."
    return f"{times} Idle time is that without." if on_gpu else f"{times} On a CPU, rows include that overhead."


def _ncu_note(kernels: list[TracedKernel], ncu: ClockControl) -> str:
    note = f"Times are Nsight Compute's, with caches flushed and clocks {'at base' if ncu == 'base' else 'left free'}."
    if missed := sum(kernel.timer == "profiler" and bool(kernel.launch.grid_size) for kernel in kernels):
        note += f" {missed:,} of {len(kernels):,} launches had no match there, and keep the profiler's time."
    return note
