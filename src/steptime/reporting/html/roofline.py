"""Measured kernels under their device's roofline."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from statistics import median
from typing import NamedTuple

from steptime.ops.catalogue import operators_for
from steptime.ops.gemm import Gemm
from steptime.reporting.html import figure
from steptime.reporting.html.figure import Figure, View, chart, label, layer, log_axis, rounded
from steptime.reporting.html.sampling import thin
from steptime.reporting.html.summaries import Summary
from steptime.reporting.units import counted, number, quantity
from steptime.spec.case import Op
from steptime.spec.device import Device, load_device
from steptime.spec.dtypes import PRECISIONS
from steptime.spec.errors import SteptimeError
from steptime.spec.result import Result

_MAX_POINTS = 600
# A card may clock this far above the datasheet's figure.
_BOOST = 1.15
# No GPU's L2 cache is this many times as fast as its memory.
_MAX_CACHE_GAIN = 10
_GEMM_SHAPE = re.compile(r"m=(\d{1,12}) n=(\d{1,12}) k=(\d{1,12})")


class _Kernel(NamedTuple):
    name: str
    family: str
    flops: float
    bytes: float
    time_us: float

    @property
    def intensity(self) -> float:
        return self.flops / self.bytes

    @property
    def tflops(self) -> float:
        return self.flops / self.time_us / 1e6


def roofline_figures(summaries: Sequence[Summary]) -> list[Figure]:
    """A device that is not in the catalogue gets no roofline, rather than another's."""
    device_named = cache(_device)
    groups = defaultdict(list)
    for summary in summaries:
        if "time_us" in summary.measured and (device := device_named(summary.case.device)):
            # A traced launch has its number format as a tag.
            precision = PRECISIONS.get(str(summary.runs[0].tags.get("dtype")), PRECISIONS[summary.case.precision])
            dtype = precision.matmul
            if summary.case.kind in ("op", "kernel") and device.supports(dtype):
                groups[device, dtype].append(summary)
    views = []
    for (device, dtype), group in sorted(groups.items(), key=lambda item: -len(item[1]))[: figure.MAX_VIEWS]:
        found = (kernel for summary in group for kernel in _kernels(summary, dtype))
        if kernels := [kernel for kernel in found if kernel.flops > 0 and kernel.bytes > 0]:
            views.append(_view(device, dtype, kernels))
    return [Figure("roofline", "Roofline", views)] if views else []


def _device(name: str | None) -> Device | None:
    try:
        return load_device(name)
    except SteptimeError:
        return None


def _kernels(summary: Summary, dtype: str) -> Iterator[_Kernel]:
    if not isinstance(summary.case, Op):
        yield from filter(None, (_launch(summary.description, result, dtype) for result in summary.runs))
        return
    try:
        operators = operators_for(summary.case)
    except SteptimeError:
        return
    work = sum(op.flops for op in operators), sum(op.bytes for op in operators)
    yield _Kernel(summary.description, summary.case.op, *work, summary.measured["time_us"])


def _launch(name: str, result: Result, dtype: str) -> _Kernel | None:
    """A traced launch has its rates, or else for a GEMM its shape."""
    tags, time_us = result.tags, result.time_us
    if not time_us or time_us < 0:
        return None
    family = label(tags.get("kernel_family") or "kernel", 40)
    if result.gflops and result.gbps:
        return _Kernel(name, family, result.gflops * time_us * 1e3, result.gbps * time_us * 1e3, time_us)
    shape = _GEMM_SHAPE.match(str(tags.get("shape")))
    if family != "gemm" or not shape:
        return None
    m, n, k = map(int, shape.groups())
    batch = tags.get("batch_count")
    gemm = Gemm(m, n, k, dtype, batch=batch if isinstance(batch, int) else 1)
    return _Kernel(name, family, gemm.flops, gemm.bytes, time_us)


