"""Writes flat rows as a terminal table, CSV, JSON or Markdown."""

import csv
import io
import json
import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, TextIO, cast

from steptime.reporting.text import markdown_text, printable, spreadsheet_text
from steptime.reporting.units import quantity
from steptime.spec.metrics import base_metric
from steptime.spec.result import Cell

# rich is slow to import, and many commands draw no table.
if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

Row = Mapping[str, Cell]
_QUANTITY = re.compile(r"\(?[-+±$]?\d[\d.,]*( ?[A-Za-z%]{1,3})?\)?")


class Format(StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSON = "json"
    MARKDOWN = "markdown"


def console(*, stderr: bool = False) -> "Console":
    """Markup is off, so a user's [brackets] print as typed. Style with `Text`."""
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    file = stream if stream.isatty() else cast(TextIO, _Trimmed(stream))
    return Console(file=file, markup=False, highlight=False, emoji=False)


class _Trimmed:
    """Drops the spaces that rich pads lines with, which show in files and diffs, and what the encoding lacks."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        trimmed = "\n".join(line.rstrip(" ") for line in text.split("\n"))
        if not encoding.lower().startswith("utf"):
            trimmed = trimmed.replace("±", "+-")
        return self._stream.write(trimmed.encode(encoding, "replace").decode(encoding))

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


class _UnixLines:
    """Before Python 3.13, csv quotes a carriage return in a cell only if its own lines end in one."""

    def write(self, line: str) -> int:
        return sys.stdout.write(line.removesuffix("\r\n") + "\n")


def write_rows(rows: Sequence[Row], format: Format, columns: Sequence[str] | None = None) -> None:
    """Print `rows` to stdout. CSV and JSON hold every column at full precision; people get `columns`, rounded."""
    every = list(dict.fromkeys(column for row in rows for column in row))
    if format is not Format.TABLE and isinstance(sys.stdout, io.TextIOWrapper):
        # Other programs read these, so they must not lose the letters that this locale lacks.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    if format is Format.JSON:
        lines = (json.dumps({name: _finite(value) for name, value in row.items()}) for row in rows)
        sys.stdout.write("[" + ",\n ".join(lines) + "]\n")
    elif format is Format.CSV:
        writer = csv.writer(_UnixLines(), lineterminator="\r\n")
        writer.writerow(map(spreadsheet_text, every))
        writer.writerows([_csv_cell(row.get(column)) for column in every] for row in rows)
    elif format is Format.MARKDOWN:
        sys.stdout.write(markdown_table(rows, columns or every))
    else:
        console().print(terminal_table(rows, columns or every))


def terminal_table(rows: Sequence[Row], columns: Sequence[str]) -> "Table":
    """Cells fold rather than lose their end, so no digit is ever cut off."""
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="bold")
    for column in columns:
        table.add_column(printable(column), justify="right" if _is_numeric(rows, column) else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(shown(column, row.get(column)))) for column in columns))
    return table


def narrowed(rows: Sequence[Row], columns: Sequence[str], dispensable: Iterable[str], width: int) -> list[str]:
    """Leaves out dispensable columns, in order, until the table fits, so that no cell has to fold."""
    widths = {column: max(len(column), *(len(str(row.get(column, ""))) for row in rows)) + 2 for column in columns}
    for column in dispensable:
        if sum(widths.values()) - 2 > width:
            widths.pop(column, None)
    return list(widths)


def markdown_table(rows: Sequence[Row], columns: Sequence[str]) -> str:
    lines = [
        [markdown_text(column) for column in columns],
        ["--:" if _is_numeric(rows, column) else "---" for column in columns],
        *([markdown_text(shown(column, row.get(column))) for column in columns] for row in rows),
    ]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def shown(column: str, value: Cell) -> str:
    """A cell as a person reads it."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) or not math.isfinite(value) or (isinstance(value, int) and not base_metric(column)):
        return str(value)
    return quantity(column, value)


def _is_numeric(rows: Sequence[Row], column: str) -> bool:
    cells = [row[column] for row in rows if row.get(column) not in (None, "")]
    return all(type(cell) in (int, float) or _QUANTITY.fullmatch(str(cell)) for cell in cells)


def _finite(value: Cell) -> Cell:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _csv_cell(value: Cell) -> Cell:
    if isinstance(value, bool):
        return str(value).lower()
    return spreadsheet_text(value) if isinstance(value, str) else _finite(value)
