"""The shapes in which pandas' `DataFrame.to_json` writes a table as one JSON object."""

from typing import Any

from steptime.formats.cells import column_name
from steptime.formats.headers import HeaderScore


def frame_records(document: dict[str, Any], score: HeaderScore) -> list[Any] | None:
    """The rows of `document`, or None if it is no frame."""
    names, data, parts = document.get("columns"), document.get("data"), list(document.values())
    if isinstance(data, list) and "schema" in document:  # orient="table"
        return data
    if isinstance(data, list) and isinstance(names, list):  # orient="split"
        return [_named(names, values) for values in data]
    if not parts or not all(isinstance(part, dict) for part in parts):
        return None
    if not any(isinstance(cell, dict | list) for part in parts for cell in part.values()):
        if score([column_name(key) for key in parts[0]]) > score([column_name(key) for key in document]):
            return parts  # orient="index"
        rows: dict[str, dict[str, Any]] = {}
        for column, cells in document.items():  # The default, orient="columns".
            for label, cell in cells.items():
                rows.setdefault(label, {})[column] = cell
        return list(rows.values())
    return None


def _named(names: list[Any], values: object) -> dict[str, Any] | None:
    if isinstance(values, list) and len(values) == len(names):
        return dict(zip(map(str, names), values, strict=True))
    return None
