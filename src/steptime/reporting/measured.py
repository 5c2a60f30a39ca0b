"""Shows measurements beside their predictions."""

from collections.abc import Sequence
from pathlib import Path

from steptime.reporting.settings import as_pairs, in_brief, split_fields, subject
from steptime.reporting.tables import Format, write_rows, write_view
from steptime.reporting.units import duration, heading, quantity
from steptime.reporting.view import Block, Grid, Headline, Notes
from steptime.spec.result import Cell, Result

# The first of these that a result holds is set beside its prediction.
_HEADLINES = ("time_us", "step_ms", "tpot_ms", "ttft_ms")
_OTHERS = (
    *("tokens_per_s", "gbps", "gflops", "roofline_share", "mfu", "peak_memory_bytes", "hours", "cost"),
    *("perplexity", "perplexity_change"),
)
_DETAILS = (
    *("time_us", "step_ms", "ttft_ms", "tpot_ms", "total_ms", *_OTHERS),
    *("reserved_memory_bytes", "compile_ms", "energy_j", "params"),
)
# With more varying fields than this, they share one column.
_MAX_FIELD_COLUMNS = 4
# What a narrow terminal loses first. CSV and JSON hold everything.
_DISPENSABLE = ("sd", "compiling", "GFLOP/s", "job time", "MFU", "GB/s", "tokens/s")


def write_measured(results: Sequence[Result], format: Format) -> None:
    if format.is_for_programs:
        write_rows([result.row() for result in results], format)
    else:
        write_view(measured_view(results), format)


def measured_view(results: Sequence[Result]) -> list[Block]:
    shared, varying = split_fields(results)
    alone = len(results) == 1 and results[0].source == "measured" and bool(results[0].samples)
    rows = _details(results[0]) if alone else [_row(result, varying) for result in results]
    title = ", ".join(filter(None, (subject(shared), in_brief(shared))))
    table = Grid(rows, _columns(rows, varying), _DISPENSABLE)
    return [*([Headline(title)] if title else []), table, Notes(_notes(results, varying))]


def progress_line(result: Result, done: int, total: int, left_s: float, varying: Sequence[str]) -> str:
    metric = _headline(result)
    outcome = _status(result) or (quantity(metric, result.metrics[metric]) if metric else "ok")
    left = f" ({duration(max(1, round(left_s)))} left)" if done < total else ""
    label = _label(result, varying)
    return f"[{done}/{total}] {label}{': ' if label else ''}{outcome}{left}"


def _details(result: Result) -> list[dict[str, Cell]]:
    rows: list[dict[str, Cell]] = []
    for metric in filter(result.metrics.__contains__, _DETAILS):
        row: dict[str, Cell] = {"metric": heading(metric), "measured": quantity(metric, result.metrics[metric])}
        for part, name in (("_std", "sd"), ("_min", "min"), ("_max", "max")):
            if metric + part in result.metrics:
                row[name] = quantity(metric, result.metrics[metric + part])
        rows.append(row | _beside(result, metric))
    if result.checks:
        rows.append({"metric": "checks", "measured": _checks(result)})
    return [*rows, {"metric": "samples", "measured": str(len(next(iter(result.samples.values()))))}]


def _row(result: Result, varying: Sequence[str]) -> dict[str, Cell]:
    crowded = len(varying) > _MAX_FIELD_COLUMNS
    row: dict[str, Cell] = {"case": _label(result, varying)} if crowded else _fields(result, varying)
    metrics, headline = result.metrics, _headline(result)
    if result.source == "predicted":
        if headline and result.status == "ok":
            row["predicted"] = quantity(headline, metrics[headline])
        if memory := result.peak_memory_bytes:
            row["memory"] = f"~{quantity('peak_memory_bytes', memory)}"
        if seconds := result.tags.get("expected_s"):
            row["takes"] = duration(max(1, round(float(seconds))))
    else:
        shown = (*_HEADLINES, *_OTHERS, "compile_ms")
        row |= {heading(metric): quantity(metric, metrics[metric]) for metric in shown if metric in metrics}
        if headline:
            row |= _beside(result, headline)
            if f"{headline}_std" in metrics:
                row["sd"] = f"{metrics[f'{headline}_std'] / metrics[headline]:.1%}"
        if result.checks:
            row["checks"] = _checks(result)
    return row | ({"status": status} if (status := _status(result)) else {})


def _columns(rows: Sequence[dict[str, Cell]], varying: Sequence[str]) -> list[str]:
    times = map(heading, ("time_us", "step_ms", "ttft_ms", "tpot_ms"))
    order = (
        *(*varying, "case", "metric", "measured", *times, "sd", "min", "max", "predicted", "error"),
        *(*map(heading, (*_OTHERS, "compile_ms")), "checks", "takes", "status"),
    )
    return [column for column in order if any(column in row for row in rows)]


def _beside(result: Result, metric: str) -> dict[str, Cell]:
    predicted = result.tags.get(f"predicted_{metric}")
    if not isinstance(predicted, int | float):
        return {}
    return {"predicted": quantity(metric, predicted), "error": f"{predicted / result.metrics[metric] - 1:+.0%}"}


def _fields(result: Result, varying: Sequence[str]) -> dict[str, Cell]:
    fields = result.case.effective()
    if Path(model := str(fields.get("model", ""))).is_absolute():
        fields["model"] = Path(model).parent.name if Path(model).name == "config.json" else Path(model).name
    return {name: fields[name] for name in varying if name in fields}


def _label(result: Result, varying: Sequence[str]) -> str:
    """Among many varying fields, those left at their defaults go unsaid."""
    given = result.case.model_fields_set
    fields = _fields(result, varying if len(varying) <= _MAX_FIELD_COLUMNS else [*filter(given.__contains__, varying)])
    named = [str(fields.pop(name)) for name in ("kind", "op", "model") if name in fields]
    return " ".join([*named, as_pairs(fields)]).strip()


def _headline(result: Result) -> str | None:
    return next(filter(result.metrics.__contains__, _HEADLINES), None)


def _checks(result: Result) -> str:
    return f"{result.checks_passed or 0:.0f}/{result.checks:.0f}"


def _status(result: Result) -> str:
    if result.source == "predicted" and result.status == "oom":
        return "oom?" if result.tags.get("expected_s") else "skipped"
    return "" if result.status == "ok" else result.status


def _notes(results: Sequence[Result], varying: Sequence[str]) -> list[str]:
    about: dict[str, list[Result]] = {}
    for result in results:
        if result.source == "measured":
            for note in filter(None, (result.message, *result.warnings)):
                about.setdefault(note, []).append(result)
    notes = []
    for note, subjects in about.items():
        more = f" and {len(subjects) - 1} more" if len(subjects) > 1 else ""
        label = _label(subjects[0], varying)
        notes.append(f"{label}{more}: {note}" if label and len(subjects) < len(results) else note)
    if any(_status(result) == "skipped" for result in results):
        notes.append("Skipped cases are predicted, not measured: they clearly cannot fit. --force runs them.")
    return notes
