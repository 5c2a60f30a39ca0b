"""Reads the TOML files that users write, each of which may state its format version."""

from io import StringIO
from pathlib import Path
from typing import Any

import tomli

from steptime.spec.errors import SteptimeError

_MAX_FILE_BYTES = 2**24
_PACKAGE = Path(__file__).parents[1]


def read_toml(path: Path, what: str, version: int) -> dict[str, Any]:
    """The document in `path`, which states `version` or none. `what` names it in errors, as in 'the device file'."""
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise SteptimeError(f"{what} {path} is over {_MAX_FILE_BYTES // 2**20} MiB")
        document = tomli.loads(StringIO(_text(path), newline=None).read())
    except OSError as error:
        raise SteptimeError(f"cannot read {what} {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise SteptimeError(f"{path} is not valid TOML: {error}") from None
    stated = document.get("version", version)
    if stated == version:
        return document
    if isinstance(stated, int) and stated > version:
        raise SteptimeError(f"{path} has format version {stated}; upgrade steptime to read it")
    raise SteptimeError(f"{path}: version cannot be {stated!r}; write version = {version}")


def _text(path: Path) -> str:
    # The package's own files are UTF-8, so predicting from the catalogue need not load a decoder.
    if path.is_relative_to(_PACKAGE):
        return path.read_text(encoding="utf-8")
    from steptime.spec.text import decode_text

    return decode_text(path.read_bytes(), path)
