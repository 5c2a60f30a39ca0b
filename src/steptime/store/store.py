"""The store: adds results, merges imported files, and reads results back."""

import os
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, count
from typing import NamedTuple

from steptime.spec.errors import SteptimeError
from steptime.spec.paths import PathLike, home, user_path
from steptime.spec.result import Result, Source
from steptime.store import database
from steptime.store.duplicates import Duplicates, file_digest
from steptime.store.earlier_forms import without_earlier_forms
from steptime.store.records import Record, decode_case, decode_details, encode, fingerprint

# Reading a page at a time holds no lock in between, so a slow reader never keeps a writer waiting.
_PAGE = """
    SELECT results.id, fields, source, status, run, git_commit, timestamp, details
    FROM results LEFT JOIN cases ON cases.id = case_id
    WHERE results.id > :after AND results.id <= :last
        AND (:source IS NULL OR source = :source)
        AND (:run IS NULL OR run = :run)
        AND (:commit IS NULL OR substr(git_commit, 1, length(:commit)) = :commit)
    ORDER BY results.id LIMIT 2000
"""


class Merged(NamedTuple):
    added: int
    already_stored: int
    #: The run given to the results that had none.
    run: str | None


class Store:
    """Results in one SQLite file: `path`, else `STEPTIME_STORE`, else results.db in steptime's own folder.

    It holds no open connection, so threads and processes may share it freely. Faults raise `SteptimeError`.
    """

    def __init__(self, path: PathLike | None = None) -> None:
        self.path = user_path(path or os.environ.get("STEPTIME_STORE") or home() / "results.db")

    def add(self, results: Iterable[Result]) -> int:
        """Store all of `results` or none, and count them."""
        records = encode(results)
        with database.writing(self.path) as connection:
            _insert(connection, records, None)
        return len(records)

    def check_writable(self) -> None:
        """Create the store if need be, so that a fault shows before minutes of measuring and not after."""
        self.add([])

    def merge(self, results: Iterable[Result], name: str) -> Merged:
        """Store the results of the file `name` that are not stored yet. Equal results within it all count.

        A result with a run or a timestamp is recognised wherever it turns up. One with neither could equal another
        file's by chance, so it is recognised only in a copy of a file merged before, or in that file with more rows.
        """
        offered = encode(results)
        with database.writing(self.path) as connection:
            records = without_earlier_forms(connection, offered)
            anonymous = [record for record in records if not (record.run or record.timestamp)]
            whole = file_digest(record.outcome for record in anonymous)
            duplicates = Duplicates(connection)
            earlier = duplicates.earlier_import(anonymous, name, whole)
            named = (record for record in records if record.run or record.timestamp)
            new_ids = set(map(id, chain(earlier.missing, duplicates.unstored(named))))
            new = [record for record in records if id(record) in new_ids]
            run = None
            if any(record.run is None for record in new):
                run = earlier.run or _free_run(connection, name)
            if earlier.missing:
                connection.execute("INSERT INTO imports VALUES (?, ?)", (whole, run))
            _insert(connection, new, run)
        return Merged(len(new), len(offered) - len(new), run or earlier.run)

    def results(
        self, *, source: Source | None = None, commit: str | None = None, run: str | None = None
    ) -> Iterator[Result]:
        """The stored results that match, oldest first. `commit` may be the start of a hash."""
        case_of = lru_cache(maxsize=4096)(decode_case)
        with database.reading(self.path) as connection:
            if connection is None:
                return
            (last,) = connection.execute("SELECT max(id) FROM results").fetchone()
            wanted = {"source": source, "commit": commit, "run": run, "after": 0, "last": last}
            while page := connection.execute(_PAGE, wanted).fetchall():
                for number, case, its_source, status, its_run, its_commit, timestamp, details in page:
                    provenance = {"run": its_run, "commit": its_commit, "timestamp": timestamp}
                    try:
                        rest = decode_details(details)
                        its_case = case_of(case, rest.get("versions", {}).get("engine"))
                        result = Result(its_case, its_source, status, **provenance, **rest)
                    except (ValueError, TypeError, KeyError, AttributeError):
                        raise SteptimeError(f"the store {self.path} {database.DAMAGED} (result {number})") from None
                    except SteptimeError as error:
                        raise SteptimeError(
                            f"result {number} of the store {self.path} is damaged or needs a newer steptime: {error}"
                        ) from None
                    yield result
                wanted["after"] = page[-1][0]


def _insert(connection: sqlite3.Connection, records: Sequence[Record], default_run: str | None) -> None:
    case_ids = _case_ids(connection, dict.fromkeys(record.case for record in records))

    def rows() -> Iterator[tuple[object, ...]]:
        for record in records:
            run = record.run or default_run
            provenance = (record.source, record.status, run, record.commit, record.timestamp)
            yield (
                case_ids[record.case],
                fingerprint(record.outcome, record.timestamp or run),
                *provenance,
                record.details,
            )

    connection.executemany("INSERT INTO results VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", rows())


def _case_ids(connection: sqlite3.Connection, cases: Iterable[str]) -> dict[str, int]:
    """Stores those of `cases` that are new, all in one statement."""
    (last_id,) = connection.execute("SELECT coalesce(max(id), 0) FROM cases").fetchone()
    ids: dict[str, int] = {}
    new: list[tuple[int, int, str]] = []
    for fields in cases:
        key = (zlib.crc32(fields.encode()), fields)
        found = last_id and connection.execute("SELECT id FROM cases WHERE digest = ? AND fields = ?", key).fetchone()
        ids[fields] = found[0] if found else last_id + len(new) + 1
        if not found:
            new.append((ids[fields], *key))
    connection.executemany("INSERT INTO cases VALUES (?, ?, ?)", new)
    return ids


def _free_run(connection: sqlite3.Connection, name: str) -> str:
    """`name`, numbered if another file of that name came first."""
    names = (name if number == 1 else f"{name}-{number}" for number in count(1))
    return next(
        run for run in names if not connection.execute("SELECT 1 FROM results WHERE run = ?", (run,)).fetchone()
    )
