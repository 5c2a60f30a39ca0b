"""Tables as text: CSV in its dialects, Markdown, and either pasted from a page among other lines."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from steptime.formats import headers
from steptime.formats.cells import EMPTY, clean, column_name, unguard
from steptime.formats.headers import COMMENT, RULE, Header, HeaderScore, has_number
from steptime.formats.source import MAX_BYTES, MAX_CELL_CHARACTERS, check_size
from steptime.formats.table import RawRow, Table
from steptime.spec.errors import SteptimeError

# str.splitlines would also break at a form feed or U+2028 inside a cell.
_LINE = re.compile(r"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]+")
_DELIMITER = re.compile(r"[|,;\t]")


def read_delimited(text: str, path: Path, score: HeaderScore) -> list[Table]:
    """A table for the first header that `score` accepts, and one for each different header below it."""
    check_size(path, rows=max(text.count("\n"), text.count("\r")) - 1)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    document, tables = _Document(text, path, score), []
    header = headers.first_header(document.lines, score)
    while header:
        following = document.header_below(header)
        tables.append(document.table(header, following.line - 1 if following else len(document.lines)))
        header = following
    return tables


class _Document:
    def __init__(self, text: str, path: Path, score: HeaderScore) -> None:
        self.lines: list[str] = _LINE.findall(text)
        self._path, self._score = path, score
        self._is_plain = text.isascii() and not any(character in text for character in "'\x1b\0")
        self._has_quotes = '"' in text

    def table(self, header: Header, end: int) -> Table:
        """The table from `header` down to the line with the index `end`."""
        check_size(self._path, columns=len(header.columns))
        columns = [name for name in header.columns if name]
        if header.score and (twice := [name for name, times in Counter(columns).items() if times > 1]):
            raise SteptimeError(f"{self._path}, line {header.line}: the column {twice[0]} appears twice; remove one")
        tidy = None if self._is_plain else clean if header.delimiter == "|" else unguard
        # Semicolons are the custom where the comma is decimal. Tabs say nothing of the country.
        decimal, thousands = {";": (",", ""), "\t": (".", "")}.get(header.delimiter, (".", ","))
        return Table(
            self._path,
            columns,
            lambda: _rows(self._records(header, end), header, tidy),
            usual_decimal=decimal,
            usual_thousands=thousands,
            may_hold_commas=header.delimiter != "," or self._has_quotes,
            header_line=header.line,
        )

    def header_below(self, header: Header) -> Header | None:
        """The next header that is not `header` again, even if its columns are unknown."""
        index, last_row, after_gap = header.line, "", False
        while index < len(self.lines):
            line = self.lines[index]
            is_comment = "#" in line and COMMENT.match(line)
            if not is_comment and has_number(line):
                found = self._ruled_header(index, header) if after_gap else None
                last_row, after_gap = line, False
            elif is_comment or not line.strip(" ,;\t\r\n") or _is_prose(line, header):
                may_head = is_comment and header.is_comment and last_row and not has_number(line)
                found = headers.next_header(line, index + 1, header, self._score) if may_head else None
                after_gap = True
            else:
                found = self._worded_header(index, header, last_row, after_gap)
            if found and any(found.columns) and _layout(found) != _layout(header):
                return found
            index = self._record(index, header)[1] if '"' in line else index + 1
        return None

    def _worded_header(self, index: int, above: Header, last_row: str, after_gap: bool) -> Header | None:
        """A line with no number is a header if we know its columns, or if it has headings where numbers belong."""
        line = self.lines[index]
        if known := headers.next_header(line, index + 1, above, self._score):
            return known
        headings = headers.headings_over_numbers(above.cut(line), above.cut(last_row))
        # With no gap above, a row such as `gemm,slow` must not end the table, so a heading must name a quantity.
        if headings and (after_gap or self._score(["name", *map(column_name, headings)]) > 1):
            return self._unknown_header(index, above)
        return self._ruled_header(index, above) if after_gap else None

    def _ruled_header(self, index: int, above: Header) -> Header | None:
        """In Markdown, a rule marks the line above it as a header."""
        below = "".join(self.lines[index + 1 : index + 2])
        is_ruled = above.delimiter == "|" and "|" in self.lines[index] and "-" in below and RULE.fullmatch(below)
        return self._unknown_header(index, above) if is_ruled else None

    def _unknown_header(self, index: int, above: Header) -> Header:
        return above._replace(score=0, line=index + 1, columns=list(map(column_name, above.cut(self.lines[index]))))

    def _records(self, header: Header, end: int) -> Iterator[tuple[int, list[str]]]:
        """The cells of each record below the header, with the line on which it starts."""
        index = header.line
        while index < end:
            number = index + 1
            cells, index = self._record(index, header)
            if cells:
                yield number, cells

    def _record(self, index: int, header: Header) -> tuple[list[str], int]:
        """The cells of the record that starts at the line `index`, if one does, and the index of the line after it."""
        line = self.lines[index]
        in_bars = header.wrapped or header.delimiter == "|"
        if ("#" in line and COMMENT.match(line)) or (in_bars and ("|" not in line or RULE.fullmatch(line))):
            return [], index + 1
        if header.delimiter == "|":
            return headers.markdown_cells(line), index + 1
        if not in_bars and '"' not in line and len(line) <= MAX_CELL_CHARACTERS:
            return line.split(header.delimiter), index + 1
        rest: Iterable[str] = map(self.lines.__getitem__, range(index, len(self.lines)))
        rest = map(headers.unwrap if header.wrapped else _without_padding, rest)
        reader = csv.reader(rest, delimiter=header.delimiter, skipinitialspace=True, strict=True)
        try:
            cells = next(reader)
        except csv.Error:
            raise SteptimeError(
                f"{self._path}, line {index + 1}: a quoted cell is not closed;"
                " the file is cut short, or a quote needs doubling"
            ) from None
        # An export keeps every raw sample of a result in its details cell.
        if max(map(len, cells), default=0) > MAX_CELL_CHARACTERS and "details" not in header.columns:
            raise SteptimeError(f"{self._path}, line {index + 1}: a cell is over {MAX_CELL_CHARACTERS:,} characters")
        return cells, index + reader.line_num


def _without_padding(line: str) -> str:
    """Spaces after the quote that ends a line, as a terminal's copy leaves, would be a fault to the csv module."""
    content = line.rstrip(" \r\n")
    return content + line[len(content) :].lstrip(" ") if content.endswith('"') else line


