"""Reads the results that calibrate, evaluate, compare, history and report work on."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from steptime.formats import contract
from steptime.formats.read import Reading, read_results, read_runs
from steptime.spec.paths import PathLike
from steptime.spec.result import Cell, Result
from steptime.store import Store
from steptime.tracking.directions import better
from steptime.tracking.sides import Side, side_of

#: A table, another tool's file, a store, or a result; or several.
Sources = PathLike | Iterable[PathLike | Result]
_LISTED_ROWS = 5


def gather(sources: Sources, defaults: Mapping[str, str | None], on_note: Callable[[str], None] | None) -> list[Result]:
    """`defaults` give the fields that a file lacks. `on_note` hears of every row that could not be read."""
    results = []
    for source in [sources] if isinstance(sources, str | os.PathLike) else sources:
        if isinstance(source, Result):
            results.append(source)
            continue
        reading = read_results(source, {name: value for name, value in defaults.items() if value})
        results += reading.results
        notes = [*reading.notes, *(f"skipped {row}" for row in reading.skipped[:_LISTED_ROWS])]
        if (unlisted := len(reading.skipped) - _LISTED_ROWS) > 0:
            notes.append(f"skipped {unlisted:,} more rows")
        if on_note:
            for note in notes:
                on_note(f"{source}: {note}")
    return results


def read_file(path: PathLike) -> tuple[list[Result], list[str]]:
    """The results in a store or in a file of any recognised format, and a note if rows were skipped."""
    reading = read_results(path)
    return _with_own_metrics(reading.results, reading.format), _skipped_notes(reading, path)


def read_side(path: PathLike) -> Side:
    """A file as one side of a comparison, in which the runs that gave zero, NaN or nothing count too."""
    reading = read_runs(path)
    results = _with_own_metrics(reading.results + reading.broken_runs, reading.format)
    side = side_of(os.fspath(path), results, _skipped_notes(reading, path))
    return side._replace(columns=reading.columns, unread_rows=len(reading.skipped) - len(reading.broken_runs))


def read_source(source: PathLike | Iterable[Result] | None, store: PathLike | None) -> tuple[list[Result], list[str]]:
    """A file, results at hand, or with None the store."""
    if source is None:
        return list(Store(store).results()), []
    return read_file(source) if isinstance(source, str | os.PathLike) else (list(source), [])


def _skipped_notes(reading: Reading, path: PathLike) -> list[str]:
    if not reading.skipped:
        return []
    return [f"Skipped {len(reading.skipped):,} of {Path(path).name}'s rows, first at {reading.skipped[0]}"]


def _with_own_metrics(results: list[Result], format: str) -> list[Result]:
    """A table's unknown columns are read as tags. Those named like `load_ms` are a custom case's own metrics."""
    for result in results if contract.NAME in format else ():
        if result.case.kind == "custom":
            for name, value in result.tags.items():
                if better(name) and (number := _as_number(value)) is not None:
                    result.metrics.setdefault(name, number)
    return results


def _as_number(value: Cell) -> float | None:
    """A tag stays text where a number would change its spelling, as with 12.50, 1e3 or NaN."""
    with suppress(ValueError, OverflowError):
        return None if value is None or isinstance(value, bool) else float(value)
    return None
