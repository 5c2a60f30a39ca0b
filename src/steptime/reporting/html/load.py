"""Throughput against latency, as the load on a server grows."""

from collections import defaultdict
from collections.abc import Sequence

from steptime.reporting.html import figure
from steptime.reporting.html.figure import Figure, Spec, View, chart, label, layer, log_axis, rounded
from steptime.reporting.html.sampling import spread
from steptime.reporting.html.summaries import Summary
from steptime.reporting.html.throughput import line_names
from steptime.reporting.html.wording import shared_in_brief
from steptime.reporting.units import quantity
from steptime.spec.serve import Serve
from steptime.tracking.cases import Key, short_model, without
from steptime.tracking.load_tests import LoadTestKeys

_TITLES = {"tpot_ms": "Throughput against time per token", "ttft_ms": "Throughput against time to first token"}
_LOAD_FIELDS = ("concurrency", "rate", "arrivals", "requests")
_MAX_LINES, _MAX_POINTS = 6, 40

Curves = dict[Key, list[Summary]]


def load_figures(summaries: Sequence[Summary]) -> list[Figure]:
    models: dict[str, Curves] = defaultdict(lambda: defaultdict(list))
    alike = LoadTestKeys()
    for summary in summaries:
        if isinstance(summary.case, Serve) and summary.status == "ok":
            curve = without(summary.key, _LOAD_FIELDS)
            curve = alike.key_for(summary.runs[0], curve, any_load=True) if summary.runs else curve
            models[summary.case.model][curve].append(summary)
    figures = []
    for latency, title in _TITLES.items():
        metrics = (latency, latency.replace("_ms", "_p99_ms"))
        views = [
            view
            for model in list(models)[: figure.MAX_VIEWS]
            for metric in metrics
            if (view := _view(model, metric, models[model]))
        ]
        if views:
            figures.append(Figure("throughput", title, views[: figure.MAX_VIEWS]))
    return figures


def _view(model: str, metric: str, curves: Curves) -> View | None:
    chosen = sorted(curves, key=lambda curve: -len(curves[curve]))[:_MAX_LINES]
    names = [label(name or short_model(model), 400) for name in line_names(chosen)]
    measured: list[Spec] = []
    predicted: list[Spec] = []
    for name, curve in zip(names, chosen, strict=True):
        for place, summary in enumerate(spread(sorted(curves[curve], key=_load), _MAX_POINTS)):
            known = summary.prediction.metrics if summary.prediction else {}
            for points, metrics, source in ((measured, summary.measured, "measured"), (predicted, known, "predicted")):
                if (x := metrics.get("tokens_per_s", 0)) > 0 and (y := metrics.get(metric, 0)) > 0:
                    texts = {"load": _load_in_words(summary), "tokens/s": quantity("tokens_per_s", x)}
                    texts |= {"latency": quantity(metric, y), "source": source}
                    points.append({"line": name, "place": place, "x": rounded(x), "y": rounded(y), **texts})
    if not (points := measured + predicted):
        return None
    legend, statistic = list(dict.fromkeys(names)), "p99" if "p99" in metric else "mean"
    hover, in_order = figure.tooltip("line", "source", "load", "tokens/s", "latency"), {"order": {"field": "place"}}
    latencies = [point["y"] for point in points]
    title = f"{statistic} {figure.metric_title(metric.replace('_p99', ''))}"
    spec = chart(
        [
            layer("line", in_order, predicted, strokeWidth=1.5, strokeDash=[5, 3]),
            layer("point", {"tooltip": hover}, predicted, size=24, strokeWidth=1),
            layer("line", in_order, measured, strokeWidth=1.5),
            layer("circle", {"tooltip": hover}, measured, size=48, opacity=1),
        ],
        [],
        240,
        x=figure.linear_axis("x", "output tokens/s"),
        y=log_axis("y", title, min(latencies) / 1.25, max(latencies) * 1.25),
        color=figure.colours("line", legend),
    )
    drawn = ((measured, "Filled dots are measured."), (predicted, "Rings and dashes are predicted."))
    caption = " ".join(["Each point is one load.", *(text for points, text in drawn if points)])
    if len(chosen) < len(curves):
        caption += f" {len(chosen)} of {len(curves):,} series are drawn."
    return View(label(f"{short_model(model)}, {statistic}"), f"{caption}\n{shared_in_brief(chosen)}", spec, legend)


def _load(summary: Summary) -> tuple[float, float]:
    """Rates come before closed loops, which saturate a server."""
    assert isinstance(summary.case, Serve)
    return summary.case.concurrency or 0, summary.case.rate or 0


def _load_in_words(summary: Summary) -> str:
    case = summary.case
    assert isinstance(case, Serve)
    if case.trace:
        return label(case.trace)
    return f"{case.rate:g} requests a second" if case.rate else f"{case.concurrency or 1:,} at a time"
