"""Finds the line that heads a table of text, among titles, comments, log lines and other tables."""

import csv
import html
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from steptime.formats.cells import EMPTY, clean, column_name

#: How strongly normalised column names look like a header that the caller can use: 0 for not at all, 1 for perhaps.
HeaderScore = Callable[[Sequence[str]], int]

MAX_LINES_ABOVE_HEADER = 10_000
# A title may mention a column or two, so the lines just below a likely header get their chance.
_RIVAL_LINES = 10
_MAX_HEADER_CHARACTERS = 2**20

# A spreadsheet's error values also begin with #.
COMMENT = re.compile(r" *#(?!N/A\b|DIV/0!|REF!|VALUE!|NAME\?|NUM!|NULL!)")
RULE = re.compile(r"[-:|+=\s]*")
_NUMBER_CELL = re.compile(r'[,;\t|][ "]*+[-+$]?\.?\d[\d.]*+(?:[eE][-+]?\d+|[mun]?s)?(?:[\s%",;|]|$)')
# What people write in a row in place of a number.
_NO_NUMBER = re.compile(r"nan|-?inf(inity)?|none|.*(oom|memory$|err|fail|crash|time.?out|skip|tbd|todo|\?|#).*", re.I)

# Hugging Face's data set viewer follows each name with its type and range, and breaks the line in some of them.
_VIEWER_BREAK = re.compile(r"\b(stringclasses|bool) \d+\s*$")
_VIEWER_TYPE = re.compile(r" (string(classes|lengths|date)|bool|u?int\d+|float\d+|listlengths|timestamp\[).*")
_BAR = re.compile(r"(?<!\\)\|")
_MARKUP = re.compile(r"[\\&`*]")
_ESCAPE = re.compile(r"\\([!-/:-@\[-`{-~])")
_EMPHASIS = re.compile(r"(\*\*|`)(.+)\1")


class Header(NamedTuple):
    score: int
    #: The header's last line, counted from 1. It is also the index of the first line below.
    line: int
    delimiter: str
    #: Whether each line of a CSV is wrapped in bars, as when a page shows it as a table of one column.
    wrapped: bool
    columns: list[str]
    #: Whether it is written as a comment. Then the file's later headers may be too.
    is_comment: bool = False

    def cut(self, line: str) -> list[str]:
        return _cut(line.strip("\r\n"), self.delimiter, self.wrapped)


def has_number(line: str) -> bool:
    """Whether a cell is a number, perhaps with a unit. Such a line is a row and no header."""
    return _NUMBER_CELL.search("," + line) is not None


def first_header(lines: Sequence[str], score: HeaderScore) -> Header | None:
    """A comment heads the table only if no other line can, as in the files that numpy.savetxt writes."""
    top = lines[:MAX_LINES_ABOVE_HEADER]
    if header := _best_header(["" if COMMENT.match(line) else line for line in top], score):
        return header
    above_rows = takewhile(lambda line: COMMENT.match(line) or not has_number(line), top)
    comments = (_header_of(line, number, score) for number, line in enumerate(above_rows, 1) if COMMENT.match(line))
    return max(filter(None, comments), key=lambda header: (header.score, header.line), default=None)


def next_header(line: str, number: int, above: Header, score: HeaderScore) -> Header | None:
    """The header in `line`, which lies below the header `above` and holds no number."""
    header = _header_of(line, number, score)
    return header if header and (header.score > 1 or header.columns[0] == above.columns[0]) else None


def headings_over_numbers(cells: Sequence[str], row: Sequence[str]) -> list[str]:
    """The words of `cells` that stand where `row`, of the table above, has numbers; none unless all could head one."""
    words = {index: word for index, cell in enumerate(cells) if (word := cell.strip()) not in EMPTY}
    if len(cells) != len(row) or len(words) < 2:
        return []
    headings = [word for index, word in words.items() if has_number(row[index])]
    return headings if all(word[0].isalpha() and not _NO_NUMBER.fullmatch(word) for word in headings) else []


def _best_header(lines: Sequence[str], score: HeaderScore) -> Header | None:
    best, unfinished = None, ""
    for number, line in enumerate(lines, 1):
        if best and number > best.line + _RIVAL_LINES:
            break
        line = unfinished + line.strip("\r\n")
        unfinished = f"{line} " if len(line) < _MAX_HEADER_CHARACTERS and _VIEWER_BREAK.search(line) else ""
        header = None if unfinished else _header_of(line, number, score)
        if header and (best is None or header.score > best.score):
            best = header
        elif best and best.score > 1 and _is_row(line, best):
            break
    return best


def _is_row(line: str, header: Header) -> bool:
    if RULE.fullmatch(line) or len(line) > _MAX_HEADER_CHARACTERS:
        return False
    cells = header.cut(line)
    is_trimmed = header.delimiter == "\t" and has_number(line)
    return (is_trimmed or len(cells) == len(header.columns)) and sum(bool(cell.strip()) for cell in cells) > 1


def _header_of(line: str, number: int, score: HeaderScore) -> Header | None:
    if len(line) > _MAX_HEADER_CHARACTERS:
        return None
    best = None
    for delimiter, wrapped, headings in _splits(line.strip("\r\n")):
        columns = [column_name(_VIEWER_TYPE.sub("", heading)) for heading in headings]
        if (points := score(columns)) > (best.score if best else 0):
            best = Header(points, number, delimiter, wrapped, columns, is_comment=bool(COMMENT.match(line)))
    return best


def _splits(line: str) -> Iterator[tuple[str, bool, list[str]]]:
    """Each way to cut `line` into cells."""
    if "|" in line and len(cells := markdown_cells(line)) > 1:
        yield "|", False, cells
    wrapped = line.lstrip().startswith("|")
    for delimiter in ",;\t":
        if delimiter in line:
            yield delimiter, wrapped, _cut(line, delimiter, wrapped)


def _cut(line: str, delimiter: str, wrapped: bool) -> list[str]:
    if delimiter == "|":
        return markdown_cells(line)
    return next(csv.reader([unwrap(line) if wrapped else line], delimiter=delimiter, skipinitialspace=True), [])


def unwrap(line: str) -> str:
    return line.strip().removeprefix("|").removesuffix("|").strip(" ")


def markdown_cells(line: str) -> list[str]:
    line = line.strip().removeprefix("|")
    if not _MARKUP.search(line):
        return line.removesuffix("|").split("|")
    cells = _BAR.split(line)
    return [_markdown_text(cell.strip()) for cell in (cells if cells[-1] else cells[:-1])]


def _markdown_text(cell: str) -> str:
    if emphasised := _EMPHASIS.fullmatch(cell):
        cell = emphasised[2]
    cell = re.sub(r"&(amp|lt|gt|quot|nbsp|#\d{1,6});", lambda entity: html.unescape(entity[0]), cell)
    return clean(_ESCAPE.sub(r"\1", cell))