def _view(device: Device, dtype: str, kernels: Sequence[_Kernel]) -> View:
    peak, slope = device.peak_flops(dtype) / 1e12, device.memory_gbps / 1e3
    ridge = peak / slope
    left = min(ridge / 10, *(kernel.intensity for kernel in kernels)) / 1.5
    right = max(ridge * 6, *(kernel.intensity for kernel in kernels)) * 1.5
    bottom = min(left * slope, *(kernel.tflops for kernel in kernels)) / 1.3
    top = max(peak, *(kernel.tflops for kernel in kernels)) * 2.5

    def share(kernel: _Kernel) -> float:
        return kernel.tflops / min(peak, kernel.intensity * slope)

    drawn = thin(kernels, _MAX_POINTS, share, lambda kernel: kernel.tflops, lambda kernel: kernel.intensity)
    families = figure.commonest(kernel.family for kernel in kernels)
    points = [
        {
            "x": rounded(kernel.intensity),
            "y": rounded(kernel.tflops),
            "family": kernel.family if kernel.family in families else "other",
            "kernel": label(kernel.name, 400),
            "time": quantity("time_us", kernel.time_us),
            "of the roofline": f"{share(kernel):.0%}",
        }
        for kernel in drawn
    ]
    roof = [{"x": x, "y": min(peak, x * slope), "floor": bottom} for x in (left, ridge, right)]
    limits = [{"x": right, "y": top / 1.4, "text": f"peak {number(peak)} TFLOP/s, {number(device.memory_gbps)} GB/s"}]
    rings = [point for point, kernel in zip(points, drawn, strict=True) if _is_impossible(kernel, device, peak)]
    spec = chart(
        [
            layer("point", {}, rings, color=figure.WORSE, size=170, strokeWidth=1.5, opacity=1),
            layer("area", {"y2": {"field": "floor"}}, roof, color=figure.INK, opacity=0.07),
            layer("line", {}, roof, color=figure.INK, strokeWidth=2),
            layer("text", {"text": {"field": "text"}}, limits, align="right", color=figure.INK),
            layer(
                "circle",
                {
                    "color": figure.colours("family", families),
                    "tooltip": figure.tooltip("kernel", "time", "of the roofline"),
                },
                size=22 if len(points) > 60 else 60,
                opacity=0.7,
            ),
        ],
        points,
        330,
        x=log_axis("x", "FLOPs per byte", left, right),
        y=log_axis("y", "TFLOP/s", bottom, top),
    )
    typical = median(map(share, kernels))
    caption = f"{counted(len(kernels), 'kernel')}; the median reaches {typical:.0%} of the datasheet's limit."
    if len(points) < len(kernels):
        caption += f" {len(points)} are drawn, the extremes among them."
    above = [kernel for kernel in kernels if share(kernel) > 1]
    return View(label(f"{device.name}, {dtype}"), " ".join([caption, *_excuses(above, device, peak)]), spec, families)


def _is_impossible(kernel: _Kernel, device: Device, peak_tflops: float) -> bool:
    """No cache speeds up arithmetic, and a cache spares only the bytes that it holds."""
    uncached_bytes = max(kernel.bytes - (device.l2_mb or 0) * 2**20, kernel.bytes / _MAX_CACHE_GAIN)
    least_us = max(kernel.flops / peak_tflops / 1e6, uncached_bytes / device.memory_gbps / 1e3)
    return kernel.time_us * _BOOST < least_us


def _excuses(above: Sequence[_Kernel], device: Device, peak_tflops: float) -> Iterator[str]:
    """What could put kernels above the roofline."""
    impossible = [kernel for kernel in above if _is_impossible(kernel, device, peak_tflops)]
    possible = [kernel for kernel in above if not _is_impossible(kernel, device, peak_tflops)]
    if impossible:
        times, limit = max(
            pair
            for kernel in impossible
            for pair in (
                (kernel.tflops / peak_tflops, "compute peak"),
                (kernel.bytes / kernel.time_us / 1e3 / device.memory_gbps, "memory bandwidth"),
            )
        )
        yield (
            f"Ringed in red: {counted(len(impossible), 'impossible timing')}, at up to {times:,.1f} times the {limit}."
            " The timing is wrong (was the GPU synchronised?), or else the device or precision is."
        )
    if any(kernel.tflops <= peak_tflops for kernel in possible):
        yield f"{'Other points' if impossible else 'Points'} above the sloping line may have found their data in cache."
    if any(kernel.tflops > peak_tflops for kernel in possible):
        yield "Points just above the flat line suggest a clock above the datasheet's."
