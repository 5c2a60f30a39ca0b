"""A table of any origin, and its rows, whose cells are read on demand as the type that is wanted."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from steptime.formats import cells, dates
from steptime.formats.cells import AmbiguousError, DecimalMark
from steptime.spec.errors import SteptimeError
from steptime.spec.result import Cell

# Not 2,000, which could also be a whole 2.
_WHOLE_WITH_COMMAS = re.compile(r"[1-9]\d{0,2}(?!,000$)(,\d{3}){1,5}")
# Which marks a number allows depends only on its shape, and a column has few shapes.
_ANY_DIGIT = str.maketrans("23456789", "11111111")
_MAX_WHOLE = 10**20
_LABELS = ("name", "host", "run", "model", "size", "cc", "message", "warnings")
NOT_AN_OBJECT = "it is not an object"


class AmbiguousCellError(SteptimeError):
    """Refuses a whole file, where another fault in a cell costs only its row."""


class RawRow(NamedTuple):
    line: int
    #: By normalised column name, without the empty ones. Text, or whatever JSON or Parquet held.
    cells: dict[str, Any]
    #: Why the cells cannot be trusted to lie under their columns.
    fault: str | None = None
    #: Whether the fault is only that the row ends early.
    short: bool = False


@dataclass
class Table:
    path: Path
    columns: list[str]
    #: Goes through the rows afresh on each call, so that they need not be held in memory.
    scan: Callable[[], Iterable[RawRow]]
    #: What a row's number counts: lines of text, or the items of a JSON list or a Parquet file.
    counted_in: str = "line"
    #: The marks that are taken as decimal, as in 1.234, and as parting thousands, when no cell settles it.
    usual_decimal: str = "."
    usual_thousands: str = ","
    #: False when no cell can hold a comma, so that a point is always decimal.
    may_hold_commas: bool = True
    #: Tells apart the tables of one file.
    header_line: int = 1
    _date_orders: dict[str, set[dates.Order]] = field(default_factory=dict, init=False, repr=False)

    def __iter__(self) -> Iterator["Row"]:
        return (Row(self, *raw) for raw in self.scan())

    def nested(self, values: Mapping[str, Any], line: int) -> "Row":
        """A row for an object inside a JSON document."""
        return Row(self, line, object_cells(values))

    def decimal_mark(self, column: str, digits: str, whole: bool) -> DecimalMark:
        """Settles a number like 1,234 by the other numbers of its column, then of the table, then by custom."""
        mark: DecimalMark = "." if "." in digits else ","
        other: DecimalMark = "," if mark == "." else "."
        if whole and not digits.endswith("000") and (mark == "," or "." not in self.usual_decimal):
            return other
        in_column, in_table = self._marks_seen.get(column, set()), self._marks_seen.get("", set())
        if len(in_column) == 1:
            return next(iter(in_column))
        # Another column may be text that only looks like numbers, so it never overturns custom for a fraction.
        if in_table == {mark} or (in_table == {other} and (whole or mark not in self.usual_decimal)):
            return next(iter(in_table))
        if not in_column and other not in in_table and mark in self.usual_decimal and not (whole and mark == ","):
            return mark
        if not in_table and mark in self.usual_thousands:
            return other
        readings = cells.read_quantity(digits).readings
        raise AmbiguousError(
            f"could be {readings[mark]:g} or {readings[other]:g};"
            " write numbers with no thousands separator, and one of them with more or fewer than three decimals"
        )

    def date_order(self, column: str, text: str) -> dates.Order:
        """Settles a date like 3/4/2026 by the other dates of its column, then by custom."""
        if column not in self._date_orders:
            texts = (raw.cells.get(column) for raw in self.scan())
            shown = (dates.shown_order(cell) for cell in texts if isinstance(cell, str))
            self._date_orders[column] = {order for order in shown if order}
        orders = self._date_orders[column]
        order = next(iter(orders)) if len(orders) == 1 else dates.customary_order(text)
        if order:
            return order
        raise AmbiguousError("could have the day or the month first; write dates as 2025-01-31")

    @cached_property
    def _marks_seen(self) -> dict[str, set[DecimalMark]]:
        """The decimal marks of the numbers that read only one way, by column and (under '') in all."""
        seen: dict[str, set[DecimalMark]] = defaultdict(set)
        for raw in self.scan():
            for column, text in raw.cells.items():
                if not (type(text) is str and ("." in text or "," in text) and text[0].isdigit()):
                    continue
                known = seen.get(column, ())
                is_new = ("." in text and "." not in known) or ("," in text and "," not in known)
                if is_new and (mark := _sure_mark(text.translate(_ANY_DIGIT))):
                    seen[column].add(mark)
        # A version such as 2.4 is written the same in every country, and a label may be anything.
        numeric = [marks for column, marks in seen.items() if "version" not in column and column not in _LABELS]
        return {**seen, "": set().union(*numeric)}


@dataclass(slots=True)
class Row:
    """Each reader gives None for an empty cell, and raises `SteptimeError`, naming the column, for a bad one."""

    table: Table
    line: int
    cells: dict[str, Any]
    fault: str | None = None
    short: bool = False

    def require(self, *columns: str) -> None:
        if missing := [column for column in columns if column not in self.cells]:
            raise SteptimeError(f"{missing[0]} is empty")

    def text(self, column: str) -> str | None:
        value = self.cells.get(column)
        if value is None or isinstance(value, str):
            return value
        if isinstance(value, int | float):
            return str(value).lower()
        raise SteptimeError(f"{column} holds a list or an object, where one value belongs")

    def keyword(self, column: str) -> str | None:
        text = self.text(column)
        return text and cells.keyword(text)

    def flag(self, column: str) -> bool | None:
        text = self.text(column)
        try:
            return None if text is None else cells.parse_flag(text)
        except ValueError as error:
            raise self._fault(column, error) from None

    def timestamp(self, column: str) -> str | None:
        text = self.text(column)
        if text is None:
            return None
        if iso := dates.from_machine_form(text):
            return iso
        try:
            order = self.table.date_order(column, text) if dates.is_ambiguous(text) else dates.shown_order(text)
            return dates.parse_timestamp(text, order)
        except ValueError as error:
            raise self._fault(column, error) from None

    def number(self, column: str, unit: str = "", to: str | None = None, *, whole: bool = False) -> float | None:
        """The cell, which is in `unit` unless it names its own, converted to the unit `to`."""
        value = self.cells.get(column)
        if value is None:
            return None
        try:
            number, own_unit = self._quantity(column, value, whole)
            return cells.convert(number, own_unit or unit, to or unit)
        except (ValueError, OverflowError) as error:
            raise self._fault(column, error) from None

    def whole(self, column: str) -> int | None:
        value = self.cells.get(column)
        if value is None:
            return None
        if type(value) is int and abs(value) < _MAX_WHOLE:
            return value
        if type(value) is str and value.isdecimal() and len(value) < 20:
            return int(value)
        if type(value) is str and _WHOLE_WITH_COMMAS.fullmatch(value):
            return int(value.replace(",", ""))
        number = self.number(column, whole=True)
        if number is None or math.isnan(number):
            return None
        if not number.is_integer():
            raise self._fault(column, ValueError("is not a whole number"))
        if abs(number) >= _MAX_WHOLE:
            raise self._fault(column, ValueError("is too large"))
        return int(number)

    def value(self, column: str) -> Cell:
        """A cell of unknown meaning. Text becomes a number or a switch only where that loses nothing."""
        value = self.cells.get(column)
        if isinstance(value, str):
            return typed(value)
        return value if isinstance(value, int | float) and value == value else None

    def numbers(self, column: str, unit: str = "", to: str | None = None) -> list[float]:
        """The numbers of a list; none unless it holds only numbers."""
        values = self.cells.get(column)
        try:
            numbers = [float(value) for value in values] if isinstance(values, list) else []
        except (TypeError, ValueError, OverflowError):
            return []
        is_sound = all(abs(number) < 1e300 for number in numbers)
        return [cells.convert(number, unit, to or unit) for number in numbers] if is_sound else []

    def object(self, column: str) -> "Row":
        """The object in a cell of a JSON document; an empty one if there is none."""
        value = self.cells.get(column)
        return self.table.nested(value if isinstance(value, dict) else {}, self.line)

    def objects(self, column: str) -> list["Row"]:
        """The objects of a list in a cell of a JSON document, numbered from 1."""
        values = self.cells.get(column)
        return [
            self.table.nested(value, number) if isinstance(value, dict) else Row(self.table, number, {}, NOT_AN_OBJECT)
            for number, value in enumerate(values if isinstance(values, list) else (), 1)
        ]

    def _quantity(self, column: str, value: Any, whole: bool) -> tuple[float, str]:
        if type(value) is not str:
            if isinstance(value, bool) or not isinstance(value, int | float):
                raise ValueError("is not a number")
            return float(value), ""
        if "_" not in value and not (self.table.may_hold_commas and value[-4:-3] == "."):
            try:
                return float(value), ""
            except ValueError:
                pass
        digits, unit, readings = cells.read_quantity(value)
        if len(readings) > 1:
            return readings[self.table.decimal_mark(column, digits, whole)], unit
        return next(iter(readings.values())), unit

    def _fault(self, column: str, error: Exception) -> SteptimeError:
        shown = self.cells[column] if isinstance(self.cells[column], str | float | bool) else "..."
        if isinstance(error, AmbiguousError):
            return AmbiguousCellError(f"column {column}: {shown!r} {error}")
        return SteptimeError(
            f"column {column}: {shown!r:.60} {error if isinstance(error, ValueError) else 'is too large'}"
        )


def object_cells(values: Mapping[str, Any]) -> dict[str, Any]:
    """The cells of a JSON object or a Parquet row."""
    return {
        cells.column_name(key): cell
        for key, value in values.items()
        if (cell := _text_cell(value) if type(value) is str else value) is not None
    }


def typed(text: str) -> Cell:
    if text[0] in "-0123456789" and len(text) < 30:
        for kind in (int, float):
            try:
                if repr(number := kind(text)) == text and math.isfinite(number):
                    return number
            except ValueError:
                continue
    return {"true": True, "false": False}.get(text.lower(), text)


@lru_cache(maxsize=4096)
def _text_cell(text: str) -> str | None:
    # JSON can spell half a surrogate pair, which no file or terminal takes.
    text = cells.clean(text if text.isascii() else text.encode(errors="replace").decode())
    return None if text in cells.EMPTY else text


@lru_cache(maxsize=4096)
def _sure_mark(text: str) -> DecimalMark | None:
    try:
        digits, _, readings = cells.read_quantity(text)
    except ValueError:
        return None
    return next(iter(readings)) if len(readings) == 1 and ("." in digits or "," in digits) else None
