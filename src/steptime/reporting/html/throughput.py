"""Throughput as batch, sequence length and GPU count grow, with all else equal."""

from collections import defaultdict
from collections.abc import Sequence

from steptime.reporting.html import figure
from steptime.reporting.html.figure import Figure, Spec, View, chart, label, layer, log_axis, rounded
from steptime.reporting.html.sampling import spread, thin
from steptime.reporting.html.summaries import Summary
from steptime.reporting.html.wording import shared_in_brief
from steptime.reporting.units import quantity
from steptime.tracking.cases import Key, case_names, short_model, without

# A title, the field for training and for generation, and the fields that move with it.
_AXES = (
    ("batch", "batch", "batch", ()),
    ("sequence", "seq", "prompt", ()),
    ("GPU count", "gpus", "gpus", ("nodes", "sharding")),
)
_MAX_LINES = 3
_MAX_POINTS = 24

Lines = dict[Key, dict[int, Summary]]


def throughput_figures(summaries: Sequence[Summary]) -> list[Figure]:
    timed = [
        (summary, metric)
        for summary in summaries
        if summary.case.kind in ("train", "generate") and summary.status == "ok" and (metric := _metric(summary))
    ]
    figures = []
    for title, train_field, generate_field, bound in _AXES:
        groups: dict[tuple[str, str, str], Lines] = defaultdict(lambda: defaultdict(dict))
        for summary, metric in timed:
            fields = dict(summary.key)
            field = train_field if summary.case.kind == "train" else generate_field
            line = without(summary.key, (field, *bound))
            groups[str(fields["model"]), summary.case.kind, metric][line][getattr(summary.case, field)] = summary
        curves = {key: {line: at for line, at in lines.items() if len(at) > 1} for key, lines in groups.items()}
        ranked = sorted(filter(curves.get, curves), key=lambda key: -sum(map(len, groups[key].values())))
        if views := [_view(*key, title, curves[key]) for key in ranked[: figure.MAX_VIEWS]]:
            figures.append(Figure("throughput", f"Speed by {title}", views, "third"))
    return figures


def _metric(summary: Summary) -> str | None:
    has_rate = "tokens_per_s" in summary.measured if summary.runs else summary.predicted("tokens_per_s")
    return "tokens_per_s" if has_rate else summary.headline


def _view(model: str, kind: str, metric: str, title: str, lines: Lines) -> View:
    longest = sorted(lines, key=lambda line: -len(lines[line]))
    full_enough = [line for line in longest if len(lines[line]) >= len(lines[longest[:_MAX_LINES][-1]])]
    chosen = spread(full_enough, _MAX_LINES)
    names = [label(name or short_model(model), 400) for name in line_names(chosen)]
    points = [
        _point(name, x, lines[line][x], metric)
        for name, line in zip(names, chosen, strict=True)
        for x in _drawn(lines[line], metric)
    ]
    ticks = sorted({point["x"] for point in points})
    legend = list(dict.fromkeys(names))
    hover = figure.tooltip("line", "measured", "predicted")
    spec = chart(
        [
            layer("area", {"y": {"field": "low"}, "y2": {"field": "high"}}, opacity=0.13),
            layer("line", {"y": {"field": "curve"}}, strokeWidth=1.5),
            layer("point", {"y": {"field": "curve"}, "tooltip": hover}, size=10, strokeWidth=1, opacity=0.8),
            layer("circle", {"tooltip": hover}, size=42, opacity=1),
        ],
        points,
        190,
        x=log_axis("x", title, ticks[0] / 1.08, ticks[-1] * 1.08, ticks),
        y=figure.linear_axis("y", figure.metric_title(metric)) | {"stack": None},
        color=figure.colours("line", legend),
    )
    drawn = (("y", "Dots are measured."), ("curve", "Lines are predicted."))
    caption = " ".join(text for field, text in drawn if any(point[field] for point in points))
    predicted = {point["line"] for point in points if point["curve"]}
    if unpredicted := [name for name in legend if name not in predicted]:
        caption += f" There is no prediction for {', '.join(unpredicted)}."
    if len(chosen) < len(lines):
        caption += f" {len(chosen)} of {len(lines):,} series are drawn."
    caption += f"\n{shared_in_brief(chosen)}"
    return View(label(f"{short_model(model)}, {kind}"), caption, spec, legend)


def _drawn(line: dict[int, Summary], metric: str) -> list[int]:
    def error(x: int) -> float | None:
        measured, predicted = line[x].measured.get(metric), line[x].predicted(metric)
        return predicted / measured if measured and predicted else None

    return thin(sorted(line), _MAX_POINTS, float, error, lambda x: line[x].measured.get(metric))


def line_names(lines: Sequence[Key]) -> list[str]:
    """The model and the kind are in the menu already."""
    named = case_names([(*without(line, ("name",)), ("name", "")) for line in lines])
    given = [dict(line).get("name") for line in lines]
    return [f"{own or ''} {name}".strip() for own, name in zip(given, named, strict=True)]


def _point(line: str, x: int, summary: Summary, metric: str) -> Spec:
    measured, predicted = summary.measured.get(metric), summary.predicted(metric)
    low, high = (summary.prediction and summary.prediction.interval(metric)) or (None, None)
    numbers = {"y": measured, "curve": predicted, "low": low, "high": high}
    texts = {"measured": measured, "predicted": predicted}
    return (
        {"line": line, "x": x}
        | {name: value and rounded(value) for name, value in numbers.items()}
        | {name: quantity(metric, value) if value else "none" for name, value in texts.items()}
    )
