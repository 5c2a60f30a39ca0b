"""The page's sortable tables, one for each kind of case."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from steptime.reporting.html.figure import label, rounded
from steptime.reporting.html.summaries import Summary, spread
from steptime.reporting.results import heading
from steptime.reporting.units import quantity
from steptime.tracking.cases import run_values

#: Text; or the number that sorts a cell and the text that shows it; or nothing.
TableCell = str | tuple[float, str] | None

_TITLES = {
    "train": "Training",
    "generate": "Generation",
    "op": "Operators",
    "kernel": "Kernels",
    "custom": "Benchmarks",
}
_COLUMNS = ("case", "metric", "measured", "predicted", "error", "90% interval", "memory", "runs", "status")
_MAX_ROWS = 10_000
_MAX_BYTES = 3_000_000


class HtmlTable(NamedTuple):
    title: str
    note: str
    columns: list[str]
    rows: list[list[TableCell]]


def case_tables(summaries: Sequence[Summary]) -> list[HtmlTable]:
    by_kind: dict[str, list[Summary]] = defaultdict(list)
    for summary in summaries:
        by_kind[summary.case.kind].append(summary)
    rows = {kind: min(len(group), _MAX_ROWS) for kind, group in by_kind.items()}
    # Half of the room is shared equally and half by size.
    room = {kind: _MAX_BYTES * (1 / len(rows) + count / sum(rows.values())) / 2 for kind, count in rows.items()}
    return [_table(title, by_kind[kind], room[kind]) for kind, title in _TITLES.items() if kind in by_kind]


def _table(title: str, summaries: Sequence[Summary], max_bytes: float) -> HtmlTable:
    faulty = [summary for summary in summaries if summary.status in ("failed", "error")]
    sound = [summary for summary in summaries if summary.status in ("ok", "oom")]
    rows = []
    # Cases that went wrong come first, so that they are the last to be cut.
    for summary in (faulty + spread(sound, max(_MAX_ROWS - len(faulty), 0)))[:_MAX_ROWS]:
        row = _row(summary)
        if (max_bytes := max_bytes - len(json.dumps(row).replace("<", "\\u003c"))) < 0:
            break
        rows.append(row)
    used = [index for index in range(len(_COLUMNS)) if any(row[index] is not None for row in rows)]
    note = f"Holds {len(rows):,} of {len(summaries):,} cases; steptime export has them all."
    return HtmlTable(
        title,
        note if len(rows) < len(summaries) else "",
        [_COLUMNS[index] for index in used],
        [[row[index] for index in used] for row in rows],
    )


def _row(summary: Summary) -> list[TableCell]:
    metric = summary.headline or ""
    measured, predicted = summary.measured.get(metric), summary.predicted(metric)
    interval = summary.prediction and summary.prediction.interval(metric)
    error = predicted / measured - 1 if measured and predicted else None
    memory = summary.measured.get("peak_memory_bytes") if summary.runs else summary.predicted("peak_memory_bytes")
    runs = len(run_values(summary.runs, metric)) or len(summary.runs)
    return [
        label(summary.name),
        label(heading(metric), 40) or None,
        _amount(metric, measured),
        _amount(metric, predicted),
        None if error is None else (rounded(error), f"{error:+.1%}"),
        (rounded(interval[0]), " to ".join(quantity(metric, end) for end in interval)) if interval else None,
        _amount("peak_memory_bytes", memory),
        (runs, f"{runs:,}") if runs else None,
        None if summary.status == "ok" else summary.status,
    ]


def _amount(metric: str, value: float | None) -> TableCell:
    if value is None:
        return None
    # Times sort together, whatever their metric's unit.
    return rounded(value / 1e3 if metric.endswith("_us") else value), quantity(metric, value)
