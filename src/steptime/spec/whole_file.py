"""Writes a file whole or not at all, so that a full disk or an interrupt leaves the old one as it was."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO, cast

from steptime.spec.errors import SteptimeError


def write_whole(path: Path, content: str | bytes) -> None:
    """Replace `path` with `content`; text is written as UTF-8. A failure raises `SteptimeError`, naming `path`."""
    with open_whole(path) as file:
        if isinstance(content, str):
            file.write(content)
        else:
            file.buffer.write(content)


@contextmanager
def open_whole(path: Path) -> Iterator[TextIO]:
    """A UTF-8 text file that takes the place of `path` once the block ends without an error."""
    try:
        if path.exists() and not path.is_file():
            # A pipe or /dev/stdout cannot be replaced, and has no old content to lose.
            with _open(path, "w") as file:
                yield file
        else:
            with _draft_of(path.resolve()) as file:
                yield file
    except OSError as error:
        kept = "; the old file is unchanged" if os.path.isfile(path) else ""  # noqa: PTH113 (it never raises)
        raise SteptimeError(f"cannot write {path}: {error.strerror}{kept}") from None


@contextmanager
def _draft_of(target: Path) -> Iterator[TextIO]:
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    # Beside the target, since a rename is atomic only within one file system.
    draft = target.with_name(f".steptime-{os.urandom(8).hex()}.tmp")
    try:
        with _open(draft, "x") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _open(path: Path, mode: str) -> TextIO:
    return cast(TextIO, path.open(mode, encoding="utf-8", errors="backslashreplace", newline=""))
