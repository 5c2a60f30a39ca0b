"""Tables as JSON: a list of objects, one object a line, a pandas frame, or a single object, a table of one row."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from steptime.formats.cells import column_name
from steptime.formats.frames import frame_records
from steptime.formats.headers import HeaderScore
from steptime.formats.source import check_size
from steptime.formats.table import NOT_AN_OBJECT, RawRow, Table, object_cells
from steptime.spec.errors import SteptimeError

_START = re.compile(r'^[ \t]*(?=\{\s*["}]|\[\s*[{\[\]])', re.MULTILINE)
_MAX_CHARACTERS_ABOVE = 2**16
_NOT_SPACE = re.compile(r"\S")
# Neither can lie inside a string, which holds no line break and does not end a file.
_COMMENT_LINE = re.compile(r"\n[ \t]*#[^\r\n]*")
_LAST_COMMA = re.compile(r",(?=[ \t]*[\r\n]\s*\]|\s*\]\s*\Z)")

#: Goes through some values afresh on each call, and gives each with its number.
_Values = Callable[[], Iterable[tuple[int, Any]]]


def json_start(text: str) -> int | None:
    """Where JSON seems to begin, which may be under a comment, a code fence or a program's log lines."""
    start = _START.search(text, 0, _MAX_CHARACTERS_ABOVE)
    return start and start.start()


def read_json(text: str, path: Path, start: int, score: HeaderScore) -> Table:
    if start:
        # The line breaks keep the numbers in any error true.
        text = "\n" * text.count("\n", 0, start) + text[start:].rstrip().removesuffix("```")
    text = _LAST_COMMA.sub(" ", _COMMENT_LINE.sub("\n", text))
    with _faults_worded(path):
        if text.lstrip().startswith("["):
            keys = _keys_of_lists(text, path)
            return _table(path, lambda: enumerate(_Streamed(text), 1), "item", keys)
        leading = list(islice(_documents(text, _drop_event if '"traceEvents"' in text else None), 2))
        line, document = leading[0]
        if len(leading) > 1:
            return _table(path, partial(_documents, text), "line")
        if isinstance(document.get("traceEvents"), list):
            document["traceEvents"] = _Streamed(text, "traceEvents")
        elif (records := frame_records(document, score)) is not None:
            return _table(path, lambda: enumerate(records, 1), "row")
        return _table(path, lambda: [(line, document)], "line")


class _Streamed:
    """The items of a document's list under `key`, or of the lists that make up the text, parsed one at a time.

    As objects they would take ten times the memory of their text.
    """

    def __init__(self, text: str, key: str | None = None) -> None:
        self._text, self._key = text, key

    def __iter__(self) -> Iterator[Any]:
        import ijson

        prefix, count = f"{self._key}.item" if self._key else "item", 0
        try:
            for item in ijson.items(self._text.encode(), prefix, use_float=True, multiple_values=True):
                count += 1
                yield item
        except (ijson.JSONError, UnicodeError):
            # Python writes NaN and integers of over 64 bits, which only its own parser takes.
            lists = (document[self._key] if self._key else document for _, document in _documents(self._text))
            yield from islice(chain.from_iterable(lists), count, None)


def _table(path: Path, values: _Values, counted_in: str, known_keys: Iterable[str] | None = None) -> Table:
    keys = dict.fromkeys(known_keys or ())
    for count, (_, value) in enumerate(values() if known_keys is None else ()):
        if isinstance(value, dict):
            keys.update(dict.fromkeys(value))
        check_size(path, rows=count, columns=len(keys))

    def scan() -> Iterator[RawRow]:
        with _faults_worded(path):
            for number, value in values():
                if not isinstance(value, dict):
                    yield RawRow(number, {}, NOT_AN_OBJECT)
                elif value:
                    yield RawRow(number, object_cells(value))

    columns = list(dict.fromkeys(filter(None, map(column_name, keys))))
    return Table(path, columns, scan, counted_in, may_hold_commas=False)


def _keys_of_lists(text: str, path: Path) -> dict[str, None]:
    """The keys of the objects in one list, or in several appended to one file. It also checks the whole text."""
    shapes: dict[tuple[str, ...], tuple[str, ...]] = {}

    def only_keys(value: dict[str, Any]) -> tuple[str, ...]:
        return shapes.setdefault(shape := tuple(value), shape)

    keys: dict[str, None] = {}
    rows = 0
    for line, items in _documents(text, only_keys):
        if not isinstance(items, list):
            raise SteptimeError(f"{path}, line {line}: the JSON goes on after its list; remove the rest")
        for shape in dict.fromkeys(item for item in items if isinstance(item, tuple)):
            keys.update(dict.fromkeys(shape))
        rows += len(items)
        check_size(path, rows=rows, columns=len(keys))
    return keys


def _drop_event(value: dict[str, Any]) -> dict[str, Any] | None:
    return None if "ph" in value else value


def _documents(text: str, object_hook: Callable[[dict[str, Any]], object] | None = None) -> Iterator[tuple[int, Any]]:
    """Each JSON document in `text`, with the line on which it starts."""
    decoder = json.JSONDecoder(object_hook=object_hook)
    line, start, end = 1, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        document, end = decoder.raw_decode(text, start)
        yield line, document


@contextmanager
def _faults_worded(path: Path) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        raise SteptimeError(
            f"{path}, line {error.lineno}, column {error.colno}: the JSON is cut short or not valid ({error.msg})"
        ) from None
    except RecursionError:
        raise SteptimeError(f"{path} is nested past the limit of about 1,000 levels") from None
    except ValueError:
        raise SteptimeError(f"{path} holds a number with thousands of digits") from None
