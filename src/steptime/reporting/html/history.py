"""Each case over commits, with its levels and steps."""

from collections.abc import Iterator, Sequence
from math import log, log1p
from statistics import median

from steptime.reporting.history import step_text
from steptime.reporting.html import figure
from steptime.reporting.html.figure import Figure, Spec, View, chart, label, layer, rounded
from steptime.reporting.html.sampling import thin
from steptime.reporting.html.summaries import Summary
from steptime.reporting.units import quantity
from steptime.tracking.directions import better
from steptime.tracking.git import short_commit
from steptime.tracking.history import DEFAULT_THRESHOLD, Series, Step
from steptime.tracking.steps import MIN_LEVEL

_FIGURES = 4
_MAX_POINTS = 300
_MAX_MARKS = 12
_STEPS_IN_CAPTION = 3
# The share of a phone's chart that a step's label covers.
_LABEL_WIDTH = 0.22
_LABEL_ROWS_PX = (6, 20)


def history_figures(found: Sequence[Series], summaries: Sequence[Summary]) -> list[Figure]:
    """What broke or worsened most comes first. Each figure's menu holds some of the rest."""
    broken = {summary.name: summary for summary in summaries if summary.runs and not summary.measured}
    ranked = sorted(
        (series for series in found if len(series.points) > 1),
        key=lambda series: (series.name not in broken, *_rank(series)),
    )
    views = [_view(series, broken.get(series.name)) for series in ranked[: _FIGURES * figure.MAX_VIEWS]]
    return [Figure("history", "History", views[start::_FIGURES]) for start in range(min(_FIGURES, len(views)))]


def unconfirmed_change(series: Series) -> Step | None:
    """The newest point's move away from its level. A step needs more points than that, so none reports it."""
    start = series.steps[-1].position if series.steps else 0
    *earlier, newest = (point.value for point in series.points[start:])
    if not earlier:
        return None
    if len(series.points) < 2 * MIN_LEVEL and abs(log(newest / earlier[-1])) <= log1p(DEFAULT_THRESHOLD):
        # In so short a series the point before the newest may have moved too.
        earlier = earlier[:1]
    before = median(earlier)
    # Six median deviations are four standard deviations of normal noise, and an old spike does not inflate them.
    noise = 6 * median(abs(log(value / before)) for value in earlier) if len(earlier) > 2 else 0
    if abs(log(newest / before)) <= max(noise, log1p(DEFAULT_THRESHOLD)):
        return None
    worse = newest > before if better(series.metric) == "lower" else newest < before
    return Step(position=len(series.points) - 1, before=before, after=newest, worse=worse)


def _severity(step: Step) -> tuple[bool, float]:
    return step.worse, abs(log(step.ratio))


def _rank(series: Series) -> tuple[bool, float, int]:
    changes = [*series.steps, *filter(None, [unconfirmed_change(series)])]
    worse, size = max(map(_severity, changes), default=(False, 0))
    return not worse, -size, -len(series.points)


def _view(series: Series, broken: Summary | None) -> View:
    pending, levels = unconfirmed_change(series), series.levels()
    steps = sorted(series.steps, key=_severity, reverse=True)[:_MAX_MARKS]
    if pending:
        start = series.steps[-1].position if series.steps else 0
        levels[start:] = [pending.before] * (len(levels) - start)
    edges = {position for step in steps for position in (step.position - 1, step.position)}
    kept = thin(range(len(levels)), _MAX_POINTS, lambda position: series.points[position].value / levels[position])
    points = [_point(series, position, levels[position]) for position in sorted({*kept, *edges, 0, len(levels) - 1})]
    marks = _marks(steps, pending, len(levels))
    values = [point["y"] for point in points]
    margin = max((max(values) - min(values)) * 0.12, max(values) * 0.04)
    domain = [max(min(values) - margin, 0), max(values) + 3 * margin]
    y = figure.linear_axis("y", figure.metric_title(series.metric), domain=domain, nice=False)
    own_colour = {"color": {"field": "colour", "type": "nominal", "scale": None}}
    line = figure.PALETTE[0]
    spec = chart(
        [
            layer("line", {"y": y | {"field": "level"}}, interpolate="step", color=line, opacity=0.45, strokeWidth=2),
            layer("rule", own_colour, marks, strokeDash=[3, 3], opacity=0.6),
            layer(
                "text",
                own_colour | {"text": {"field": "text"}, "y": {"value": {"expr": "datum.top"}}},
                [mark for mark in marks if "text" in mark],
                align={"expr": "datum.align"},
                dx={"expr": "datum.align == 'left' ? 4 : -4"},
                fontWeight=600,
            ),
            layer(
                "circle", {"y": y, "tooltip": figure.tooltip("commit", "when", "value")}, color=line, size=28, opacity=1
            ),
        ],
        points,
        170,
        x=figure.linear_axis("x", _span(series), domain=[0.5, len(levels) + 0.5], nice=False)
        | {"axis": {"grid": False, "format": "d", "values": _ticks(len(levels))}},
    )
    caption = "\n".join(label(sentence, 200) for sentence in _caption(series, pending, broken))
    return View(f"{label(series.name, 120)}: {figure.metric_title(series.metric)}", caption, spec)


