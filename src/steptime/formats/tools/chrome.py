"""Chrome traces written by torch.profiler. Their times are microseconds, whatever `displayTimeUnit` says."""

import math
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import Any

from steptime.formats.chrome_timeline import KERNEL_CATEGORIES, OPERATOR_CATEGORIES
from steptime.formats.importing import Importing
from steptime.formats.launch import ProfiledLaunch, launch_result
from steptime.formats.table import Row, Table
from steptime.spec.errors import SteptimeError
from steptime.spec.result import Result

NAME = "PyTorch Chrome trace"

_KEYS_READ = ("name", "dur", "block", "grid", "registers per thread", "registers_per_thread", "device")


def recognises(columns: Collection[str]) -> bool:
    return "traceevents" in columns or ("ph" in columns and "ts" in columns)


def read(table: Table, importing: Importing) -> Iterator[Result]:
    devices = _device_names(table)
    return importing.each(_launch_rows(table, importing), lambda row: launch_result(_launch(row, devices), importing))


def _events(table: Table) -> Iterator[Any]:
    for row in table:
        events = row.cells.get("traceevents", [row.cells])
        if isinstance(events, Iterable):
            yield from events


def _launch_rows(table: Table, importing: Importing) -> Iterator[Row]:
    table.counted_in = "event"
    on_device = False
    for number, event in _complete_events(table, KERNEL_CATEGORIES):
        on_device = True
        yield _row(table, number, event)
    if not on_device:
        importing.note("the trace has no kernels, so its outermost CPU operators were read")
        outermost = _outermost(_complete_events(table, OPERATOR_CATEGORIES))
        if not outermost:
            raise SteptimeError(f"{table.path} holds no kernel or operator; record it with torch.profiler")
        yield from (_row(table, *item) for item in _complete_events(table, OPERATOR_CATEGORIES) if item[0] in outermost)


def _complete_events(table: Table, categories: tuple[str, ...]) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, event in enumerate(_events(table), 1):
        if isinstance(event, dict) and event.get("ph") == "X" and str(event.get("cat")).lower() in categories:
            yield number, event


def _outermost(events: Iterable[tuple[int, dict[str, Any]]]) -> set[int]:
    """The events that lie inside no other on their thread. An aten::mm is already in its aten::linear."""
    spans = sorted(
        (f"{event.get('pid')}/{event.get('tid')}", event["ts"], -event["dur"], number)
        for number, event in events
        if all(type(event.get(key)) in (int, float) and abs(event[key]) < 1e30 for key in ("ts", "dur"))
    )
    outermost, open_thread, open_until = set(), None, 0.0
    for thread, start, minus_duration, number in spans:
        # The midpoint is safe from the rounding that can push a child's edge past its parent's.
        if thread != open_thread or start - minus_duration / 2 > open_until:
            outermost.add(number)
            open_thread, open_until = thread, start - minus_duration
    return outermost


def _row(table: Table, number: int, event: dict[str, Any]) -> Row:
    arguments = event.get("args")
    values = (arguments if isinstance(arguments, dict) else {}) | event
    return table.nested({key: values[key] for key in _KEYS_READ if key in values}, number)


def _launch(row: Row, devices: dict[str | None, str | None]) -> ProfiledLaunch:
    row.require("name", "dur")
    return ProfiledLaunch(
        name=row.text("name") or "",
        time_us=row.number("dur", "us") or 0.0,
        block_size=_volume(row.numbers("block")),
        grid_size=_volume(row.numbers("grid")),
        registers=row.whole("registers_per_thread"),
        device=devices.get(row.text("device")) if "device" in row.cells else None,
    )


def _device_names(table: Table) -> dict[str | None, str | None]:
    devices = (device for row in islice(table, 1) for device in row.objects("deviceproperties"))
    return {device.text("id"): device.text("name") for device in devices if not device.fault}


def _volume(dimensions: list[float]) -> int | None:
    return math.prod(map(int, dimensions)) if 0 < len(dimensions) <= 3 else None
