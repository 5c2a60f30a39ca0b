"""Prints a comparison: the verdict, then failures and real changes, then the rest."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from math import log
from statistics import median_high

from steptime.reporting.tables import Format, write_rows, write_view
from steptime.reporting.text import markdown_text
from steptime.reporting.units import heading, quantity
from steptime.reporting.view import Block, Grid, Headline, Notes, Row, Sentences, Tone
from steptime.tracking.comparison import Change, Comparison
from steptime.tracking.directions import is_memory

#: GitHub refuses a comment over 65,536 characters. The rest is left for whoever posts it.
MARKDOWN_BYTES = 65_000
_ORDER = ("failed", "slower", "faster", "missing", "new", "inconclusive", "same")
_TONES: dict[str, Tone] = {"slower": "bad", "more memory": "bad", "faster": "good", "less memory": "good"}
_NOTABLE = ("failed", "slower", "faster")
_SHORT_LIST = 12
_MAX_TEXT = 200
_MAX_REMARKS = 10


def write_comparison(comparison: Comparison, format: Format, *, every: bool, warn: Callable[[str], None]) -> None:
    if format.is_for_programs:
        for line in (*_differences(comparison), *comparison.notes):
            warn(line)
        write_rows(comparison.rows(), format)
    elif format is Format.MARKDOWN:
        sys.stdout.write(comparison_markdown(comparison))
    else:
        write_view(comparison_view(comparison, every=every), format)


def comparison_markdown(comparison: Comparison) -> str:
    """For a pull-request comment. Where it would be too long, the least telling rows go."""
    changes = _ranked(comparison.changes)
    icon = "🔴" if comparison.regressed else "🟢" if _is_settled(changes) else "⚪"
    parts = [f"### {icon} {_markdown(_verdict(changes))}", _markdown(_subject(comparison))]
    if differences := _differences(comparison):
        parts.append("\n".join(["> [!WARNING]", *(f"> {_markdown(line)}  " for line in differences)]))
    remarks = [_markdown(line, 400) for line in _remarks(comparison)]
    failed = [change for change in changes if change.verdict == "failed"]
    real = [change for change in changes if change.verdict != "failed" and _is_notable(change)]
    rest = [change for change in changes if not _is_notable(change)]
    room = MARKDOWN_BYTES - len("\n\n".join([*parts, *remarks]).encode()) - 1000
    # Failures never crowd out every slowdown.
    for group, portion in ((failed, 0.5 if real else 1.0), (real, 1.0)):
        if group:
            parts.append(_markdown_table(group, int(room * portion)))
            room -= len(parts[-1].encode())
    parts += remarks
    if rest:
        parts.append(f"<details><summary>{_counts(rest)}</summary>\n\n{_markdown_table(rest, room)}\n\n</details>")
    return "\n\n".join(parts) + "\n"


def comparison_view(comparison: Comparison, *, every: bool) -> list[Block]:
    """Unless `every`, a long comparison lists only its failures and real changes."""
    changes = _ranked(comparison.changes)
    listed = changes if every or len(changes) <= _SHORT_LIST else list(filter(_is_notable, changes))
    tone: Tone = "bad" if comparison.regressed else "good" if _is_settled(changes) else "plain"
    in_words = [
        f"{change.verdict} {change.name}{f': {change.note}' if change.note else ''}"
        for change in filter(_is_in_words, listed)
    ]
    remarks = _remarks(comparison)
    if len(listed) < len(changes):
        remarks.append(f"--all lists the other {len(changes) - len(listed):,}.")
    return [
        Headline(_verdict(changes), tone, [*_differences(comparison), _subject(comparison)]),
        Grid([_row(change) for change in listed if not _is_in_words(change)], tones=_TONES),
        Sentences(in_words),
        Notes(remarks),
    ]


def _row(change: Change) -> Row:
    figures = dict(zip(("base", "new", "ratio", "90% range"), _figures(change), strict=True))
    return {"case": f"{change.name} {heading(change.metric)}", **figures, "verdict": _word(change)}


def _markdown_table(changes: Sequence[Change], room: int) -> str:
    if all(change.verdict == "failed" for change in changes):
        lines = ["| failed | why |", "| --- | --- |"]
    else:
        lines = ["| case | metric | base | new | ratio | 90% interval | verdict |", "|---|---|--:|--:|--:|--:|---|"]
    for index, change in enumerate(changes):
        line = f"| {' | '.join(_markdown_cells(change))} |"
        if (room := room - len(line.encode()) - 1) < 0:
            return "\n".join(
                [*lines, "", f"{len(changes) - index:,} more do not fit here; `--format csv` has them all."]
            )
        lines.append(line)
    return "\n".join(lines)


def _markdown_cells(change: Change) -> list[str]:
    if change.verdict == "failed":
        return [_markdown(change.name), _markdown(change.note)]
    verdict = f"**{_word(change)}**" if change.verdict in _NOTABLE else _word(change)
    if change.runs_needed:
        verdict += f": needs {change.runs_needed:,} runs"
    elif change.note:
        verdict += f": {_markdown(change.note)}"
    return [_markdown(change.name), _markdown(heading(change.metric)), *map(_markdown, _figures(change)), verdict]


def _markdown(text: str, limit: int = _MAX_TEXT) -> str:
    return markdown_text(text if len(text) <= limit else f"{text[: limit - 3]}...")


def _figures(change: Change) -> list[str]:
    values = ("" if value is None else quantity(change.metric, value) for value in (change.base, change.new))
    low, high = change.ratio_low, change.ratio_high
    interval = "" if low is None or high is None else "exact" if low == high else f"{_ratio(low)}-{_ratio(high)}"
    return [*values, "" if change.ratio is None else f"{_ratio(change.ratio)}x", interval]


def _ratio(value: float) -> str:
    return f"{value:.2f}" if 0.1 <= value < 10 else f"{value:.3g}"


def _word(change: Change) -> str:
    if is_memory(change.metric):
        return {"slower": "more memory", "faster": "less memory"}.get(change.verdict, change.verdict)
    return change.verdict


def _ranked(changes: Sequence[Change]) -> list[Change]:
    return sorted(changes, key=lambda c: (c.cases == 1, _ORDER.index(c.verdict), -abs(log(c.ratio or 1))))


def _is_in_words(change: Change) -> bool:
    """Whether it has a cause to show, and no figures."""
    return change.metric == "status" or change.verdict == "failed"


def _is_notable(change: Change) -> bool:
    return change.verdict in _NOTABLE or change.cases > 1


def _is_settled(changes: Sequence[Change]) -> bool:
    verdicts = {change.verdict for change in changes}
    return bool(verdicts & {"same", "faster"}) and not verdicts & {"inconclusive", "missing"}


def _verdict(changes: Sequence[Change]) -> str:
    findings = [
        f"{change.cases:,} cases {change.verdict} as a group ({heading(change.metric)} {_ratio(change.ratio or 1)}x)"
        for change in changes
        if change.cases > 1 and change.verdict in _NOTABLE
    ][:2]
    if single := [change for change in changes if change.cases == 1 and change.verdict in _NOTABLE]:
        findings.append(_counts(single))
    if any(change.verdict in ("failed", "slower") for change in changes):
        return f"Regression: {', '.join(findings)}"
    if all(change.verdict in ("new", "missing") for change in changes):
        return "Nothing to compare"
    return ("No regression" if _is_settled(changes) else "No regression found") + "".join(f", {f}" for f in findings)


def _subject(comparison: Comparison) -> str:
    counts = _counts([change for change in comparison.changes if change.cases == 1])
    return f"{comparison.new} against {comparison.base}, threshold {comparison.threshold * 100:g}%: {counts}."


def _counts(changes: Sequence[Change]) -> str:
    words = Counter(map(_word, _ranked(changes)))
    return ", ".join(f"{n:,} {'using ' if 'memory' in word else ''}{word}" for word, n in words.items()) or "no cases"


def _differences(comparison: Comparison) -> list[str]:
    return [f"The sides differ in {difference}" for difference in comparison.differences[:_MAX_REMARKS]]


def _remarks(comparison: Comparison) -> list[str]:
    remarks = list(comparison.notes[:_MAX_REMARKS])
    unsettled = [change for change in comparison.changes if change.cases == 1 and change.runs_needed]
    if single := sum(change.ratio_low is None for change in unsettled):
        remarks.append(f"{single:,} have too few runs to judge alone; measure 3 or more on each side.")
    if needs := [change.runs_needed or 0 for change in unsettled if change.ratio_low is not None]:
        which = "the inconclusive one" if len(needs) == 1 else f"half of the {len(needs):,} inconclusive ones"
        remarks.append(f"{median_high(needs):,} runs on each side should settle {which}.")
    return remarks