def _ticks(count: int) -> list[int]:
    gap = next(lead * 10**power for power in range(10) for lead in (1, 2, 5) if lead * 10**power * 8 >= count)
    return list(range(gap, count + 1, gap))


def _marks(steps: Sequence[Step], pending: Step | None, count: int) -> list[Spec]:
    """A rule at each change. In the order given, each gets a label if there is room for it on a phone."""
    marks = []
    label_starts: dict[int, list[float]] = {top: [] for top in _LABEL_ROWS_PX}
    for step in [pending, *steps] if pending else steps:
        mark: Spec = {"x": step.position + 0.5, "colour": figure.WORSE if step.worse else figure.BETTER}
        at = step.position / count
        align, start = ("left", at) if at + _LABEL_WIDTH <= 1 else ("right", at - _LABEL_WIDTH)
        for top, starts in label_starts.items():
            if all(abs(start - other) >= _LABEL_WIDTH for other in starts):
                starts.append(start)
                text = f"{step.ratio - 1:+.0%}" + ("?" if step is pending else "")
                mark |= {"text": text, "top": top, "align": align}
                break
        marks.append(mark)
    return marks


def _caption(series: Series, pending: Step | None, broken: Summary | None) -> Iterator[str]:
    if broken:
        commit = broken.runs[-1].commit
        place = f"The run at {short_commit(commit)}" if commit else "A run"
        yield f"{place} gave no figure to draw: {broken.status}."
    if pending:
        change = f"{abs(pending.ratio - 1):.0%} {'lower' if pending.ratio < 1 else 'higher'}"
        before, after = (quantity(series.metric, value) for value in (pending.before, pending.after))
        commit = short_commit(series.points[-1].commit)
        yield f"The newest point, {commit}, is {change} ({before} -> {after}), and not yet confirmed."
    if series.steps:
        yield from _steps_in_words(series)
    elif not pending:
        values = [point.value for point in series.points]
        if max(values) / min(values) <= 1 + DEFAULT_THRESHOLD:
            yield f"No step of more than {DEFAULT_THRESHOLD:.0%}."
        else:
            low, high = (quantity(series.metric, value) for value in (min(values), max(values)))
            yield f"No lasting step, though single points range from {low} to {high}."


def _steps_in_words(series: Series) -> Iterator[str]:
    """The worst step, and then the latest."""
    worst = max(series.steps, key=_severity)
    if len(series.steps) == 1:
        yield step_text(series, worst)
        return
    yield f"{'Worst' if worst.worse else 'Largest'} of {len(series.steps):,} steps: {step_text(series, worst)}"
    others = [step for step in series.steps if step is not worst]
    yield from (step_text(series, step) for step in others[1 - _STEPS_IN_CAPTION :])


def _span(series: Series) -> str:
    first, last = (label(short_commit(point.commit), 16) for point in (series.points[0], series.points[-1]))
    return f"commits, {first} to {last}"


def _point(series: Series, position: int, level: float) -> Spec:
    point = series.points[position]
    return {
        "x": position + 1,
        "y": rounded(point.value),
        "level": rounded(level),
        "commit": label(short_commit(point.commit), 40),
        "when": label(point.timestamp or "unknown", 32),
        "value": quantity(series.metric, point.value),
    }
