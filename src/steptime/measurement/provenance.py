"""Where a result came from: its run, its commit and its time."""

import secrets
from datetime import UTC, datetime
from pathlib import Path

from steptime.measurement.environment import program_output
from steptime.spec.result import Result


class Provenance:
    """A new run, at the state that the working directory is in now."""

    def __init__(self) -> None:
        self.run, self.commit, self.is_dirty = new_run(), git_commit(), git_is_dirty()

    def stamp(self, result: Result) -> Result:
        result.run, result.commit, result.timestamp = self.run, self.commit, timestamp()
        if self.is_dirty:
            result.tags["dirty"] = True
        return result


def git_commit(folder: Path | None = None) -> str | None:
    """The commit checked out in `folder`, by default the working directory; None outside a repository."""
    return program_output("git", "-C", str(folder or "."), "rev-parse", "--verify", "HEAD")


def git_is_dirty(folder: Path | None = None) -> bool:
    """Whether tracked files differ from that commit."""
    return bool(program_output("git", "--no-optional-locks", "-C", str(folder or "."), "status", "--porcelain", "-uno"))


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def new_run() -> str:
    """A name for one invocation, which sorts by time."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
