"""Nsight Compute's CSV: the long page, with a row for each metric, and the raw page, with a row for each launch."""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from steptime.formats.cells import column_name
from steptime.formats.importing import Importing
from steptime.formats.launch import ProfiledLaunch, launch_result
from steptime.formats.table import Row, Table
from steptime.formats.table_file import read_tables
from steptime.spec.errors import SteptimeError
from steptime.spec.result import Result

NAME = "Nsight Compute CSV"

# Each quantity by its metric's name, then by the label that a section gives it.
_DURATION = ("gpu__time_duration.sum", "gpu__time_duration.avg", "duration")
_REGISTERS = ("launch__registers_per_thread", "registers_per_thread")
_DRAM_TOTAL = "dram__bytes.sum"
_DRAM_PARTS = ("dram__bytes_read.sum", "dram__bytes_write.sum")
_DEVICE = "device__attribute_display_name"
_WANTED = frozenset((*_DURATION, *_REGISTERS, _DRAM_TOTAL, *_DRAM_PARTS, _DEVICE))
_UNIT = "unit of "
_DIMENSIONS = re.compile(r"\((\d{1,10}), ?(\d{1,10}), ?(\d{1,10})\)")


def recognises(columns: Collection[str]) -> bool:
    return "kernel_name" in columns and "id" in columns and ("metric_value" in columns or "process_id" in columns)


def read(table: Table, importing: Importing) -> Iterator[Result]:
    return importing.each(_launch_rows(table), lambda row: launch_result(_launch(row), importing))


def read_launches(path: Path) -> list[ProfiledLaunch]:
    """Every launch in the file, in order. One that cannot be read raises `SteptimeError`."""
    tables = read_tables(path, recognises, "Run ncu with --csv")
    rows = (row for table in tables if recognises(table.columns) for row in _launch_rows(table))
    importing = Importing({})
    launches = list(importing.each(rows, _launch))
    if importing.skipped:
        raise SteptimeError(f"{path}, {importing.skipped[0]}")
    return launches


def _launch_rows(table: Table) -> Iterator[Row]:
    """One row for each launch, with its metrics as columns and their units beside them."""
    # The profiled program's own output may follow the table.
    rows = (row for row in table if not row.fault or "kernel_name" in row.cells)
    return _pivot(rows) if "metric_value" in table.columns else _with_units(rows)


def _with_units(rows: Iterator[Row]) -> Iterator[Row]:
    units: dict[str, object] = {}
    for row in rows:
        if "kernel_name" not in row.cells and "id" not in row.cells:
            units = {_UNIT + metric: row.cells[metric] for metric in _WANTED & row.cells.keys()}
        else:
            row.cells |= units
            yield row


def _pivot(rows: Iterator[Row]) -> Iterator[Row]:
    launch: Row | None = None
    for row in rows:
        # A metric's row ends before the columns that only rules fill.
        if row.fault and not row.short:
            yield row
            continue
        if launch is None or any(row.cells.get(key) != launch.cells.get(key) for key in ("id", "process_id")):
            if launch:
                yield launch
            launch = replace(row, cells=dict(row.cells), fault=None)
        metric = column_name(str(row.cells.get("metric_name")))
        if metric in _WANTED and "metric_value" in row.cells:
            launch.cells[metric] = row.cells["metric_value"]
            launch.cells[_UNIT + metric] = row.cells.get("metric_unit")
    if launch:
        yield launch


def _launch(row: Row) -> ProfiledLaunch:
    row.require("kernel_name")
    time_us = _quantity(row, _DURATION, "us")
    if time_us is None:
        raise SteptimeError("the launch has no duration; collect gpu__time_duration.sum")
    parts = [part for metric in _DRAM_PARTS if (part := _quantity(row, (metric,), "byte")) is not None]
    return ProfiledLaunch(
        name=row.text("kernel_name") or "",
        time_us=time_us,
        block_size=_volume(row.text("block_size")) or row.whole("launch__block_size"),
        grid_size=_volume(row.text("grid_size")) or row.whole("launch__grid_size"),
        registers=next((row.whole(metric) for metric in _REGISTERS if metric in row.cells), None),
        dram_bytes=sum(parts) if len(parts) == len(_DRAM_PARTS) else _quantity(row, (_DRAM_TOTAL,), "byte"),
        device=row.text(_DEVICE),
        nvtx=next((row.text(column) for column in row.cells if "push_per_pop_range" in column), None),
    )


def _quantity(row: Row, metrics: tuple[str, ...], to: str) -> float | None:
    """The first of `metrics` that the launch has. Nsight Compute scales each to a unit of its own choosing."""
    metric = next((metric for metric in metrics if metric in row.cells), None)
    if metric is None:
        return None
    if (unit := row.text(_UNIT + metric)) is None:
        raise SteptimeError(f"{metric} has no unit; keep the units that ncu writes")
    return row.number(metric, unit, to)


def _volume(dimensions: str | None) -> int | None:
    match = _DIMENSIONS.fullmatch(dimensions or "")
    return math.prod(map(int, match.groups())) if match else None
