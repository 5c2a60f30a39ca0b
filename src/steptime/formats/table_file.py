"""The one table reader: finds out from a file's content how it is written."""

import re
from pathlib import Path

from steptime.formats import parquet, workbook
from steptime.formats.delimited import read_delimited
from steptime.formats.headers import HeaderScore
from steptime.formats.json_text import json_start, read_json
from steptime.formats.load_test_text import load_test_table
from steptime.formats.source import read_bytes, refuse_unreadable
from steptime.formats.table import Table
from steptime.spec.errors import SteptimeError
from steptime.spec.text import decode_text

# What Nsight Compute leaves in place of a table.
_PROFILER_FAULT = re.compile(r"^==(?:ERROR|WARNING)== ?([^\r\n]{1,200})", re.MULTILINE)


def read_table(path: Path, score: HeaderScore, expected: str) -> Table:
    """The table of a file that may hold only one."""
    table, *others = read_tables(path, score, expected)
    if others:
        place = f"{others[0].counted_in} {others[0].header_line}"
        raise SteptimeError(f"{path}, {place}: a second table starts here; give each table a file of its own")
    return table


def read_tables(path: Path, score: HeaderScore, expected: str) -> list[Table]:
    """The tables in `path`, from the first whose header `score` accepts. `expected` says what such a header has."""
    data, text = read_bytes(path), ""
    if data.startswith(parquet.MAGIC):
        tables = [parquet.read_parquet(data, path)]
    elif data.startswith(workbook.MAGIC):
        if not (tables := workbook.read_workbook(data, path, score)):
            raise SteptimeError(f"no sheet of {path} has a table that steptime knows. {expected}")
    else:
        refuse_unreadable(data, path)
        text = decode_text(data, path)
        del data  # It may be hundreds of megabytes.
        tables = _text_tables(text, path, score)
    if tables and not tables[0].columns:
        raise SteptimeError(f"{path} has no rows")
    if tables and score(tables[0].columns):
        return tables
    if fault := _PROFILER_FAULT.search(text):
        raise SteptimeError(f"{path} has no table, since the profiler failed: {fault[1]}")
    beginning = ", ".join(tables[0].columns[:8]) if tables else text.lstrip()[:200].partition("\n")[0].strip()
    raise SteptimeError(f"{path} is in no format that steptime knows: it begins {beginning[:60]!r}. {expected}")


def _text_tables(text: str, path: Path, score: HeaderScore) -> list[Table]:
    if not text or text.isspace():
        raise SteptimeError(f"{path} is empty")
    start = json_start(text)
    if start != 0 and (load_test := load_test_table(text, path)):
        return [load_test]
    tables = read_delimited(text, path, score) if start is None or text[:start].strip() else []
    return tables if tables or start is None else [read_json(text, path, start, score)]
