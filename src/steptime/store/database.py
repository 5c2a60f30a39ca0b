"""Opens the SQLite file: its schema, its transactions, and what can go wrong with it."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from steptime.spec.errors import SteptimeError

APPLICATION_ID = int.from_bytes(b"STPT")
LOCK_WAIT_S = 60.0
_WRITE_CACHE_KIB = 32_768

# Entry n takes a store from version n to n + 1. A released entry never changes.
MIGRATIONS = (
    (
        "CREATE TABLE cases (id INTEGER PRIMARY KEY, digest INTEGER NOT NULL, fields TEXT NOT NULL)",
        "CREATE INDEX cases_by_digest ON cases (digest)",
        """CREATE TABLE results (
            id INTEGER PRIMARY KEY, case_id INTEGER NOT NULL REFERENCES cases, fingerprint BLOB NOT NULL,
            source TEXT NOT NULL, status TEXT NOT NULL, run TEXT, git_commit TEXT, timestamp TEXT, details TEXT NOT NULL
        )""",
        "CREATE INDEX results_by_fingerprint ON results (fingerprint)",
        "CREATE INDEX results_by_run ON results (run)",
        "CREATE TABLE imports (digest BLOB PRIMARY KEY, run TEXT NOT NULL)",
        f"PRAGMA application_id = {APPLICATION_ID}",
    ),
)
SCHEMA_VERSION = len(MIGRATIONS)

_ELSEWHERE = "choose another with --store"
_FOREIGN = "is not a steptime store, and was left as it is; choose another file"
DAMAGED = "is damaged, and was left as it is; restore a copy, or save what remains with sqlite3's .recover"
_FAULTS = {
    sqlite3.SQLITE_BUSY: "is locked by another program; let that finish or close it, then try again",
    sqlite3.SQLITE_READONLY: f"or its folder is read-only; make them writable, or {_ELSEWHERE}",
    sqlite3.SQLITE_FULL: f"is on a full disk; earlier results are safe. Free some space, or {_ELSEWHERE}",
    sqlite3.SQLITE_IOERR: "met a disk error; earlier results are safe. Check the disk's free space and your quota",
    sqlite3.SQLITE_CANTOPEN: f"cannot be opened; it must be a file in a folder that you may use, or {_ELSEWHERE}",
    sqlite3.SQLITE_NOTADB: _FOREIGN,
    sqlite3.SQLITE_CORRUPT: DAMAGED,
}


def is_database(path: Path) -> bool:
    """Whether `path` is an SQLite file. A pipe is not read, since that would use up its start."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(16) == b"SQLite format 3\0"
    except OSError:
        return False


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection | None]:
    """A connection, or None when nothing was ever stored. Creates nothing."""
    if not path.exists():
        yield None
        return
    # Not mode=ro: the first reader after a killed writer has to roll its journal back.
    with _connection(path, "rw") as connection:
        connection.execute("BEGIN")
        version = _version(connection, path)
        connection.execute("COMMIT")
        yield connection if version else None


@contextmanager
def writing(path: Path) -> Iterator[sqlite3.Connection]:
    """One transaction, which lands whole or not at all. Creates or upgrades the store first."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SteptimeError(f"cannot make the folder of the store {path}: {error.strerror}; {_ELSEWHERE}") from None
    with _connection(path, "rwc") as connection:
        # An import's digests fall all over their indexes, which the default cache of 2 MB would keep rereading.
        connection.execute(f"PRAGMA cache_size = -{_WRITE_CACHE_KIB}")
        connection.execute("BEGIN IMMEDIATE")
        for migration in MIGRATIONS[_version(connection, path) :]:
            for statement in migration:
                connection.execute(statement)
        # Always a real write, so that even an empty transaction finds a read-only store.
        connection.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
        yield connection
        connection.execute("COMMIT")


@contextmanager
def _connection(path: Path, mode: str) -> Iterator[sqlite3.Connection]:
    # The rollback journal is kept: WAL needs shared memory, which the network folders of clusters lack.
    address = f"{path.absolute().as_uri()}?mode={mode}"
    try:
        with closing(sqlite3.connect(address, uri=True, timeout=LOCK_WAIT_S, isolation_level=None)) as connection:
            yield connection
    except sqlite3.DatabaseError as error:
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        raise SteptimeError(f"the store {path} {_FAULTS.get(primary_code) or f'{DAMAGED} ({error})'}") from None
    except UnicodeDecodeError:
        raise SteptimeError(f"the store {path} {DAMAGED}") from None


def _version(connection: sqlite3.Connection, path: Path) -> int:
    """The schema's version; 0 for an empty file."""
    (owner,) = connection.execute("PRAGMA application_id").fetchone()
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if owner != APPLICATION_ID:
        # SQLite takes a file of one byte for an empty database.
        if owner or version or connection.execute("SELECT 1 FROM sqlite_master").fetchone() or path.stat().st_size == 1:
            raise SteptimeError(f"the file {path} {_FOREIGN}")
        return 0
    if version > SCHEMA_VERSION:
        raise SteptimeError(f"the store {path} has schema version {version}, from a newer steptime; upgrade to use it")
    return int(version)
