"""Prints a list of results. People see what the cases share once, and then only the columns that differ."""

import sys
from collections.abc import Sequence

from rich.text import Text

from steptime.reporting.tables import Format, Row, console, markdown_table, narrowed, shown, terminal_table, write_rows
from steptime.reporting.text import markdown_text, printable
from steptime.reporting.units import quantity
from steptime.spec.metrics import TIMINGS
from steptime.spec.result import Cell, Result

_HEADINGS = {
    "tokens_per_s": "tokens/s",
    "peak_memory_bytes": "memory",
    "max_concurrency": "concurrency",
    "host_memory_bytes": "host RAM",
    "generation_ms": "generating",
    "ttft_p99_ms": "ttft p99",
    "tpot_p99_ms": "tpot p99",
    "requests_per_s": "requests/s",
    "max_requests_per_s": "at most",
    "cost_per_million_tokens": "$/M tokens",
}
_DISPENSABLE = ("mfu", "total_ms", "gbps", "max_concurrency", "step_ms", "peak_memory_bytes", "hours", "cost")
_SERVING = ("ttft_p99_ms", "tpot_p99_ms", "requests_per_s", "max_requests_per_s", "cost_per_million_tokens")
# Another field says which cases use these, so a column of their own would add nothing.
_DEPENDENT = (
    *("lora_rank", "lora_targets", "lora_dropout", "autocast"),
    *("sharding", "memory_utilization", "layout", "causal"),
)
_ALWAYS_COLUMNS = ("engine", "name", "model", "device", "gpus", "method", "objective", "batch", "seq")
_METRICS = (
    *(*TIMINGS, "generation_ms", *_SERVING, "gbps", "gflops", "mfu"),
    *("peak_memory_bytes", "host_memory_bytes", "max_concurrency", "hours", "cost"),
)


def write_results(results: Sequence[Result], format: Format, metrics: Sequence[str] = _METRICS) -> None:
    """CSV and JSON hold everything. Tables hold those of `metrics` that any result has."""
    if format in (Format.CSV, Format.JSON):
        write_rows([result.row() for result in results], format)
        return
    shared, varying = split_fields(results)
    if "concurrency" in (*shared, *varying):
        # The load of a server has that heading already.
        metrics = [metric for metric in metrics if metric != "max_concurrency"]
    varying, by_engine = _without_engine_settings(results, varying)
    rows = [_row(result, varying, metrics) for result in results]
    order = (*varying, *map(heading, metrics), "90%", "fits", "status")
    columns = [column for column in order if any(column in row for row in rows)]
    notes = [*by_engine, *_notes(results)]
    if format is Format.MARKDOWN:
        parts = (markdown_text(describe(shared)), markdown_table(rows, columns).rstrip(), *map(markdown_text, notes))
        sys.stdout.write("\n\n".join(part for part in parts if part) + "\n")
        return
    out = console()
    if shared:
        out.print(Text(printable(describe(shared)), style="dim"), end="\n\n")
    dispensable = [name for name in map(heading, (*_DISPENSABLE, *reversed(_SERVING))) if name not in varying]
    kept = narrowed(rows, columns, dispensable, out.width)
    out.print(terminal_table(rows, kept))
    if left_out := [column for column in columns if column not in kept]:
        notes.append(f"No room for {', '.join(left_out)}; widen the terminal or use --format csv.")
    if notes:
        out.print(Text("\n" + "\n".join(map(printable, notes)), style="dim"))


def split_fields(results: Sequence[Result]) -> tuple[dict[str, Cell], list[str]]:
    """The fields on which the cases agree, with their values, and the names of those on which they differ."""
    cases = [result.case.effective() for result in results]
    shared: dict[str, Cell] = {}
    varying = []
    for name in dict.fromkeys(name for case in cases for name in case):
        values = {case[name] for case in cases if name in case}
        if len(values) == 1 and (name in _DEPENDENT or all(name in case for case in cases)):
            shared[name] = values.pop()
        else:
            varying.append(name)
    return shared, varying


def _without_engine_settings(results: Sequence[Result], varying: list[str]) -> tuple[list[str], list[str]]:
    """Trainers differ in a dozen defaults. Those go in a line for each engine, and the other fields stay columns."""
    if "engine" not in varying or any(result.case.kind != "train" for result in results):
        return varying, []
    cases = [result.case.effective() for result in results]
    examples = {case["engine"]: case for case in cases}
    moved = [
        name
        for name in varying
        if name not in _ALWAYS_COLUMNS and all(case.get(name) == examples[case["engine"]].get(name) for case in cases)
    ]
    lines = [
        f"{engine}: {describe({name: case[name] for name in moved if name in case})}"
        for engine, case in examples.items()
    ]
    return [name for name in varying if name not in moved], lines if moved else []


def describe(fields: Row) -> str:
    return " ".join(f"{name}={as_typed(value)}" for name, value in fields.items())


def as_typed(value: Cell) -> str:
    """A field's value as one would type it, exactly: 2e9, 0.05, true."""
    if isinstance(value, bool | str) or value is None:
        return shown("", value)
    short = f"{value:g}".replace("e+0", "e").replace("e+", "e")
    return short if float(short) == value else str(value)


def heading(metric: str) -> str:
    return _HEADINGS.get(metric, metric.removesuffix("_ms").removesuffix("_us"))


def _row(result: Result, varying: Sequence[str], metrics: Sequence[str]) -> dict[str, Cell]:
    fields = result.case.effective()
    row: dict[str, Cell] = {name: as_typed(fields[name]) for name in varying if name in fields}
    for metric in metrics:
        if metric in result.metrics:
            text = quantity(metric, result.metrics[metric])
            row[heading(metric)] = f"({text})" if _is_hypothetical(result) and "memory" not in metric else text
    if bounds := next(filter(None, map(result.interval, TIMINGS)), None):
        row["90%"] = f"±{(bounds[1] / bounds[0]) ** 0.5 - 1:.0%}"
    if result.fits is not None:
        row["fits"] = "yes" if result.fits else "no"
    if result.status != "ok" and not _is_hypothetical(result):
        row["status"] = result.status
    return row


def _is_hypothetical(result: Result) -> bool:
    return result.source == "predicted" and result.status == "oom"


def _notes(results: Sequence[Result]) -> list[str]:
    notes = [
        f"row {n}: {result.message}" for n, result in enumerate(results, 1) if result.status in ("error", "failed")
    ]
    if any(map(_is_hypothetical, results)):
        notes.append("Figures in brackets are hypothetical: the case does not fit.")
    return notes + [f"Rests on: {basis}" for basis in dict.fromkeys(result.basis for result in results) if basis]
