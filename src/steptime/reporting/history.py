"""Prints each case's history as a sparkline, with its steps marked beneath."""

from collections.abc import Sequence
from itertools import groupby
from math import ceil, log
from statistics import median

from steptime.reporting.tables import Format, write_rows
from steptime.reporting.terminal import Terminal
from steptime.reporting.units import counted, heading, quantity
from steptime.reporting.view import Headline, Row, Tone
from steptime.tracking.git import short_commit
from steptime.tracking.history import Series, Step

_BARS = "▁▂▃▄▅▆▇█"
_PLAIN_BARS = "_.:-=+*#"
# A line spans at least this ratio, so that a steady case looks flat and not jagged.
_MIN_SPAN = log(1.1)
_MAX_WIDTH = 60


def write_history(found: Sequence[Series], format: Format) -> None:
    if format.is_for_programs:
        write_rows([row for series in found for row in series.rows()], format)
    elif format is Format.MARKDOWN:
        write_rows([series_row(series) for series in found], format)
    else:
        out = Terminal()
        out.draw([_headline(found)])
        for name, group in groupby(found, key=lambda series: series.name):
            out.write("\n" + out.styled(name, bold=True))
            _print_case(out, list(group))


def _headline(found: Sequence[Series]) -> Headline:
    steps = [step for series in found for step in series.steps]
    cases = counted(len({series.name for series in found}), "case")
    if not steps:
        return Headline(f"No step to a new level, in {cases}.")
    worse = sum(step.worse for step in steps)
    text = f"{counted(worse, 'step')} for the worse and {len(steps) - worse:,} for the better, in {cases}."
    return Headline(text, "bad" if worse else "good")


def sparkline(values: Sequence[float], width: int, bars: str = _BARS) -> str:
    """On a log scale. Where points outnumber `width`, a character is the median of several."""
    each = ceil(len(values) / width)
    logs = [log(median(values[start : start + each])) for start in range(0, len(values), each)]
    middle, span = (max(logs) + min(logs)) / 2, max(max(logs) - min(logs), _MIN_SPAN)
    return "".join(bars[min(max(int(((value - middle) / span + 0.5) * len(bars)), 0), len(bars) - 1)] for value in logs)


def step_text(series: Series, step: Step) -> str:
    point = series.points[step.position]
    date = f" ({point.timestamp[:10]})" if point.timestamp and point.timestamp != point.commit else ""
    levels = " -> ".join(quantity(series.metric, level) for level in (step.before, step.after))
    return (
        f"{step.ratio - 1:+.1%} {'worse' if step.worse else 'better'} at {short_commit(point.commit)}{date}: {levels}"
    )


def _print_case(out: Terminal, group: Sequence[Series]) -> None:
    indent = max(len(heading(series.metric)) for series in group) + 4
    width = min(max(out.width - indent - 24, 10), _MAX_WIDTH)
    bars = _BARS if out.is_unicode else _PLAIN_BARS
    for series in group:
        values = [point.value for point in series.points]
        line = sparkline(values, width, bars)
        latest = f"{quantity(series.metric, values[-1])} at {short_commit(series.points[-1].commit)}"
        label = f"  {heading(series.metric)}".ljust(indent)
        out.write(f"{out.styled(label)}{out.styled(line, 'accent')}  {out.styled(latest)}")
        if not series.steps:
            continue
        marks = {step.position // ceil(len(values) / width): out.styled("^", _tone(step)) for step in series.steps}
        out.write(" " * indent + "".join(marks.get(column, " ") for column in range(max(marks) + 1)))
        for step in series.steps:
            out.write(" " * indent + out.styled(step_text(series, step), _tone(step)))


def _tone(step: Step) -> Tone:
    return "bad" if step.worse else "good"


def series_row(series: Series) -> Row:
    return {
        "case": series.name,
        "metric": heading(series.metric),
        "history": sparkline([point.value for point in series.points], _MAX_WIDTH // 2),
        "latest": quantity(series.metric, series.points[-1].value),
        "steps": "; ".join(step_text(series, step) for step in series.steps),
    }
