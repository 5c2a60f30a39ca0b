"""Prints traces: summed by role, family and stage, or one row for each kernel."""

from collections.abc import Sequence
from typing import Literal

from steptime.measurement.trace.records import Trace, TraceTotal
from steptime.reporting.settings import described
from steptime.reporting.tables import Format, write_rows, write_view
from steptime.reporting.units import duration, number, quantity
from steptime.reporting.view import Block, Grid, Headline, Notes, Row
from steptime.spec.result import Cell

#: Kernel names run to hundreds of characters of template arguments. CSV and JSON hold them whole.
_NAME_WIDTH = 22


def write_traces(traces: Sequence[Trace], format: Format, view: Literal["summary", "kernels"] | None = None) -> None:
    """By default people get the summary, and CSV and JSON get the kernels."""
    if format.is_for_programs:
        rows = [row for trace in traces for row in (_summary_rows(trace) if view == "summary" else trace.rows())]
        write_rows(rows, format)
        return
    write_view([block for trace in traces for block in trace_view(trace, by_kernel=view == "kernels")], format)


def trace_view(trace: Trace, *, by_kernel: bool = False) -> list[Block]:
    tables = [_kernel_table(trace)] if by_kernel else _summary_tables(trace.totals)
    return [_headline(trace), *map(Grid, tables), Notes(trace.notes)]


def _headline(trace: Trace) -> Headline:
    what = f"This is {described(trace.case.effective())}."
    families = [total for total in trace.totals if total.by == "family" and total.time_us]
    if not families:
        return Headline("No kernel was recorded.", "bad", [what])
    largest = max(families, key=lambda total: total.time_us)
    share = f"{duration(largest.time_us / 1e6)}, or {quantity('roofline_share', largest.share)}"
    return Headline(f"The most time goes to {largest.family or largest.role}: {share}.", remarks=[what])


def _summary_rows(trace: Trace) -> list[Row]:
    return [trace.case.effective() | total._asdict() for total in trace.totals]


def _summary_tables(totals: Sequence[TraceTotal]) -> list[list[Row]]:
    roles, families, stages = ([total for total in totals if total.by == by] for by in ("role", "family", "stage"))
    tables = []
    for stage in dict.fromkeys(total.stage for total in roles):
        heading, parts = f"{stage} role" if stage else "role", [total for total in roles if total.stage == stage]
        rows: list[Row] = [
            {heading: part.role or "(no role)", "family": part.family, **_figures(part)} for part in parts
        ]
        tables.append([*rows, {heading: "total", **_figures(_sum(parts))}])
    tables.append([{"family": total.family or total.role, **_figures(total)} for total in families])
    tables.append([{"stage": total.stage, **_figures(total)} for total in stages])
    return tables


def _sum(parts: Sequence[TraceTotal]) -> TraceTotal:
    return parts[0]._replace(
        calls=sum(part.calls for part in parts),
        time_us=sum(part.time_us for part in parts),
        share=sum(part.share for part in parts),
        roofline_share=None,
        predicted_us=sum(part.predicted_us or 0 for part in parts) or None,
    )


def _figures(total: TraceTotal) -> dict[str, Cell]:
    # A role that only the prediction has was not measured at zero, but never seen.
    seen = total.calls or total.time_us
    return {
        "calls": number(round(total.calls)) if total.calls else None,
        "time": duration(total.time_us / 1e6) if seen else None,
        "share": quantity("roofline_share", total.share) if seen else None,
        "roofline": quantity("roofline_share", total.roofline_share) if total.roofline_share else None,
        "predicted": duration(total.predicted_us / 1e6) if total.predicted_us else None,
    }


def _kernel_table(trace: Trace) -> list[Row]:
    return [
        {
            "stage": kernel.stage,
            "role": kernel.role,
            "kernel": _shortened(kernel.launch.name),
            "shape": _shape(row),
            "time": duration(kernel.launch.time_us / 1e6),
        }
        for kernel, row in zip(trace.kernels, trace.rows(), strict=True)
    ]


def _shortened(name: str) -> str:
    name = name.removeprefix("void ").partition("<")[0].rpartition("::")[2]
    return name if len(name) <= _NAME_WIDTH else name[: _NAME_WIDTH - 1] + "…"


def _shape(row: Row) -> str:
    sizes = ("M", "N", "K") if row["M"] else ("n_heads", "seq", "kv_len", "head_dim") if row["n_heads"] else ("numel",)
    return "x".join(str(row[size]) for size in sizes if row[size])
