"""Shows measurements beside their predictions."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median

from steptime.reporting.figures import speed_of
from steptime.reporting.settings import as_pairs, described, split_fields
from steptime.reporting.tables import Format, write_rows, write_view
from steptime.reporting.units import counted, duration, heading, quantity
from steptime.reporting.view import Block, Grid, Headline, Notes
from steptime.spec.result import Cell, Result

# The first of these that a result holds is set beside its prediction.
_MAIN_METRICS = ("time_us", "step_ms", "tpot_ms", "ttft_ms")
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
    table = Grid(rows, _columns(rows, varying), _DISPENSABLE)
    what = described(shared)
    return [_verdict(results)._replace(remarks=[f"{what}."] if what else []), table, Notes(_notes(results, varying))]


def _verdict(results: Sequence[Result]) -> Headline:
    run = [result for result in results if result.source != "predicted"]
    if not run:
        return Headline("Nothing was measured; any figures below are predictions.")
    if faults := sum(result.status in ("failed", "error") for result in run):
        return Headline(f"{faults:,} of {counted(len(results), 'run')} failed.", "bad")
    sound = [result for result in run if result.status == "ok"]
    if len(results) == 1:
        return Headline(f"Measured: {speed_of(sound[0])}.") if sound else Headline("It ran out of memory.", "bad")
    errors = [abs(error) for result in sound if (error := _error(result, _main_metric(result) or "")) is not None]
    beside = f"; the predictions' median error is {median(errors):.0%}" if errors else ""
    return Headline(f"Measured {len(sound):,} of {counted(len(results), 'run')}{beside}.")


def progress_line(result: Result, done: int, total: int, left_s: float, varying: Sequence[str]) -> str:
    metric = _main_metric(result)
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
    metrics, main = result.metrics, _main_metric(result)
    if result.source == "predicted":
        if main and result.status == "ok":
            row["predicted"] = quantity(main, metrics[main])
        if memory := result.peak_memory_bytes:
            row["memory"] = f"~{quantity('peak_memory_bytes', memory)}"
        if seconds := result.tags.get("expected_s"):
            row["takes"] = duration(max(1, round(float(seconds))))
    else:
        shown = (*_MAIN_METRICS, *_OTHERS, "compile_ms")
        row |= {heading(metric): quantity(metric, metrics[metric]) for metric in shown if metric in metrics}
        if main:
            row |= _beside(result, main)
            if f"{main}_std" in metrics:
                row["sd"] = f"{metrics[f'{main}_std'] / metrics[main]:.1%}"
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
    if (error := _error(result, metric)) is None:
        return {}
    return {"predicted": quantity(metric, float(result.tags[f"predicted_{metric}"] or 0)), "error": f"{error:+.0%}"}


def _error(result: Result, metric: str) -> float | None:
    predicted, measured = result.tags.get(f"predicted_{metric}"), result.metrics.get(metric)
    return predicted / measured - 1 if isinstance(predicted, int | float) and measured else None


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


def _main_metric(result: Result) -> str | None:
    return next(filter(result.metrics.__contains__, _MAIN_METRICS), None)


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
