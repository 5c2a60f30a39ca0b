"""Predicted against measured."""

from collections import defaultdict
from collections.abc import Sequence
from math import log
from statistics import fmean, median
from typing import NamedTuple

from steptime.reporting.html import figure
from steptime.reporting.html.figure import Figure, View, chart, label, layer, log_axis, rounded
from steptime.reporting.html.sampling import thin
from steptime.reporting.html.summaries import Summary
from steptime.reporting.html.wording import shared_in_brief
from steptime.reporting.units import counted, quantity
from steptime.spec.metrics import TIMINGS

_MAX_POINTS = 800


class Match(NamedTuple):
    summary: Summary
    metric: str
    measured: float
    predicted: float
    interval: tuple[float, float] | None

    @property
    def error(self) -> float:
        return self.predicted / self.measured - 1


def matches(summaries: Sequence[Summary]) -> list[Match]:
    return [
        Match(summary, metric, summary.measured[metric], predicted, summary.prediction.interval(metric))
        for summary in summaries
        if summary.prediction
        for metric in (*TIMINGS, "peak_memory_bytes")
        if metric in summary.measured and (predicted := summary.predicted(metric)) and predicted > 0
    ]


def median_error(found: Sequence[Match]) -> float:
    return median(abs(match.error) for match in found)


def coverage(found: Sequence[Match]) -> float | None:
    inside = [match.interval[0] <= match.measured <= match.interval[1] for match in found if match.interval]
    return fmean(inside) if inside else None


def accuracy_figures(found: Sequence[Match]) -> list[Figure]:
    groups = defaultdict(list)
    for match in found:
        groups[match.summary.case.kind, match.metric].append(match)
    # End-to-end figures lead, as they are what people plan with.
    order = sorted(groups, key=lambda key: (key[0] == "op", key[1] not in TIMINGS, -len(groups[key])))
    views = [_view(*key, groups[key]) for key in order]
    return [Figure("accuracy", "Predicted against measured", views)] if views else []


def _view(kind: str, metric: str, found: Sequence[Match]) -> View:
    shown = thin(found, _MAX_POINTS, lambda match: match.error, lambda match: match.measured)
    groups = figure.commonest(map(_group, shown))
    points = [_point(match, groups) for match in shown]
    ends = [point[end] for point in points for end in ("x", "low", "high")]
    low, high, title = min(ends) / 1.15, max(ends) * 1.15, figure.metric_title(metric)
    colour, many = figure.colours("group", groups), len(points) > 60
    spec = chart(
        [
            layer("line", {}, [{"x": end, "y": end} for end in (low, high)], color=figure.INK, strokeWidth=1),
            layer(
                "rule", {"y": {"field": "low"}, "y2": {"field": "high"}, "color": colour}, opacity=0.25 if many else 0.6
            ),
            layer(
                "circle",
                {"color": colour, "tooltip": figure.tooltip("case", "measured", "predicted", "error")},
                size=20 if many else 60,
                opacity=0.8,
            ),
        ],
        points,
        330,
        x=log_axis("x", f"measured {title}", low, high),
        y=log_axis("y", f"predicted {title}", low, high),
    )
    caption = f"{counted(len(found), 'case')}, median error {median_error(found):.1%}"
    worst = max(found, key=lambda match: abs(log(match.predicted / match.measured)))
    caption += f", worst {worst.error:+.0%}." if len(found) > 1 else "."
    if (inside := coverage(found)) is not None:
        caption += f" Bars are 90% intervals, and hold {inside:.0%} of the measurements."
    if len(shown) < len(found):
        caption += f" {len(shown)} are drawn, the extremes among them."
    caption += f"\n{shared_in_brief([match.summary.key for match in found])}".rstrip()
    return View(f"{kind}: {title}", caption, spec, groups)


def _group(match: Match) -> str:
    case = match.summary.case
    return label(" ".join(str(part) for part in (case.device, getattr(case, "method", None)) if part), 60)


def _point(match: Match, groups: Sequence[str]) -> figure.Spec:
    low, high = match.interval if match.interval and min(match.interval) > 0 else (match.predicted, match.predicted)
    bounds = f" ({quantity(match.metric, low)} to {quantity(match.metric, high)})" if low < high else ""
    return {
        "x": rounded(match.measured),
        "y": rounded(match.predicted),
        "low": rounded(low),
        "high": rounded(high),
        "group": group if (group := _group(match)) in groups else "other",
        "case": label(match.summary.description, 400),
        "measured": quantity(match.metric, match.measured),
        "predicted": quantity(match.metric, match.predicted) + bounds,
        "error": f"{match.error:+.1%}",
    }
