"""The page's sortable tables: one for each kind of case and metric, so that a column holds one quantity."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from steptime.reporting.html.figure import label
from steptime.reporting.html.sampling import spread, thin
from steptime.reporting.html.summaries import Summary
from steptime.reporting.html.wording import dependent_fields, shared_fields
from steptime.reporting.settings import as_typed
from steptime.reporting.units import heading, quantity
from steptime.tracking.cases import run_values

#: Text; or the number that sorts a cell and the text that shows it; or nothing.
TableCell = str | tuple[float, str] | None

_TITLES = {
    "train": "Training",
    "generate": "Generation",
    "serve": "Serving",
    "op": "Operators",
    "kernel": "Kernels",
    "custom": "Benchmarks",
}
_COLUMNS = (
    *("case", "metric", "measured", "predicted", "error", "90% interval"),
    *("memory", "predicted memory", "runs", "status"),
)
_MAX_ROWS = 10_000
_MAX_BYTES = 3_000_000
_MAX_TABLES_OF_A_KIND = 8
_MAX_NAME = 400


class HtmlTable(NamedTuple):
    title: str
    note: str
    columns: list[str]
    rows: list[list[TableCell]]
    #: The fields that have one value wherever they apply, as typed.
    shared: dict[str, str]
    #: The fields that differ or are absent in some rows, and each row's values of them, for a filter such as m=1.
    fields: list[str]
    values: list[list[str | None]]


def case_tables(summaries: Sequence[Summary]) -> list[HtmlTable]:
    groups = list(_groups(summaries))
    sizes = [min(len(group), _MAX_ROWS) for _, group in groups]
    # Half of the room is shared equally and half by size.
    rooms = [_MAX_BYTES * (1 / len(sizes) + size / sum(sizes)) / 2 for size in sizes]
    return [_table(title, group, room) for (title, group), room in zip(groups, rooms, strict=True)]


def _groups(summaries: Sequence[Summary]) -> Iterator[tuple[str, list[Summary]]]:
    for kind in dict.fromkeys([*_TITLES, *(summary.case.kind for summary in summaries)]):
        cases = [(summary, summary.headline) for summary in summaries if summary.case.kind == kind]
        metrics = [metric for metric, _ in Counter(metric for _, metric in cases if metric).most_common()]
        names = {metric: label(heading(metric), 40) for metric in metrics[:_MAX_TABLES_OF_A_KIND]}
        if len(set(names.values())) < len(names):
            names = {metric: label(metric, 40) for metric in names}
        groups: dict[str, list[Summary]] = defaultdict(list)
        for summary, metric in cases:
            # A case with no figure, such as a failed one, joins the largest table.
            groups[names.get(metric or next(iter(metrics), ""), "other metrics")].append(summary)
        title = _TITLES.get(kind, kind.capitalize())
        for name, group in sorted(groups.items(), key=lambda item: -len(item[1])):
            yield (f"{title}: {name}" if len(groups) > 1 else title), group


def _table(title: str, summaries: Sequence[Summary], max_bytes: float) -> HtmlTable:
    keys = [summary.key for summary in summaries]
    shared = shared_fields(keys)
    fields = list(dict.fromkeys(field for key in keys for field, _ in key if field not in shared))
    shared |= dependent_fields(keys)

    def size(summary: Summary) -> int:
        record = [_row(summary), _values(summary, fields)]
        return len(json.dumps(record, separators=(",", ":")).replace("<", "\\u003c"))

    limit = min(_MAX_ROWS, int(max_bytes / fmean(map(size, spread(summaries, 200)))))
    # Cases that went wrong come first, and are the last to be cut.
    faulty = [summary for summary in summaries if summary.is_faulty][:limit]
    sound = [summary for summary in summaries if not summary.is_faulty]
    kept = faulty + thin(sound, limit - len(faulty), _error, _measured)
    rows = [_row(summary) for summary in kept]
    used = [index for index in range(len(_COLUMNS)) if any(row[index] is not None for row in rows)]
    note = f"Holds {len(rows):,} of {len(summaries):,} cases, the extremes among them; steptime export has them all."
    return HtmlTable(
        title=title,
        note=note if len(rows) < len(summaries) else "",
        columns=[_COLUMNS[index] for index in used],
        rows=[[row[index] for index in used] for row in rows],
        shared={field: label(as_typed(value)) for field, value in shared.items() if field not in ("kind", "name")},
        fields=fields,
        values=[_values(summary, fields) for summary in kept],
    )


def _values(summary: Summary, fields: Sequence[str]) -> list[str | None]:
    own = dict(summary.key)
    return [label(as_typed(own[field])) if field in own else None for field in fields]


def _measured(summary: Summary) -> float | None:
    return summary.measured.get(summary.headline or "")


def _error(summary: Summary) -> float | None:
    measured, predicted = _measured(summary), summary.predicted(summary.headline or "")
    return predicted / measured - 1 if measured and predicted else None


def _row(summary: Summary) -> list[TableCell]:
    metric, error = summary.headline or "", _error(summary)
    interval = summary.prediction and summary.prediction.interval(metric)
    runs = len(run_values(summary.runs, metric)) or len(summary.runs)
    return [
        label(summary.description, _MAX_NAME),
        label(heading(metric), 40) or None,
        _amount(metric, _measured(summary)),
        _amount(metric, summary.predicted(metric)),
        None if error is None else (error, f"{error:+.1%}"),
        (interval[0], " to ".join(quantity(metric, end) for end in interval)) if interval else None,
        _amount("peak_memory_bytes", summary.measured.get("peak_memory_bytes")),
        _amount("peak_memory_bytes", None if summary.runs else summary.predicted("peak_memory_bytes")),
        (runs, f"{runs:,}") if runs else None,
        None if summary.status == "ok" else summary.status,
    ]


def _amount(metric: str, value: float | None) -> TableCell:
    return None if value is None else (value, quantity(metric, value))
