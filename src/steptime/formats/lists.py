"""Catches a sweep's comma list, such as 8,128, typed into a cell of a case, where it would be read as 8128."""

import re
from collections.abc import Sequence
from functools import cached_property

from steptime.formats.table import Row, Table
from steptime.spec.errors import SteptimeError

_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3}){1,5}")
# These seldom reach 1,000, so a comma in one is not taken for a thousands separator.
_SMALL_COUNTS = ("batch", "eval_batch", "accumulation", "gpus", "nodes", "lora_rank", "heads", "head_dim")


class ListCheck:
    """Checks the numeric `columns` of the rows of one table."""

    def __init__(self, table: Table, columns: Sequence[str]) -> None:
        self._table, self._columns = table, columns

    def check(self, row: Row) -> None:
        for column in self._columns:
            text = row.cells.get(column)
            is_doubtful = isinstance(text, str) and _GROUPED.fullmatch(text) and _could_be_list(column, text)
            if is_doubtful and (column in _SMALL_COUNTS or not self._groups_thousands):
                raise SteptimeError(
                    f"column {column}: is {text!r} a list? A cell holds one value;"
                    " give each a row of its own, or write the number without commas"
                )

    @cached_property
    def _groups_thousands(self) -> bool:
        """Whether another cell, such as 4,096, shows that this table writes its numbers with commas."""
        cells = ((column, raw.cells.get(column)) for raw in self._table.scan() for column in self._columns)
        grouped = ((column, text) for column, text in cells if isinstance(text, str) and _GROUPED.fullmatch(text))
        return any(not _could_be_list(column, text) for column, text in grouped)


def _could_be_list(column: str, text: str) -> bool:
    """People sweep over round values, as in 128,512 or 100,200, and write sizes such as 8,192 or 14,336."""
    later_parts = text.split(",")[1:]
    if any(part.startswith("0") for part in later_parts):
        return False
    if column in _SMALL_COUNTS:
        return True
    is_round_size = int(text.replace(",", "")) % 1024 == 0
    return not is_round_size and all(int(part) % 32 == 0 or int(part) % 50 == 0 for part in later_parts)
