"""steptime's own tables of results: reads them, and makes the rows that `export` writes."""

import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, cast, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from steptime.formats import cells, columns
from steptime.formats.cases import CaseReader
from steptime.formats.importing import Importing, present
from steptime.formats.table import Row, Table, typed
from steptime.spec.errors import SteptimeError, either
from steptime.spec.metrics import INTERVAL_SUFFIXES, METRICS, TIMINGS, base_metric
from steptime.spec.result import PROVENANCE, Cell, Result, Source, Status

NAME = "steptime table"

_OUT_OF_MEMORY = frozenset(("oom", "out of memory", "cuda oom", "cuda out of memory"))
_STATUS_WORDS: dict[str, Status] = {
    **{status: status for status in get_args(Status)},
    **dict.fromkeys(_OUT_OF_MEMORY, "oom"),
    **dict.fromkeys(("pass", "passed", "success"), "ok"),
    "fail": "failed",
}
_SOURCES = get_args(Source)
_BYTE_METRICS = frozenset(name for name, metric in METRICS.items() if metric.unit == "bytes")
_TEXTS = ("message", "basis", "run", "commit")


class Details(BaseModel):
    """The `details` column: what a flat row cannot hold, or could not hold exactly."""

    model_config = ConfigDict(extra="forbid", defer_build=True, strict=True)

    samples: dict[str, list[float]] = {}
    warnings: list[str] = []
    metrics: dict[str, float] = {}
    versions: dict[str, str] = {}
    tags: dict[str, Cell] = {}
    #: Exact values of text columns.
    text: dict[str, str] = {}


def recognises(columns: Collection[str]) -> bool:
    """Whether steptime wrote the table, whose tags may then look like another tool's columns."""
    return all(name in columns for name in ("kind", "source", "status"))


def read(table: Table, importing: Importing) -> Iterator[Result]:
    tags = columns.check_spelling(table)
    if not any(base_metric(column) or column in ("fits", "status") for column in table.columns):
        raise SteptimeError(f"{table.path} has no metric column, such as {either(TIMINGS)}")
    if "source" not in table.columns and (note := columns.tags_note(tags)):
        importing.note(note)
    return importing.each(table, _ResultReader(table, importing, tags).read)


class _ResultReader:
    def __init__(self, table: Table, importing: Importing, tags: list[str]) -> None:
        self._cases = CaseReader(table, importing.defaults, importing.used)
        self._note = importing.note
        self._tags = tags
        self._sums: dict[str, float] = defaultdict(float)
        self._units = {column: METRICS[metric].unit for column in table.columns if (metric := base_metric(column))}
        self._has_bytes = not _BYTE_METRICS.isdisjoint(table.columns)
        self._libraries = [column for column in table.columns if columns.is_version(column)]
        self._signs_of_prediction = {"basis", *(name for name in self._units if name.endswith(INTERVAL_SUFFIXES))}

    def read(self, row: Row) -> Result:
        details = _read_details(row) if "details" in row.cells else None
        if details:
            row.cells.update(details.text)
        is_own_output = "source" in row.cells and row.keyword("source") in _SOURCES
        case, field_tags = self._cases.read(row, is_own_output)
        if field_tags and "source" not in row.cells and case.kind in ("custom", "kernel"):
            self._note(f"kept as tags, since a {case.kind} case is known by its name alone: {', '.join(field_tags)}")
        metrics, ran_out = self._metrics(row)
        if self._has_bytes and not is_own_output:
            _check_bytes(row, metrics)
        result = Result(case, "imported", metrics=metrics)
        if field_tags or self._tags:
            result.tags = present({name: _tag(row, name) for name in (*field_tags, *self._tags)})
        if self._libraries:
            versions = {name.removesuffix(columns.VERSION_SUFFIX): row.text(name) for name in self._libraries}
            result.versions = present(versions)
        if ran_out or not PROVENANCE.isdisjoint(row.cells):
            _read_provenance(row, result, ran_out)
        # Even with its source column cut away, a prediction must not pass for a measurement.
        if not is_own_output and not self._signs_of_prediction.isdisjoint(row.cells):
            result.source = "predicted"
        if case.kind == "custom" and "source" in row.cells:
            _claim_own_metrics(row, result)
        elif case.kind == "custom":
            self._refuse_total(result)
        if details:
            result.samples, result.warnings = details.samples, tuple(details.warnings) or result.warnings
            result.metrics |= details.metrics
            result.versions |= details.versions
            result.tags |= details.tags
        return result

    def _refuse_total(self, result: Result) -> None:
        """A spreadsheet's last row would pass for a benchmark called Total."""
        is_sum = (math.isclose(value, self._sums[name], rel_tol=1e-3) for name, value in result.metrics.items())
        if cells.is_total(result.case.name or "") and any(is_sum):
            raise SteptimeError("it is the total of the rows above")
        for name, value in result.metrics.items():
            self._sums[name] += value if 0 < value < math.inf else 0

    def _metrics(self, row: Row) -> tuple[dict[str, float], bool]:
        """The row's metrics, and whether one of their cells says OOM."""
        metrics, ran_out = {}, False
        for column, unit in self._units.items():
            try:
                if (value := row.number(column, unit, whole=unit in ("bytes", "count"))) is not None:
                    metrics[column] = value
            except SteptimeError:
                if (word := row.keyword(column)) in _OUT_OF_MEMORY:
                    ran_out = True
                elif word != "none":
                    raise
        # pandas fills the metrics of other kinds with NaN. A row with nothing else is left to be refused.
        numbers = {name: value for name, value in metrics.items() if not math.isnan(value)}
        return numbers if numbers or ran_out or "status" in row.cells or "fits" in row.cells else metrics, ran_out


