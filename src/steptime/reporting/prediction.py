"""Predictions, laid out to be read at a glance."""

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from steptime.prediction.explain import Explanation, TimePart
from steptime.reporting.results import as_typed, describe, write_results
from steptime.reporting.tables import Format, Row, console, write_rows
from steptime.reporting.text import printable
from steptime.reporting.units import count, duration, quantity, size
from steptime.spec.result import Cell, Result

Remedies = Sequence[tuple[Mapping[str, Cell], Result]]

_LABELS = {
    "time_us": "Time",
    "step_ms": "Step time",
    "generation_ms": "  generating",
    "ttft_ms": "First token",
    "ttft_p50_ms": "  median",
    "ttft_p99_ms": "  99th percentile",
    "tpot_ms": "Each later token",
    "tpot_p50_ms": "  median",
    "tpot_p99_ms": "  99th percentile",
    "total_ms": "Total time",
    "total_p99_ms": "  99th percentile",
    "tokens_per_s": "Tokens/s",
    "requests_per_s": "Requests/s",
    "max_requests_per_s": "  at most",
    "cost_per_million_tokens": "A million tokens",
    "gbps": "GB/s",
    "gflops": "GFLOP/s",
    "mfu": "MFU",
    "hours": "Job time",
    "cost": "Cost",
    "kv_tokens": "KV cache tokens",
    "max_concurrency": "Max concurrency",
    "host_memory_bytes": "Host RAM a node",
    "loading_host_memory_bytes": "Host RAM to load",
}
_BAR_WIDTH = 24
# Smaller parts of the time are summed into one line.
_LEAST_SHARE = 0.01


def write_answers(
    results: Sequence[Result],
    format: Format,
    explanations: Sequence[Explanation],
    remedies: Remedies | None,
    *,
    breakdown: bool,
) -> None:
    """A lone answer in a terminal is laid out in full, and needs its explanation.

    `remedies` are for a lone answer, and None where none were sought.
    """
    if format in (Format.CSV, Format.JSON):
        rows = [result.row() for result in results]
        for row, explanation in zip(rows, explanations, strict=False):
            row.update(_explanation_cells(explanation))
        if remedies:
            rows[0]["message"] = (
                f"{results[0].message}. It would fit with {' or '.join(_as_flags(change) for change, _ in remedies)}"
            )
        write_rows(rows, format)
        return
    if format is Format.TABLE and len(results) == 1:
        _write_prediction(results[0], explanations[0])
    else:
        write_results(results, format)
    if len(results) == 1 and results[0].fits is False and remedies is not None:
        _write_remedies(remedies, format)
    for number, explanation in enumerate(explanations if breakdown else (), 1):
        print()
        _write_time_parts(explanation, f"Time of row {number}" if len(results) > 1 else "Where the time goes", format)


def _write_prediction(result: Result, explanation: Explanation) -> None:
    out, fields = console(), result.case.effective()
    given = {name: value for name, value in fields.items() if name in result.case.model_fields_set}
    out.print(_title(result))
    if rest := {name: value for name, value in given.items() if name not in ("kind", "model", "op", "device")}:
        out.print(Text(printable(describe(rest))))
    out.print()
    out.print(_figures(result))
    if result.case.kind != "op" or not result.fits:
        out.print()
        _write_memory(out, result, explanation)
    notes = Table.grid(padding=(0, 2))
    notes.add_column(no_wrap=True)
    notes.add_column(overflow="fold")
    defaults = describe({name: value for name, value in fields.items() if name not in given and name != "kind"})
    notes.add_row("Assumed", Text(printable(" ".join((f"{defaults}." * bool(defaults), *explanation.assumptions)))))
    notes.add_row("Rests on", Text(printable(result.basis)))
    out.print()
    out.print(notes, style="dim")


def write_other_engines(results: Sequence[Result]) -> None:
    """Follows an answer for which no engine was named. `results` are for the same job under other engines."""
    print("\nThis is for a bare transformers loop. Name your tool with --engine.")
    rows = [
        {
            "The same job with": f"--engine {result.case.effective()['engine']}",
            "memory": size(result.metrics["reserved_memory_bytes"]),
            "fits": "yes" if result.fits else "no",
            "tokens/s": result.tokens_per_s,
        }
        for result in results
    ]
    if rows:
        write_rows(rows, Format.TABLE)


def _write_remedies(remedies: Remedies, format: Format) -> None:
    if not remedies:
        print("\nNo change of settings that steptime tried makes it fit.")
        return
    rows = [
        {
            "It would fit with": _as_flags(changes),
            "memory": size(result.metrics["reserved_memory_bytes"]),
            "tokens/s": result.tokens_per_s,
        }
        for changes, result in remedies
    ]
    print()
    write_rows(rows, format)


