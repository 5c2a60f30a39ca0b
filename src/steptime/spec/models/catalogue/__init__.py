"""Popular models, known without a download. Each is one TOML file in this folder, named after it.

hub_ids.txt pairs a name with each Hugging Face repository that has its dimensions, the one that it stands for first.
Finding a model thus opens no other model's file.
"""

import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent

_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,63}")


@cache
def catalogue_names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in FOLDER.glob("*.toml")))


@cache
def has_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None and (FOLDER / f"{name}.toml").is_file()


def read_config(name: str) -> dict[str, Any]:
    fields = tomllib.loads((FOLDER / f"{name}.toml").read_text(encoding="utf-8"))
    config: dict[str, Any] = fields["config"]
    # TOML has no null, and a null differs from an omitted key, which takes the family's default.
    config.get("text_config", config).update(dict.fromkeys(fields.get("null_keys", ())))
    return config


def hub_ids_of(name: str) -> list[str]:
    return [hub_id for owner, hub_id in _hub_ids().values() if owner == name]


def name_of_hub_id(hub_id: str) -> str | None:
    name, _ = _hub_ids().get(hub_id.lower(), (None, None))
    return name


@cache
def _hub_ids() -> dict[str, tuple[str, str]]:
    pairs = map(str.split, (FOLDER / "hub_ids.txt").read_text(encoding="utf-8").splitlines())
    return {hub_id.lower(): (name, hub_id) for name, hub_id in pairs}