def _check_bytes(row: Row, metrics: dict[str, float]) -> None:
    """A large figure with a fraction may be a mean of bytes. A small one is in GB or MB."""
    for name in _BYTE_METRICS.intersection(metrics):
        has_unit = str(row.cells[name])[-1].isalpha()
        if 0 < metrics[name] < 2**20 and not metrics[name].is_integer() and not has_unit:
            raise SteptimeError(f"{name} is {metrics[name]:g}, which is not bytes; add its unit, such as GB or GiB")


def _read_provenance(row: Row, result: Result, ran_out: bool) -> None:
    result.fits = None if row.keyword("fits") == "undecided" else row.flag("fits")
    if word := row.keyword("status"):
        if word not in _STATUS_WORDS:
            raise SteptimeError(f"status cannot be {word!r}: it should be {either(get_args(Status))}")
        result.status = _STATUS_WORDS[word]
    elif result.fits is False:
        result.status = "oom"
    source = row.keyword("source")
    if ran_out or (result.status == "oom" and source not in _SOURCES):
        result.status, result.fits = "oom", False
    if source in _SOURCES:
        result.source = cast(Source, source)
    elif source:
        result.tags["origin"] = row.text("source")
    result.message, result.basis = row.text("message") or "", row.text("basis") or ""
    result.warnings = (warning,) if (warning := row.text("warnings")) else ()
    result.run, result.commit, result.timestamp = row.text("run"), row.text("commit"), row.timestamp("timestamp")


def _claim_own_metrics(row: Row, result: Result) -> None:
    """A custom case may have metrics of its own. `Result.row()` puts them between status and source, and tags after."""
    order = list(row.cells)
    for name in order[order.index("status") : order.index("source")] if "status" in order else ():
        if type(result.tags.get(name)) in (int, float):
            result.metrics[name] = cast(float, result.tags.pop(name))


def _tag(row: Row, name: str) -> Cell:
    if name == "held_out":
        return row.flag(name)
    value = row.cells.get(name)
    if isinstance(value, list | dict):
        raise SteptimeError(f"{name} holds a list or an object, where one value belongs")
    return row.value(name)


def _read_details(row: Row) -> Details | None:
    if (text := row.text("details")) is None:
        return None
    if not text.startswith("{"):
        raise SteptimeError("the column details is kept for what `steptime export` writes; rename yours")
    try:
        return Details.model_validate_json(text)
    except ValidationError as error:
        raise SteptimeError(f"details is not as `steptime export` wrote it: {error.errors()[0]['msg']}") from None


def export_row(result: Result) -> dict[str, Cell]:
    """`result.row()`, with a `details` cell if any of the result would otherwise not read back the same."""
    tag_columns = {name: value for name, value in result.tags.items() if _is_tag_column(name, value)}
    metrics = {name: value for name, value in result.metrics.items() if base_metric(name)}
    versions = {name: text for name, text in result.versions.items() if _is_version_column(name)}
    row = replace(result, metrics=metrics, versions=versions, tags=tag_columns).row()
    texts = {name: row.get(name) for name in (*_TEXTS, "name", "host", "warnings")}
    details: dict[str, Any] = {
        "samples": result.samples,
        "warnings": result.warnings if len(result.warnings) > 1 or "" in result.warnings else (),
        "metrics": {name: value for name, value in result.metrics.items() if name not in metrics},
        "versions": {
            name: text for name, text in result.versions.items() if name not in versions or not _survives(text)
        },
        "tags": {
            name: value for name, value in result.tags.items() if name not in tag_columns or not _keeps_type(value)
        },
        "text": {name: text for name, text in texts.items() if isinstance(text, str) and not _survives(text)},
    }
    if details := {name: value for name, value in details.items() if value}:
        row["details"] = json.dumps(details, separators=(",", ":"))
    return row


def _is_version_column(library: str) -> bool:
    is_plain = library != "" and cells.column_name(library) == library
    return is_plain and columns.is_version(library + columns.VERSION_SUFFIX)


def _is_tag_column(name: str, value: Cell) -> bool:
    if name == "held_out":
        return isinstance(value, bool)
    is_plain = name != "" and cells.column_name(name) == name and columns.is_tag(name)
    return is_plain and not columns.near_miss(name, ("source", "status"))


def _survives(text: str) -> bool:
    return text not in cells.EMPTY and text.isprintable() and cells.unguard(text) == text


def _keeps_type(value: Cell) -> bool:
    if isinstance(value, str):
        return _survives(value) and typed(value) == value
    return value is not None and typed(str(value)) == value
