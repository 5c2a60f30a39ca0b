"""Finds which results of a file the store holds already."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from steptime.store.records import Record, digest, fingerprint


class EarlierImport(NamedTuple):
    """An earlier import of a file's anonymous records, which are those with neither a run nor a timestamp."""

    run: str | None
    #: The records that it lacks.
    missing: list[Record]


def file_digest(outcomes: Iterable[bytes]) -> bytes:
    chain = b""
    for outcome in outcomes:
        chain = digest(chain + outcome)
    return chain


def earlier_import(connection: sqlite3.Connection, records: list[Record], name: str, whole: bytes) -> EarlierImport:
    """That of a copy of the file, whose digest is `whole`, or of a file `name` all of whose records are in this one."""
    imports = dict(connection.execute("SELECT digest, run FROM imports"))
    if whole in imports:
        return EarlierImport(imports[whole], [])
    if any(record.added_fields for record in records):
        run = imports.get(file_digest(record.original_outcome for record in records))
        if run and not any(unstored(connection, records, run)):
            return EarlierImport(run, [])
    for run in reversed(dict.fromkeys(imports.values())):
        if name in (run, run.rpartition("-")[0]) and (missing := _beyond_run(connection, records, run)) is not None:
            return EarlierImport(run, missing)
    return EarlierImport(None, records)


def unstored(connection: sqlite3.Connection, records: Iterable[Record], run: str | None = None) -> Iterator[Record]:
    """Each stored result accounts for one record. `run` stands in where a record has none."""
    copies_left: dict[bytes, int] = {}

    def claim(key: bytes) -> bool:
        if key not in copies_left:
            query = "SELECT count(*) FROM results WHERE fingerprint = ?"
            (copies_left[key],) = connection.execute(query, (key,)).fetchone()
        if not copies_left[key]:
            return False
        copies_left[key] -= 1
        return True

    for record in records:
        origin = record.timestamp or record.run or run
        if claim(fingerprint(record.outcome, origin)):
            continue
        if record.added_fields:
            original = fingerprint(record.original_outcome, origin)
            # An importer may have learnt the version since, and that alone does not make a result another one.
            only_version = record.added_fields == ("engine_version",)
            if (only_version or _kept_as_tags(connection, original, record.added_fields)) and claim(original):
                continue
        yield record


def _kept_as_tags(connection: sqlite3.Connection, key: bytes, fields: Sequence[str]) -> bool:
    """A release that lacked a field kept its column as a tag, or engine_version as a library's version."""
    query = "SELECT 1 FROM results WHERE fingerprint = ? AND json_type(details, ?) IS NOT NULL"
    paths = ("$.versions.engine" if name == "engine_version" else f"$.tags.{name}" for name in fields)
    return any(connection.execute(query, (key, path)).fetchone() for path in paths)


def _beyond_run(connection: sqlite3.Connection, records: Sequence[Record], run: str) -> list[Record] | None:
    """The records that `run` lacks, or None if it holds any undated result that is not among them."""
    undated = "FROM results WHERE run = ? AND timestamp IS NULL"
    stored, sample = connection.execute(f"SELECT count(*), min(fingerprint) {undated}", (run,)).fetchone()
    # Most files that share a name share no result, which one of them shows without a query for each record.
    outcomes = {outcome for record in records for outcome in (record.outcome, record.original_outcome)}
    if stored > len(records) or not any(fingerprint(outcome, run) == sample for outcome in outcomes):
        return None
    missing = list(unstored(connection, records, run))
    return missing if len(records) - len(missing) == stored else None
