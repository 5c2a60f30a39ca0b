"""Prints in the format that was asked for: flat rows for programs, and views for people."""

import csv
import io
import json
import math
import sys
from collections.abc import Sequence
from enum import StrEnum

from steptime.reporting.text import spreadsheet_text
from steptime.reporting.view import Grid, Row, View, columns_of
from steptime.spec.result import Cell


class Format(StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSON = "json"
    MARKDOWN = "markdown"

    @property
    def is_for_programs(self) -> bool:
        return self in (Format.CSV, Format.JSON)


def write_rows(rows: Sequence[Row], format: Format) -> None:
    """Print `rows` to stdout. CSV and JSON hold every column at full precision; tables round."""
    if not format.is_for_programs:
        write_view([Grid(rows)], format)
        return
    _use_utf8()
    if format is Format.JSON:
        lines = (json.dumps({name: _finite(value) for name, value in row.items()}) for row in rows)
        sys.stdout.write("[" + ",\n ".join(lines) + "]\n")
        return
    every = columns_of(rows)
    writer = csv.writer(_UnixLines(), lineterminator="\r\n")
    writer.writerow(map(spreadsheet_text, every))
    writer.writerows([_csv_cell(row.get(column)) for column in every] for row in rows)


def write_view(view: View, format: Format) -> None:
    """Beside CSV or JSON, a view goes to stderr."""
    if format is Format.MARKDOWN:
        from steptime.reporting.markdown import as_markdown

        _use_utf8()
        sys.stdout.write(as_markdown(view))
        return
    from steptime.reporting.terminal import Terminal

    Terminal(sys.stderr if format.is_for_programs else sys.stdout).draw(view)


def _use_utf8() -> None:
    """What other programs read must not lose the letters that this locale lacks."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")


class _UnixLines:
    """Before Python 3.13, csv quotes a carriage return in a cell only if its own lines end in one."""

    def write(self, line: str) -> int:
        return sys.stdout.write(line.removesuffix("\r\n") + "\n")


def _finite(value: Cell) -> Cell:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _csv_cell(value: Cell) -> Cell:
    if isinstance(value, bool):
        return str(value).lower()
    return spreadsheet_text(value) if isinstance(value, str) else _finite(value)
