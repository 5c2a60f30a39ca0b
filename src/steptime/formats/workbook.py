"""Tables in an Excel workbook. Each sheet is read as the CSV that Excel would save, so the same rules apply to it."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from datetime import datetime, time
from pathlib import Path

from steptime.formats.delimited import read_delimited
from steptime.formats.headers import HeaderScore
from steptime.formats.source import check_size
from steptime.formats.table import Table
from steptime.spec.errors import SteptimeError

MAGIC = b"PK\x03\x04"

# openpyxl streams both of these as empty cells, which would then mean a field's default.
_HIDDEN_VALUES = {
    rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(?:<v ?/>|<v></v>)?</c>': (
        "the formula in {} was never calculated; open the workbook in a spreadsheet program and save it"
    ),
    rb'<mergeCell ref="(([A-Z]+)\d+:\2\d+)"': "the cells {} are merged; unmerge them and fill in each row",
}


def read_workbook(data: bytes, path: Path, score: HeaderScore) -> list[Table]:
    """The tables of every visible sheet."""
    try:
        _check_archive(data, path)
        sheets = dict(_sheets(data, path))
    except SteptimeError:
        raise
    except Exception:
        # A damaged workbook fails in the zip reader, the XML parser or openpyxl, with errors of many classes.
        raise SteptimeError(f"{path} is a zip archive or a damaged workbook; save the table as CSV or .xlsx") from None
    tables = []
    for title, text in sheets.items():
        for table in read_delimited(text, path, score):
            table.counted_in = f"sheet {title!r} row" if len(sheets) > 1 else "row"
            tables.append(table)
    return tables


def _check_archive(data: bytes, path: Path) -> None:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        check_size(path, sum(member.file_size for member in archive.infolist()))
        for sheet in (archive.read(name) for name in archive.namelist() if name.startswith("xl/worksheets/")):
            for pattern, problem in _HIDDEN_VALUES.items():
                if found := re.search(pattern, sheet):
                    raise SteptimeError(f"{path}: {problem.format(found[1].decode())}")


def _sheets(data: bytes, path: Path) -> Iterator[tuple[str, str]]:
    import openpyxl

    with warnings.catch_warnings():
        # It warns of styles and extensions that it drops, and no value depends on those.
        warnings.simplefilter("ignore")
        for sheet in openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True).worksheets:
            if sheet.sheet_state == "visible":
                # Some programs state a wrong size, which would cut the table short.
                sheet.reset_dimensions()
                yield sheet.title, _as_csv(sheet.iter_rows(values_only=True), path)


def _as_csv(rows: Iterable[tuple[object, ...]], path: Path) -> str:
    lines, size = [], 0
    for cells in rows:
        lines.append((",".join(map(_csv_cell, cells)), max(len(cells), 1)))
        size += len(lines[-1][0])
        check_size(path, size, len(lines), len(cells))
    width = max((count for _, count in lines), default=0)
    check_size(path, width * len(lines))
    return "".join(f"{line}{',' * (width - count)}\n" for line, count in lines)


def _csv_cell(value: object) -> str:
    if isinstance(value, datetime):
        return (value.date() if value.time() == time() else value).isoformat()
    text = "" if value is None else str(value)
    if not isinstance(value, str) or not re.search(r'[,"\r\n]', text):
        return text
    return '"{}"'.format(text.replace('"', '""'))
