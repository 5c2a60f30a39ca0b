"""Where time and memory go: as predicted for a few cases, and as measured in traces."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from steptime.prediction.explain import Explanation
from steptime.reporting.html import figure
from steptime.reporting.html.figure import Figure, Spec, View, chart, label, layer, rounded
from steptime.reporting.html.summaries import Summary
from steptime.reporting.html.wording import descriptions, shared_in_brief
from steptime.reporting.units import quantity, size
from steptime.spec.result import Cell, Result
from steptime.tracking.cases import is_launch

MAX_BARS = 6
_GIB = 2**30
_BAR_SHAPE: Spec = {"size": 15, "orient": "horizontal"}
_ORDER = (
    "weights",
    "gradients",
    "forward",
    "loss",
    "backward",
    "optimizer",
    "...",
    "communication",
    "host",
    "spare kv_cache",
    "overhead",
)


class _Bar(NamedTuple):
    name: str
    parts: Mapping[str, float]
    #: Written at the end of the name.
    total: str


def breakdown_figures(explained: Sequence[tuple[Summary, Explanation]], results: Sequence[Result]) -> list[Figure]:
    keys = [summary.key for summary, _ in explained]
    names, subject = descriptions(keys), shared_in_brief(keys)
    cases = [(name, *pair) for name, pair in zip(names, explained, strict=True)]
    times = _traced_views(results)
    if cases:
        times += [_time_view([(name, why) for name, _, why in cases], by, subject) for by in ("stage", "role")]
    figures = [Figure("breakdown", "Where the time goes", times)] if times else []
    return figures + ([Figure("breakdown", "Where the memory goes", [_memory_view(cases, subject)])] if cases else [])


def _time_view(cases: Sequence[tuple[str, Explanation]], by: str, subject: str) -> View:
    bars = []
    for name, explanation in cases:
        parts: dict[str, float] = defaultdict(float)
        for part in explanation.time:
            parts[getattr(part, by) if part.group == "operators" else part.group] += part.time_us
        bars.append(_Bar(name, parts, quantity("time_us", sum(parts.values()))))
    caption = "Predicted. Communication and the host count only as far as compute does not hide them."
    return _shares(f"predicted, by {by}", f"{caption}\n{subject}".rstrip(), bars)


def _traced_views(results: Sequence[Result]) -> list[View]:
    traces: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for result in filter(is_launch, results):
        tags = result.tags
        # A summary's row stands for many launches. A split-K reduce is in its GEMM's time, and has a row of its own.
        time_us = _number(tags.get("total_time_us") or result.time_us) - _number(tags.get("splitk_reduce_us"))
        if 0 < time_us < math.inf:
            name = " ".join(str(word) for word in (tags.get("traced_model"), result.case.device, result.run) if word)
            traces[name or "trace"][_kernel_family(result)] += time_us
    bars = [_Bar(name, parts, quantity("time_us", sum(parts.values()))) for name, parts in traces.items()][-MAX_BARS:]
    return [_shares("traced kernels", "Measured kernel time in the latest traces.", bars)] if bars else []


def _number(cell: Cell) -> float:
    return cell if isinstance(cell, int | float) else 0.0


def _kernel_family(result: Result) -> str:
    """As the trace gives it, or else the function's name without its namespace, template and arguments."""
    if family := result.tags.get("kernel_family"):
        return label(family, 40)
    name = label(result.case.name, 300)
    functions = re.findall(r"(\w+)[<(]", name.removeprefix("std::enable_if"))
    return label(functions[0] if functions else name, 40)


def _shares(menu_label: str, caption: str, bars: Sequence[_Bar]) -> View:
    spec = _stacks(bars, [100 / sum(bar.parts.values()) for bar in bars], "time_us", "% of the time", [], 100)
    return View(menu_label, caption, spec, _largest_parts(bars))


