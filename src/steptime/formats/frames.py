"""The shapes in which pandas' `DataFrame.to_json` writes a table as one JSON object."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any

from steptime.formats.cells import column_name
from steptime.formats.headers import HeaderScore

_DATE_COLUMNS = ("timestamp", "date", "test_time")
# From 1973 to 5138. A date in seconds or in nanoseconds lies outside.
_EPOCH_MS = range(10**11, 10**14)


def frame_records(document: dict[str, Any], score: HeaderScore) -> list[Any] | None:
    """The rows of `document`, or None if it is no frame."""
    records = _records(document, score)
    return None if records is None else [_with_dates(record) for record in records]


def _records(document: dict[str, Any], score: HeaderScore) -> Iterable[Any] | None:
    names, data, parts = document.get("columns"), document.get("data"), list(document.values())
    if isinstance(data, list) and "schema" in document:  # orient="table"
        return data
    if isinstance(data, list) and isinstance(names, list):  # orient="split"
        return (_named(names, values) for values in data)
    if not parts or not all(isinstance(part, dict) for part in parts):
        return None
    if not any(isinstance(cell, dict | list) for part in parts for cell in part.values()):
        if score([column_name(key) for key in parts[0]]) > score([column_name(key) for key in document]):
            return parts  # orient="index"
        rows: dict[str, dict[str, Any]] = {}
        for column, cells in document.items():  # The default, orient="columns".
            for label, cell in cells.items():
                rows.setdefault(label, {})[column] = cell
        return rows.values()
    return None


def _named(names: list[Any], values: object) -> dict[str, Any] | None:
    fits = isinstance(values, list) and len(values) == len(names)
    return dict(zip(map(str, names), values, strict=True)) if isinstance(values, list) and fits else None


def _with_dates(record: Any) -> Any:
    """pandas writes a date as milliseconds since 1970, with no time zone."""
    for key, cell in record.items() if isinstance(record, dict) else ():
        if type(cell) is int and cell in _EPOCH_MS and column_name(key) in _DATE_COLUMNS:
            record[key] = (datetime(1970, 1, 1) + timedelta(milliseconds=cell)).isoformat()
    return record
