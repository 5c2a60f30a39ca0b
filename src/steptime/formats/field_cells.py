"""Reads a cell as the type that its field is declared with, and finds the files that it names."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from steptime.formats.table import Row, Table
from steptime.spec.case import CASE_TYPES, FIELD_NAMES
from steptime.spec.dtypes import TORCH_DTYPE_NAMES
from steptime.spec.errors import SteptimeError, suggest
from steptime.spec.result import Cell

_SYNONYMS = TORCH_DTYPE_NAMES | {"forward+backward": "forward-backward"}


def read_field(row: Row, name: str) -> Cell:
    """The cell of the field `name`, as the type that the field is declared with."""
    types = FIELD_TYPES[name]
    if types == {str}:
        return row.keyword(name) if name == "op" else row.text(name)
    word = row.keyword(name)
    # What Python and pandas write for a missing value.
    if word is None or (word in ("none", "nan") and word not in types):
        return None
    if bool in types and word not in types:
        return row.flag(name)
    if int in types:
        return row.whole(name)
    if float in types:
        return row.number(name, "$" if name == "price" else "")
    word = word.removeprefix("torch.").replace("_", "-").replace(" ", "-")
    return _SYNONYMS.get(word, word)


def check_defaults(defaults: Mapping[str, object]) -> dict[str, Any]:
    """Fields given by flag or keyword, read as cells are."""
    if unknown := [name for name in defaults if name not in FIELD_NAMES]:
        raise SteptimeError(f"there is no field {unknown[0]!r}.{suggest(unknown[0], FIELD_NAMES)}")
    given = {name: os.fspath(value) if isinstance(value, Path) else value for name, value in defaults.items()}
    row = Row(Table(Path(), [], list), 0, {name: value for name, value in given.items() if value not in (None, "")})
    checked: dict[str, Any] = {}
    for name in row.cells:
        try:
            checked[name] = locate(Path(), name, read_field(row, name))
        except SteptimeError as error:
            raise SteptimeError(str(error).removeprefix("column ")) from None
    return {name: value for name, value in checked.items() if value is not None}


def locate(folder: Path, field: str, value: Cell) -> Cell:
    """`value`, or the full path of the file that it names, when it was written in `folder`."""
    if field == "trace" and isinstance(value, str):
        return beside(folder, value if value.startswith(("/", "~/")) else f"./{value}")
    return beside(folder, value) if field in ("model", "device") and isinstance(value, str) else value


def beside(folder: Path, name: str) -> str:
    """A model or device as written in `folder`: a file's full path, or else the name unchanged."""
    with suppress(OSError, ValueError, RuntimeError):
        is_path = name.lower().endswith((".json", ".toml")) or name.startswith(("./", "../", "~/"))
        if is_path or (folder / name / "config.json").is_file():
            return name if Path(name).is_absolute() else str((folder / Path(name).expanduser()).resolve())
    return name


def _leaves(annotation: object) -> set[object]:
    """The plain types, or the words, that an annotation allows."""
    if get_origin(annotation) is Literal:
        return set(get_args(annotation))
    if parts := get_args(annotation):
        return {leaf for part in parts for leaf in _leaves(part)}
    return {annotation} if any(annotation is plain for plain in (bool, int, float, str)) else set()


FIELD_TYPES = {
    name: {
        leaf
        for case_type in CASE_TYPES.values()
        if (info := case_type.model_fields.get(name))
        for leaf in _leaves(info.annotation)
    }
    for name in FIELD_NAMES
}
