"""Reads the cases of a steptime table. Metric cells are never looked at."""

from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from steptime.formats import columns
from steptime.formats.field_cells import FIELD_TYPES, locate, read_field
from steptime.formats.lists import ListCheck
from steptime.formats.setting_columns import apply_settings, is_setting
from steptime.formats.table import Row, Table
from steptime.formats.table_file import read_tables
from steptime.spec.case import CASE_TYPES, FIELD_NAMES, Case
from steptime.spec.errors import SteptimeError, either
from steptime.spec.fields import parse_case
from steptime.spec.paths import PathLike
from steptime.spec.result import Cell

_NAMED_KINDS = ("kernel", "custom")
# A case takes 3 kB, so many more would crowd the processor's cache and slow every row.
_CACHED_CASES = 256
_CACHED_VALUES = 4096
_TEXT_OR_EMPTY = frozenset((str, type(None)))


class CaseRow(NamedTuple):
    line: int
    #: The row's fields and tags as they were written, without the empty ones.
    cells: dict[str, Cell]
    #: None when the row is bad. Then `error` says why.
    case: Case | None
    error: str | None


def read_cases(path: PathLike, on_note: Callable[[str], object] | None = None) -> Iterator[CaseRow]:
    """One item for each row of the table, in order. A fault of the whole file raises `SteptimeError`.

    `on_note` is told of columns that are neither fields nor metrics; the user should hear of them.
    """
    tables = read_tables(
        Path(path), columns.header_score, "A table of cases has columns such as kind, model and device"
    )
    tags = dict.fromkeys(tag for table in tables for tag in columns.check_spelling(table))
    if on_note and (note := columns.tags_note(list(tags))):
        on_note(f"{path}: {note}")
    return chain.from_iterable(_case_rows(table, tags) for table in tables)


def _case_rows(table: Table, tags: Collection[str]) -> Iterator[CaseRow]:
    shown = [column for column in table.columns if column in FIELD_NAMES or column in tags]
    reader = CaseReader(table, {}, set())
    lists = ListCheck(table, [column for column in table.columns if FIELD_TYPES.get(column, set()) & {int, float}])
    for row in table:
        cells: dict[str, Cell] = {
            column: cell for column in shown if isinstance(cell := row.cells.get(column), str | int | float)
        }
        try:
            if row.fault:
                raise SteptimeError(row.fault)
            lists.check(row)
            case = reader.read(row)[0]
        except SteptimeError as error:
            yield CaseRow(row.line, cells, None, str(error))
        else:
            yield CaseRow(row.line, cells, case, None)


class CaseReader:
    """Turns the rows of one table into cases. `defaults` fill the fields that a row leaves empty.

    The names of the defaults that some case took are added to `defaults_used`.
    """

    def __init__(self, table: Table, defaults: Mapping[str, Any], defaults_used: set[str]) -> None:
        self._columns = [column for column in table.columns if column in FIELD_NAMES or is_setting(column)]
        self._folder = table.path.parent if table.path.is_file() else Path()
        self._defaults = defaults
        self._defaults_used = defaults_used
        # A table repeats few values in each column, and often whole cases.
        self._values: dict[str, dict[str, Any]] = {column: {} for column in self._columns}
        self._cases: dict[tuple[Any, ...], tuple[Case, list[str]]] = {}

    def read(self, row: Row, as_stored: bool = False) -> tuple[Case, list[str]]:
        """The row's case, and those of its columns that are named like fields but are tags for this kind of case.

        With `as_stored`, the row is a result that steptime wrote, so a tag such as `tp` stays the tag that it was.
        """
        cells = tuple(map(row.cells.get, self._columns))
        if not _TEXT_OR_EMPTY.issuperset(map(type, cells)):
            cells = tuple(map(row.text, self._columns))
        key = (as_stored, "source" in row.cells, cells)
        if (known := self._cases.get(key)) is None:
            if len(self._cases) > _CACHED_CASES:
                self._cases.clear()
            texts = {name: text for name, text in zip(self._columns, cells, strict=True) if text is not None}
            known = self._cases[key] = self._build(row, texts, as_stored)
        return known

    def _build(self, row: Row, texts: dict[str, str], as_stored: bool) -> tuple[Case, list[str]]:
        kind = self._value(row, "kind", texts["kind"]) if "kind" in texts else self._defaults.get("kind")
        kind = kind or _evident_kind((texts.keys() & FIELD_NAMES) | self._defaults.keys())
        if kind is None:
            raise SteptimeError(
                f"kind is missing: it should be {either(CASE_TYPES)}. A name will do, for tracking only"
            )
        own = _FIELDS_OF.get(str(kind), FIELD_NAMES)
        tags: list[str] = []
        settings: list[str] = []
        if not own.issuperset(texts):
            others = [name for name in texts if name not in own]
            # steptime's own output, which names its source, holds whatever tags its results had.
            if "source" in row.cells or kind in _NAMED_KINDS:
                tags = [name for name in others if name in FIELD_NAMES]
            elif "trace" in others:
                # Outside serving, a trace is a profiler's file, and changes nothing.
                tags = ["trace"]
            # An operator's shape, or a name, says all about its case.
            if "model" in own and not as_stored:
                settings = list(filter(is_setting, others))
            texts = {name: texts[name] for name in texts if name in FIELD_NAMES and name not in (*tags, *settings)}
        fields = {
            name: value
            for name, text in texts.items()
            if (value := self._values[name].get(text) or self._value(row, name, text)) is not None
        }
        if self._defaults:
            taken = {name: value for name, value in self._defaults.items() if name in own and name not in fields}
            self._defaults_used.update(taken)
            fields |= taken
        fields["kind"] = kind
        if settings:
            apply_settings(row, settings, fields, own)
        return (CASE_TYPES[kind](**fields) if kind in CASE_TYPES else parse_case(fields)), tags

    def _value(self, row: Row, name: str, text: str) -> Any:
        known = self._values[name]
        if text not in known:
            if len(known) > _CACHED_VALUES:
                known.clear()
            known[text] = locate(self._folder, name, read_field(row, name))
        return known[text]


def _evident_kind(fields: set[str]) -> str | None:
    """The kind of a row that names none, where its fields allow only one."""
    if "op" in fields:
        return "op"
    kinds = [kind for kind in ("train", "generate") if "model" in fields and fields <= _FIELDS_OF[kind]]
    if len(kinds) == 1:
        return kinds[0]
    if not kinds and "model" in fields and fields <= _FIELDS_OF["serve"]:
        return "serve"
    return "custom" if "name" in fields else None


_FIELDS_OF = {kind: frozenset(case_type.model_fields) for kind, case_type in CASE_TYPES.items()}
# Beside a benchmark's name, memory_gb is what it used, and not the size of its device.
_FIELDS_OF |= {kind: _FIELDS_OF[kind] - {"memory_gb"} for kind in _NAMED_KINDS}
