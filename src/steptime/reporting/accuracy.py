"""Calibrations and evaluations."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath

from steptime.calibration.evaluate import Evaluation, ScoredRow
from steptime.calibration.fit import BadRow, Calibration
from steptime.calibration.scoreboard import ScoreboardLine
from steptime.reporting.settings import in_brief, split_fields, subject
from steptime.reporting.tables import Format, write_rows, write_view
from steptime.reporting.units import counted, heading, quantity
from steptime.reporting.view import Block, Grid, Headline, Notes, Row, Sentences
from steptime.spec.result import Cell

_LISTED_ROWS, _LISTED_REASONS = 10, 8
_SCORE_HEADINGS = {"mean_error": "mean error", "median_error": "median error", "p90_error": "p90 error"}
_SCORE_HEADINGS |= {"coverage": "within interval", "width": "interval width", "roofline_error": "roofline error"}
_ERROR_HEADINGS = {"error_before": "error before", "error_after": "error after", "new_model_error": "on a new model"}


def write_calibration(calibration: Calibration, format: Format) -> None:
    _write(calibration_view(calibration), calibration_rows(calibration), format)


def write_evaluation(evaluation: Evaluation, format: Format) -> None:
    _write(evaluation_view(evaluation), evaluation_rows(evaluation), format)


def calibration_rows(calibration: Calibration) -> list[Row]:
    rows: list[Row] = [error._asdict() for error in calibration.errors]
    if any(calibration.engines):
        return [{**row, "engine": engine or None} for row, engine in zip(rows, calibration.engines, strict=True)]
    return rows


def calibration_view(calibration: Calibration) -> list[Block]:
    fitted = counted(sum(error.rows for error in calibration.errors), "row")
    start = "priors" if calibration.profile.own.fresh else "shipped values"
    bad = calibration.bad_rows
    outliers = f"{counted(len(bad), 'row')} far from the rest had almost no weight. The worst:"
    unidentified = [f"{device}: {', '.join(names)}" for device, names in calibration.unidentified.items()]
    return [
        Headline(f"Fitted to {fitted}.", remarks=["Mean error before the fit, and after it on held-out rows."]),
        _in_percent(calibration_rows(calibration), _ERROR_HEADINGS),
        Sentences([outliers] if bad else []),
        _misses(bad[:_LISTED_ROWS], "case"),
        Notes(unidentified, f"The rows cannot identify these constants, which stay at their {start}:"),
        Sentences(["Constants that no row depends on are unchanged."]),
        _skipped(calibration.skipped, "fitted"),
    ]


def evaluation_rows(evaluation: Evaluation) -> list[Row]:
    """Programs get one name for the group, whichever field it is."""
    scores = [*evaluation.groups.items(), ("all", evaluation.overall)]
    return [{"group": value, **score._asdict()} for value, score in scores]


def evaluation_view(evaluation: Evaluation) -> list[Block]:
    overall = evaluation.overall
    verdict = (
        f"Mean error {overall.mean_error:.1%} on {counted(overall.rows, 'row')};"
        f" {overall.coverage:.0%} lie within their 90% intervals."
    )
    rows: list[Row] = [
        {f"by {evaluation.by}": _short(row["group"])} | {name: cell for name, cell in row.items() if name != "group"}
        for row in evaluation_rows(evaluation)
    ]
    unscored = sum(evaluation.skipped.values())
    remarks = [evaluation.method, *([f"{counted(unscored, 'more row')} could not be scored."] if unscored else [])]
    return [
        Headline(verdict, remarks=remarks),
        _in_percent(rows, _SCORE_HEADINGS),
        _misses(evaluation.rows[: _LISTED_ROWS // 2], "The worst rows"),
        _skipped(evaluation.skipped, "scored"),
    ]


def write_scored_rows(rows: Sequence[ScoredRow], format: Format) -> None:
    flat = [
        {**row.result.case.effective(), **dict(zip(row._fields[1:], row[1:], strict=True)), "error": row.error}
        for row in rows
    ]
    if format.is_for_programs:
        write_rows(flat, format)
    else:
        write_view([_misses(rows, "case")], format)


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


def _write(view: list[Block], rows: Sequence[Row], format: Format) -> None:
    """For a program, the table alone goes to stdout."""
    if format.is_for_programs:
        write_rows(rows, format)
        view = [block for block in view if not isinstance(block, Grid)]
    write_view(view, format)


def _in_percent(rows: Sequence[Row], headings: Mapping[str, str]) -> Grid:
    """`headings` names the columns that hold shares."""
    return Grid(
        [
            {
                headings.get(name, name): f"{value:.1%}" if name in headings else value
                for name, value in row.items()
                if value is not None
            }
            for row in rows
        ]
    )


def _skipped(reasons: Mapping[str, int], verb: str) -> Notes:
    ranked = sorted(reasons.items(), key=lambda item: -item[1])
    lines = [f"{counted(rows, 'row')}: {reason}" for reason, rows in ranked]
    return Notes(_first(lines, _LISTED_REASONS), f"Not {verb}:")


def _first(lines: Sequence[str], count: int) -> list[str]:
    return [*lines[:count], *([f"and {len(lines) - count:,} more"] if len(lines) > count else [])]


def _misses(rows: Sequence[ScoredRow | BadRow], title: str) -> Grid:
    """Each is named by its model and device, and by the fields that tell it from the others."""
    _, varying = split_fields([row.result for row in rows])
    cells: list[Row] = []
    for row in rows:
        fields = {name: _short(value) for name, value in row.result.case.effective().items()}
        telling = {name: value for name, value in fields.items() if name in (*varying, "kind") or len(rows) == 1}
        measured = row.result.metrics[row.metric]
        cells.append(
            {
                title: ", ".join(filter(None, (subject(fields), in_brief(telling)))),
                "metric": heading(row.metric),
                "measured": quantity(row.metric, measured),
                "predicted": quantity(row.metric, row.predicted),
                "error": f"{row.predicted / measured - 1:+.0%}",
            }
        )
    return Grid(cells)


def _short(value: Cell) -> Cell:
    """A file by its name, or by its folder's if the name says nothing."""
    if not (isinstance(value, str) and value.endswith((".json", ".toml"))):
        return value
    path = PurePath(value)
    return path.parent.name or value if path.stem == "config" else path.stem