def _layout(header: Header) -> tuple[str, bool, list[str]]:
    return header.delimiter, header.wrapped, header.columns


def _is_prose(line: str, header: Header) -> bool:
    """Whether the line parts one Markdown table from the next."""
    return header.delimiter == "|" and not _DELIMITER.search(line) and not RULE.fullmatch(line)


def _rows(
    records: Iterable[tuple[int, list[str]]], header: Header, tidy: Callable[[str], str] | None
) -> Iterator[RawRow]:
    columns = header.columns
    width = max(index for index, name in enumerate(columns, 1) if name)
    first = next(name for name in columns if name)
    for line, texts in records:
        # The test for emptiness comes before tidying, so that a guarded '- is a dash.
        cells = dict(zip(columns, map(str.strip, texts), strict=False))
        if not EMPTY.isdisjoint(cells.values()):
            cells = {name: text for name, text in cells.items() if text not in EMPTY}
        if tidy:
            cells = {name: text for name, raw in cells.items() if (text := tidy(raw))}
        # A column with no heading before the others is the index that pandas writes.
        cells.pop("", None)
        if len(texts) == width or (len(texts) > width and not "".join(texts[width:]).strip()):
            is_header_again = cells.get(first, "").lower()[:1] == first[0] and _repeats(cells)
            if cells and not is_header_again:
                yield RawRow(line, cells)
        elif "".join(texts).strip() and not texts[0].lstrip().startswith(("#", "```", "==")):
            short = len(texts) < width
            # Editors trim the tabs that end a line.
            trimmed = short and header.delimiter == "\t" and len(texts) > 1
            found = f"{len(texts)} cells" if len(texts) > 1 else "1 cell"
            fault = None if trimmed else f"it has {found}, but the header has {width}"
            yield RawRow(line, cells, fault, short)


def _repeats(cells: dict[str, str]) -> bool:
    """Whether this is the header once more, as in files joined end to end."""
    return len(cells) > 1 and all(column_name(text) == name for name, text in cells.items())