def _memory_view(cases: Sequence[tuple[str, Summary, Explanation]], subject: str) -> View:
    bars, marks = [], []
    for row, (name, summary, explanation) in enumerate(cases):
        overhead = dict(explanation.overhead)
        # A server claims most of the GPU for its cache, which is room to grow and not waste.
        spare = {"spare kv_cache": overhead.pop("spare kv_cache", 0)}
        parts = explanation.memory | spare | {"overhead": sum(overhead.values())}
        bars.append(_Bar(name, parts, f"{size(sum(parts.values()))} of {size(explanation.capacity_bytes)}"))
        peak = summary.measured.get("peak_memory_bytes")
        marks.append({"row": row, "capacity": explanation.capacity_bytes / _GIB, "peak": peak and peak / _GIB})
    end = max(max(sum(bar.parts.values()) / _GIB, mark["capacity"] or 0) for bar, mark in zip(bars, marks, strict=True))
    peaks = [mark for mark in marks if mark["peak"]]
    extras = [
        layer("bar", {"x": _x("capacity"), "x2": {"datum": 0}}, marks, color=figure.INK, opacity=0.14, **_BAR_SHAPE),
        layer("point", {"x": _x("peak")}, peaks, shape="triangle-up", yOffset=12, filled=True, color=figure.INK),
    ]
    caption = "Predicted, for one GPU at the peak. The pale bar is what the GPU has."
    caption += " A triangle marks the measured peak, which leaves out overhead." if peaks else ""
    end = max([end, *(mark["peak"] or 0 for mark in peaks)])
    spec = _stacks(bars, [1 / _GIB] * len(bars), "peak_memory_bytes", "GiB", extras, end)
    return View("predicted", f"{caption}\n{subject}".rstrip(), spec, _largest_parts(bars))


def _stacks(
    bars: Sequence[_Bar], scales: Sequence[float], metric: str, title: str, behind: Sequence[Spec], end: float
) -> Spec:
    """Bars with their names above them, since a case's name is too long for an axis.

    The page wraps the layer called "names" into `lines` for its width, and sets the height and the rows' places.
    """
    names, pieces = _largest_parts(bars), []
    for row, (bar, scale) in enumerate(zip(bars, scales, strict=True)):
        parts, start = dict.fromkeys([*names, "other"], 0.0), 0.0
        for part, value in bar.parts.items():
            parts[part if part in parts else "other"] += value
        for part, value in parts.items():
            if value > 0:
                span = {"start": rounded(start * scale), "end": rounded((start + value) * scale)}
                pieces.append({"row": row, "part": part, "amount": quantity(metric, value), **span})
                start += value
    rows = [{"row": row, "name": label(bar.name, 400), "total": bar.total} for row, bar in enumerate(bars)]
    stack = {
        "x": figure.linear_axis("start", title, domain=[0, end], nice=False)
        | {"axis": {"grid": False, "tickCount": 5}},
        "x2": {"field": "end"},
        "color": figure.colours("part", names),
        "tooltip": figure.tooltip("part", "amount"),
    }
    name = {"x": {"value": 0}, "text": {"field": "lines"}}
    above = {"expr": "-3 - 14 * length(datum.lines)"}
    layers = [
        *behind,
        layer("bar", stack, **_BAR_SHAPE),
        layer("text", name, rows, align="left", dy=above) | {"name": "names"},
        layer(
            "text", {"x": {"value": "width"}, "text": {"field": "total"}}, rows, align="right", dy=-17, fontWeight=600
        ),
    ]
    return chart(layers, pieces, 0, y={"field": "row", "type": "quantitative", "axis": None, "stack": None})


def _largest_parts(bars: Sequence[_Bar]) -> list[str]:
    """As many as there are colours."""
    shares: dict[str, float] = defaultdict(float)
    for bar in bars:
        whole = sum(bar.parts.values())
        for part, value in bar.parts.items():
            if value > 0:
                shares[part] += value / whole
    ordered = sorted(shares, key=lambda part: _ORDER.index(part) if part in _ORDER else _ORDER.index("..."))
    if len(shares) <= len(figure.PALETTE):
        return ordered
    shares.pop("other", None)
    kept = dict(Counter(shares).most_common(len(figure.PALETTE) - 1))
    return [*(part for part in ordered if part in kept), "other"]


def _x(field: str) -> Spec:
    return {"field": field, "type": "quantitative"}
