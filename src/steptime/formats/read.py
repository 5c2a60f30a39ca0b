"""Reads the results in a file of any format that steptime knows."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from steptime.formats import columns, contract
from steptime.formats.cells import keyword
from steptime.formats.field_cells import check_defaults
from steptime.formats.importing import Importing, Skipped
from steptime.formats.table import Table
from steptime.formats.table_file import read_tables
from steptime.formats.tools import (
    agentperfbench,
    aiperf,
    bench_serve,
    chrome,
    cs336,
    guidellm,
    ibm,
    iron,
    llama_bench,
    ncu,
    nsys,
    pytest_benchmark,
    trainer,
    vllm,
)
from steptime.spec.device import load_device
from steptime.spec.errors import SteptimeError
from steptime.spec.other_names import catalogue_name
from steptime.spec.paths import PathLike
from steptime.spec.result import Result
from steptime.store import Store, is_database


class Tool(Protocol):
    """A module of `steptime.formats.tools`."""

    NAME: str

    def recognises(self, columns: Collection[str]) -> bool: ...

    def read(self, table: Table, importing: Importing) -> Iterator[Result]: ...


TOOLS: tuple[Tool, ...] = (
    agentperfbench,
    aiperf,
    bench_serve,
    chrome,
    cs336,
    guidellm,
    ibm,
    iron,
    llama_bench,
    ncu,
    nsys,
    pytest_benchmark,
    trainer,
    vllm,
)
_EXPECTED = "A table needs a name or a case, and a metric such as time_us; `steptime import --help` lists other formats"


@dataclass
class Reading:
    results: list[Result] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    #: What the user should be told, such as the columns that became tags.
    notes: list[str] = field(default_factory=list)
    format: str = ""
    #: Rows read, with the skipped ones. Some formats make one result of several rows, or several of one.
    rows: int = 0
    #: For the skipped rows whose case is known, but whose run gave zero, NaN or nothing.
    broken_runs: list[Result] = field(default_factory=list)
    #: Those of every table in the file, whether or not a row fills them.
    columns: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Imported:
    """What became of one file that was read into a store."""

    format: str
    rows: int
    stored: int
    already_stored: int
    #: The run that holds those of the file's results that named none.
    run: str | None
    skipped: list[Skipped]
    notes: list[str]


def read_results(path: PathLike, defaults: Mapping[str, object] | None = None) -> Reading:
    """The results in a table, another tool's file or a store. `defaults` give the fields that the file lacks.

    Predictions in the file keep `source="predicted"`. A file with no usable row raises `SteptimeError`.
    """
    reading = Reading()
    reading.results.extend(stream_results(Path(path), defaults or {}, reading))
    return reading


def read_runs(path: PathLike) -> Reading:
    """Like `read_results`, but a file whose every run is broken is an outcome and not an error."""
    reading = Reading()
    try:
        reading.results.extend(stream_results(Path(path), {}, reading))
    except SteptimeError:
        if not reading.broken_runs:
            raise
    return reading


def stream_results(path: Path, defaults: Mapping[str, object], reading: Reading) -> Iterator[Result]:
    """Yields the results one by one, so that a large file needs little memory, and then fills in `reading`."""
    importing = Importing(check_defaults(defaults))
    if "device" in importing.defaults:
        importing.defaults["device"] = catalogue_name(importing.defaults["device"])
    if is_database(path):
        reading.format = "steptime store"
        for result in Store(path).results():
            reading.rows += 1
            yield result
        return
    tables = read_tables(path, _header_score, _EXPECTED)
    places: set[tuple[str, str | None]] = set()
    names: dict[str, None] = {}
    formats: dict[str, None] = {}
    for table in tables:
        tool = _tool_of(table)
        try:
            results = tool.read(table, importing)
        except SteptimeError as error:
            if len(tables) == 1:
                raise
            reason = str(error).removeprefix(str(path)).lstrip(": ")
            importing.skipped.append(Skipped(table.header_line, f"this whole table: {reason}", table.counted_in))
            continue
        formats[tool.NAME] = None
        reading.columns.update(table.columns)
        for result in results:
            places.add((result.case.kind, result.case.device))
            if result.case.kind == "custom":
                names[result.case.name or ""] = None
            yield result
    reading.format, reading.rows = " and ".join(formats), importing.rows
    reading.skipped, reading.broken_runs = sorted(importing.skipped), importing.broken_runs
    if not places:
        raise SteptimeError(
            f"{path} has no usable row; {reading.skipped[0]}" if reading.skipped else f"{path} has no rows"
        )
    _note_unknown_devices(places, importing)
    _note_similar_names(names, importing)
    if unused := [name for name in importing.defaults if name not in importing.used]:
        importing.note(f"no use was made of {', '.join(unused)}: the file gives its own, or its cases have none")
    reading.notes = list(importing.notes)


def _tool_of(table: Table) -> Tool:
    if contract.recognises(table.columns):
        return contract
    return next((tool for tool in TOOLS if tool.recognises(table.columns)), contract)


def _header_score(names: Sequence[str]) -> int:
    return 2 * len(names) if any(tool.recognises(names) for tool in TOOLS) else columns.header_score(names)


def _note_similar_names(names: Collection[str], importing: Importing) -> None:
    """A name typed in two ways would split the runs of one benchmark between two cases."""
    spellings: dict[str, str] = {}
    for name in names:
        if (first := spellings.setdefault(keyword(name), name)) != name:
            importing.note(f"{first!r} and {name!r} are kept as different cases; spell them alike if they are one")
            return


def _note_unknown_devices(places: set[tuple[str, str | None]], importing: Importing) -> None:
    for device in sorted({device or "" for kind, device in places if kind not in ("kernel", "custom")})[:10]:
        try:
            load_device(device)
        except SteptimeError as error:
            importing.note(f"some results are only for tracking: {error}")
