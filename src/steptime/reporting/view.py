"""An answer as a list of blocks, which terminal.py, markdown.py and html/blocks.py each draw in their own way.

Blocks hold plain text, users' own included. Whoever draws them does the escaping.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from steptime.reporting.units import quantity
from steptime.spec.metrics import base_metric
from steptime.spec.result import Cell

Row = Mapping[str, Cell]
Tone = Literal["plain", "good", "bad", "doubtful", "dim", "accent"]

_QUANTITY = re.compile(r"(\(|within )?[-+±$~]?\d[\d.,]*([-/][\d.]+|e[-+]?\d+)?( ?[A-Za-z%]{1,3})?\)?|exact")


class Headline(NamedTuple):
    """The winner or verdict, and the sentences that qualify it."""

    text: str
    tone: Tone = "plain"
    remarks: Sequence[str] = ()


class Sentences(NamedTuple):
    lines: Sequence[str]
    tone: Tone = "plain"


class Grid(NamedTuple):
    """A table. Numbers are rounded and given their units as it is drawn."""

    rows: Sequence[Row]
    #: By default, those that are not empty.
    columns: Sequence[str] = ()
    #: The columns that a narrow terminal leaves out, in that order.
    dispensable: Sequence[str] = ()
    #: By column, or by the text of a cell.
    tones: Mapping[str, Tone] = {}

    @property
    def headings(self) -> Sequence[str]:
        return self.columns or used_columns(self.rows)

    def tone_of(self, column: str, text: str) -> Tone:
        return self.tones.get(column, self.tones.get(text, "plain"))

    def is_numeric(self, column: str) -> bool:
        cells = (row[column] for row in self.rows if row.get(column) not in (None, ""))
        return all(type(cell) in (int, float) or _QUANTITY.fullmatch(str(cell)) for cell in cells)


class Commands(NamedTuple):
    """Lines to copy into a shell, which are never wrapped."""

    introduction: str
    lines: Sequence[str]


class Notes(NamedTuple):
    """A list in small print."""

    lines: Sequence[str]
    title: str = ""


Block = Headline | Sentences | Grid | Commands | Notes
View = Sequence[Block]


def filled(view: View) -> list[Block]:
    """Without the blocks that have nothing in them."""
    return [
        block
        for block in view
        if isinstance(block, Headline) or (block.rows if isinstance(block, Grid) else block.lines)
    ]


def columns_of(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def used_columns(rows: Sequence[Row]) -> list[str]:
    """Those in which any row has something to show."""
    return [column for column in columns_of(rows) if any(row.get(column) not in (None, "") for row in rows)]


def shown(column: str, value: Cell) -> str:
    """A cell as a person reads it."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) or (isinstance(value, int) and not base_metric(column)):
        return str(value)
    return quantity(column, value)
