"""Prints calibrations and evaluations."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import PurePath

from rich.padding import Padding
from rich.text import Text

from steptime.calibration.evaluate import Evaluation, ScoredRow
from steptime.calibration.fit import Calibration
from steptime.calibration.scoreboard import ScoreboardLine
from steptime.reporting.results import describe
from steptime.reporting.tables import Format, Row, console, markdown_table, terminal_table, write_rows
from steptime.reporting.text import markdown_text, printable
from steptime.reporting.units import quantity
from steptime.spec.result import Cell, Result

_LISTED_ROWS, _LISTED_REASONS = 10, 8
_SCORE_HEADINGS = {"mean_error": "mean", "median_error": "median", "p90_error": "p90", "coverage": "covered"}
_SCORE_HEADINGS |= {"width": "interval", "roofline_error": "roofline"}
_ERROR_HEADINGS = {"error_before": "before", "error_after": "after", "new_model_error": "new model"}

#: A sentence, and the lines that it introduces.
Section = tuple[str, Sequence[str]]


def write_calibration(calibration: Calibration, format: Format) -> None:
    """The table goes to stdout. So does the rest for a person, and for a script it goes to stderr."""
    rows = [error._asdict() for error in calibration.errors]
    if any(calibration.engines):
        rows = [row | {"engine": engine or None} for row, engine in zip(rows, calibration.engines, strict=True)]
    sections: list[Section] = []
    if bad := calibration.bad_rows:
        lines = [_miss(row.result, row.metric, row.predicted) for row in bad]
        sections.append((f"{_rows(len(bad))} far from the rest had almost no weight:", _first(lines, _LISTED_ROWS)))
    if calibration.unidentified:
        start = "priors" if calibration.profile.own.fresh else "shipped values"
        lines = [f"{device}: {', '.join(names)}" for device, names in calibration.unidentified.items()]
        sections.append((f"The rows cannot identify these constants, which stay at their {start}:", lines))
    sections.append(("Constants that no row depends on are unchanged.", []))
    title = "Mean error before the fit, and after it on held-out rows."
    _write(title, rows, _ERROR_HEADINGS, [*sections, *_skipped(calibration.skipped, "fitted")], format)


def write_evaluation(evaluation: Evaluation, format: Format) -> None:
    scores = [*evaluation.groups.items(), ("all", evaluation.overall)]
    # Scripts need one name for the group, whichever field it is.
    key = "group" if format in (Format.CSV, Format.JSON) else f"by {evaluation.by}"
    rows = [{key: value if key == "group" else _short(value), **score._asdict()} for value, score in scores]
    worst = [_miss(row.result, row.metric, row.predicted) for row in evaluation.rows[: _LISTED_ROWS // 2]]
    sections = [("The worst rows:", worst), *_skipped(evaluation.skipped, "scored")]
    _write(evaluation.method, rows, _SCORE_HEADINGS, sections, format)


def write_scored_rows(rows: Sequence[ScoredRow], format: Format) -> None:
    flat = [
        {**row.result.case.effective(), **dict(zip(row._fields[1:], row[1:], strict=True)), "error": row.error}
        for row in rows
    ]
    if format in (Format.CSV, Format.JSON):
        write_rows(flat, format)
    else:
        write_rows([{"row": _miss(row.result, row.metric, row.predicted)} for row in rows], format)


def scoreboard_table(lines: Sequence[ScoreboardLine]) -> str:
    """As Markdown."""

    def share(value: float | None, form: str) -> str:
        return "" if value is None else form.format(value)

    rows = [
        f"| source | kind | metric | answered | mean | median | bias | covered | interval |\n{'|---' * 3}{'|--:' * 6}|"
    ]
    for line in lines:
        errors = (share(line.mean_error, "{:.1%}"), share(line.median_error, "{:.1%}"), share(line.bias, "{:+.0%}"))
        intervals = (share(line.coverage, "{:.0%}"), share(line.width, "±{:.0%}"))
        cells = (line.source, line.kind, f"`{line.metric}`", f"{line.answered:,} of {line.rows:,}", *errors, *intervals)
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows) + "\n"


def _write(title: str, rows: Sequence[Row], shares: Mapping[str, str], sections: list[Section], format: Format) -> None:
    """`shares` gives the headings of the columns that people read as percentages."""
    for_script = format in (Format.CSV, Format.JSON)
    readable = [
        {
            shares.get(name, name): f"{value:.1%}" if name in shares else value
            for name, value in row.items()
            if value is not None
        }
        for row in rows
    ]
    columns = list(dict.fromkeys(name for row in readable for name in row))
    if format is Format.MARKDOWN:
        parts = [markdown_text(title), markdown_table(readable, columns).rstrip()]
        for heading, lines in sections:
            parts += [markdown_text(heading), "\n".join(f"- {markdown_text(line)}" for line in lines)]
        sys.stdout.write("\n\n".join(filter(None, parts)) + "\n")
        return
    out = console(stderr=for_script)
    out.print(Text(printable(title)))
    if for_script:
        write_rows(rows, format)
    else:
        table = terminal_table(readable, columns)
        for name, column in zip(columns, table.columns, strict=True):
            column.justify = "right" if name in shares.values() else column.justify
        out.print("", table)
    for heading, lines in sections:
        out.print(Text(f"\n{heading}"))
        for line in lines:
            out.print(Padding(Text(printable(line), style="dim"), (0, 0, 0, 2), expand=False))


def _skipped(reasons: Mapping[str, int], verb: str) -> list[Section]:
    lines = [f"{_rows(count)}: {reason}" for reason, count in sorted(reasons.items(), key=lambda item: -item[1])]
    return [(f"Not {verb}:", _first(lines, _LISTED_REASONS))] if lines else []


def _first(lines: Sequence[str], count: int) -> list[str]:
    return [*lines[:count], *([f"and {len(lines) - count:,} more"] if len(lines) > count else [])]


def _rows(count: int) -> str:
    return f"{count:,} {'row' if count == 1 else 'rows'}"


def _miss(result: Result, metric: str, predicted: float) -> str:
    case, measured = result.case, result.metrics[metric]
    defaults = {name: field.default for name, field in type(case).model_fields.items()}
    fields = {name: _short(value) for name, value in case.given().items() if value != defaults[name]}
    figures = f"{metric} {quantity(metric, measured)}, predicted {quantity(metric, predicted)}"
    return f"{predicted / measured - 1:+.0%}: {figures}; {describe(fields)}"


def _short(value: Cell) -> Cell:
    """A file by its name, or by its folder's if the name says nothing."""
    if not (isinstance(value, str) and value.endswith((".json", ".toml"))):
        return value
    path = PurePath(value)
    return path.parent.name or value if path.stem == "config" else path.stem
