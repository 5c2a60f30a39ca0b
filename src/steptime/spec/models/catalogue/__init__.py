"""Popular models, known without a download. Each is one TOML file in this folder, named after it.

hub_ids.txt pairs a name with each Hugging Face repository that has its dimensions, the one that it stands for first.
Finding a model thus opens no other model's file.
"""

import re
from functools import cache
from pathlib import Path
from typing import Any

import tomli

FOLDER = Path(__file__).parent

_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,63}")


@cache
def catalogue_names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in FOLDER.glob("*.toml")))


@cache
def has_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None and (FOLDER / f"{name}.toml").is_file()


def read_config(name: str) -> dict[str, Any]:
    fields = tomli.loads((FOLDER / f"{name}.toml").read_text(encoding="utf-8"))
    config: dict[str, Any] = fields["config"]
    # TOML has no null, and a null differs from an omitted key, which takes the family's default.
    config.get("text_config", config).update(dict.fromkeys(fields.get("null_keys", ())))
    return config


def hub_id_of_name(name: str) -> str | None:
    start = _hub_ids().find(f"\n{name} ") if has_name(name) else -1
    return None if start < 0 else _line_at(start + 1).split()[1]


def name_of_hub_id(hub_id: str) -> str | None:
    start = _hub_ids().lower().find(f" {hub_id.lower()}\n")
    return None if start < 0 else _line_at(start).split()[0]


def _line_at(position: int) -> str:
    text = _hub_ids()
    return text[text.rfind("\n", 0, position) : text.find("\n", position)]


@cache
def _hub_ids() -> str:
    """Searched as text, which takes microseconds, and never parsed whole."""
    return "\n" + (FOLDER / "hub_ids.txt").read_text(encoding="utf-8")