def _as_flags(changes: Mapping[str, Cell]) -> str:
    flags = (f"--{name.replace('_', '-')} {as_typed(value)}" for name, value in changes.items() if value is not None)
    return " ".join(flag.removesuffix(" true") for flag in flags)


def _write_time_parts(explanation: Explanation, title: str, format: Format) -> None:
    total_us = sum(part.time_us for part in explanation.time)

    def row(label: str, parts: Sequence[TimePart], *, bounded: bool) -> Row:
        time_us, bounds = sum(part.time_us for part in parts), _sums(parts, "bound")
        return {
            title: label,
            "time": duration(time_us / 1e6),
            "share": f"{time_us / total_us:.1%}",
            "bound by": next(iter(bounds)) if bounded else "",
            "": _bar(time_us / total_us).plain if bounded else "",
        }

    rows = []
    for group in ("operators", "communication", "host"):
        parts = [part for part in explanation.time if part.group == group]
        large = [role for role, time_us in _sums(parts, "role").items() if time_us >= _LEAST_SHARE * total_us]
        rest = [part for part in parts if part.role not in large]
        rows += [row(group, parts, bounded=False)] if parts else []
        rows += [row(f"  {role}", [part for part in parts if part.role == role], bounded=True) for role in large]
        rows += [row("  the rest", rest, bounded=False)] if large and rest else []
    write_rows(rows, format)
    stages = _sums(explanation.time, "stage")
    console().print("\nBy stage: " + ", ".join(f"{name} {time_us / total_us:.0%}" for name, time_us in stages.items()))


def _sums(parts: Sequence[TimePart], field: str) -> dict[str, float]:
    """Time for each value of `field`, the largest first."""
    sums: dict[str, float] = defaultdict(float)
    for part in parts:
        sums[getattr(part, field)] += part.time_us
    return dict(sorted(sums.items(), key=lambda item: -item[1]))


def _explanation_cells(explanation: Explanation) -> Row:
    """The breakdown as extra columns of a CSV or JSON row."""
    cells: dict[str, float] = defaultdict(float)
    for part in explanation.time:
        cells[f"explain_{part.group}_us"] += part.time_us
        if part.group != "host":
            cells[f"explain_{part.group}_{part.role}_us"] += part.time_us
    for name, size_bytes in (explanation.memory | explanation.overhead).items():
        cells[f"explain_{name.replace(' ', '_')}_bytes"] = round(size_bytes)
    return cells


def _title(result: Result) -> Text:
    fields = result.case.effective()
    subject = printable(str(fields.get("model") or fields.get("op") or fields["name"]))
    params = f" ({count(result.params)} parameters)" if result.params else ""
    gpus = f"{result.case.gpus} x " * (result.case.gpus > 1)
    return Text.assemble((subject, "bold"), params, " on ", (f"{gpus}{printable(str(fields['device']))}", "bold"))


def _figures(result: Result) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim", padding=(0, 2))
    table.add_column("")
    table.add_column("if it fitted" if result.fits is False else "predicted", justify="right", style="bold")
    table.add_column("90% interval", style="dim")
    for metric, label in _LABELS.items():
        if metric in result.metrics:
            bounds = result.interval(metric) or ()
            table.add_row(
                label,
                quantity(metric, result.metrics[metric]),
                " to ".join(quantity(metric, bound) for bound in bounds),
            )
    return table


def _write_memory(out: Console, result: Result, explanation: Explanation) -> None:
    reserved, capacity = result.metrics["reserved_memory_bytes"], explanation.capacity_bytes
    word, colour = {True: ("Fits", "green"), False: ("Does not fit", "red"), None: ("Fit undecided", "yellow")}[
        result.fits
    ]
    if result.fits is False:
        detail = result.message
    else:
        detail = f"{size(reserved)} of {size(capacity)} on each GPU, at its peak {explanation.moment}"
    if (bounds := result.interval("reserved_memory_bytes")) and bounds[0] < bounds[1]:
        detail += f"; {size(bounds[0])} to {size(bounds[1])} with what is not modelled"
    out.print(Text.assemble((word, f"bold {colour}"), f": {printable(detail)}"))
    table = Table.grid(padding=(0, 2))
    table.add_column()
    table.add_column(justify="right")
    table.add_column()
    for part, size_bytes in (explanation.memory | explanation.overhead).items():
        table.add_row(f"  {part.replace('kv_', 'KV ')}", size(size_bytes), _bar(size_bytes / max(capacity, reserved)))
    out.print(table)


def _bar(share: float) -> Text:
    halves = round(2 * _BAR_WIDTH * share)
    if not (sys.stdout.encoding or "").lower().startswith("utf"):
        return Text("#" * (halves // 2), style="cyan")
    return Text("━" * (halves // 2) + "╸" * (halves % 2), style="cyan")
