"""Finds which results of a file the store holds already."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from steptime.store.first_release import FirstRelease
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


class Duplicates:
    """Asks one open store."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection, self._first_release = connection, FirstRelease(connection)

    def earlier_import(self, records: list[Record], name: str, whole: bytes) -> EarlierImport:
        """That of a copy of the file, whose digest is `whole`, or of a file `name` that only gained rows."""
        imports = dict(self._connection.execute("SELECT digest, run FROM imports"))
        if whole in imports:
            return EarlierImport(imports[whole], [])
        runs = list(reversed(dict.fromkeys(imports.values())))
        # A copy that the first release read otherwise has another digest, but its run holds just these records.
        if runs and (changed := next(filter(self._first_release.readings, records), None)):
            for run in runs:
                if not any(self.unstored([changed], run)) and self._beyond_run(records, run) == []:
                    return EarlierImport(run, [])
        for run in runs:
            if name in (run, run.rpartition("-")[0]) and (missing := self._beyond_run(records, run)) is not None:
                return EarlierImport(run, missing)
        return EarlierImport(None, records)

    def unstored(self, records: Iterable[Record], run: str | None = None) -> Iterator[Record]:
        """Each stored result accounts for one record. `run` stands in where a record has none."""
        copies_left: dict[bytes, int] = {}

        def claim(key: bytes) -> bool:
            if key not in copies_left:
                query = "SELECT count(*) FROM results WHERE fingerprint = ?"
                (copies_left[key],) = self._connection.execute(query, (key,)).fetchone()
            if not copies_left[key]:
                return False
            copies_left[key] -= 1
            return True

        for record in records:
            origin = record.timestamp or record.run or run
            if not claim(fingerprint(record.outcome, origin)) and not any(
                map(claim, self._first_release.fingerprints(record, origin))
            ):
                yield record

    def _beyond_run(self, records: Sequence[Record], run: str) -> list[Record] | None:
        """The records that `run` lacks, or None if it holds any undated result that is not among them."""
        query = "SELECT count(*), min(fingerprint) FROM results WHERE run = ? AND timestamp IS NULL"
        stored, sample = self._connection.execute(query, (run,)).fetchone()
        # Most files that share a name share no result, which one of them shows without a query for each record.
        outcomes = (one for record in records for one in (record.outcome, *self._first_release.readings(record)))
        if stored > len(records) or not any(fingerprint(outcome, run) == sample for outcome in outcomes):
            return None
        missing = list(self.unstored(records, run))
        return missing if len(records) - len(missing) == stored else None
