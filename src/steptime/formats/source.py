"""Loads a file's bytes within stated limits, whether or not it is compressed."""

import gzip
import io
import sys
import zlib
from pathlib import Path
from typing import BinaryIO

from steptime.spec.errors import SteptimeError

MAX_BYTES = 512 * 2**20
MAX_ROWS = 2_000_000
MAX_COLUMNS = 20_000
MAX_CELL_CHARACTERS = 4 * 2**20
STDIN = Path("-")

_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel workbook; save it as CSV or a plain .xlsx",
    b"NVR\x00": "an Nsight Compute report; convert it with `ncu --import FILE --csv --page raw`",
    b"NVIDIA Tegra Profiler": "an Nsight Systems report; convert it with `nsys stats -r cuda_gpu_kern_sum -f csv`",
    b"SQLite format 3\x00": "a database; if it is a steptime store, write a table with `steptime export`",
}


def read_bytes(path: Path) -> bytes:
    """The content of a file, a pipe or standard input (`-`), unpacked if it is gzipped."""
    try:
        if path == STDIN:
            data = _bounded(sys.stdin.buffer, path)
        else:
            check_size(path, path.stat().st_size)
            with path.open("rb") as file:
                data = _bounded(file, path)
        return _bounded(gzip.GzipFile(fileobj=io.BytesIO(data)), path) if data.startswith(b"\x1f\x8b") else data
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise SteptimeError(f"{path} is a damaged or unfinished gzip file; make it again") from None
    except OSError as error:
        raise SteptimeError(f"cannot read {path}: {error.strerror}") from None


def refuse_unreadable(data: bytes, path: Path) -> None:
    """Raises for the binary formats that users may take for tables."""
    for start, what in _UNREADABLE.items():
        if data.startswith(start):
            raise SteptimeError(f"{path} is {what}")


def check_size(path: Path, size_bytes: int = 0, rows: int = 0, columns: int = 0) -> None:
    if size_bytes > MAX_BYTES:
        raise SteptimeError(f"{path} is over the limit of {MAX_BYTES // 2**20} MiB; split it")
    if rows > MAX_ROWS:
        raise SteptimeError(f"{path} is over the limit of {MAX_ROWS:,} rows; split it")
    if columns > MAX_COLUMNS:
        raise SteptimeError(f"{path} is over the limit of {MAX_COLUMNS:,} columns; remove some")


def _bounded(file: BinaryIO | gzip.GzipFile, path: Path) -> bytes:
    content = io.BytesIO()
    while chunk := file.read(2**22):
        content.write(chunk)
        check_size(path, content.tell())
    return content.getvalue()
