"""The shipped profile: a base of kernel constants, and over it one layer for each suite of public measurements.

Parsing every layer would take longer than a prediction. `write_fit` puts a blank line between tables and one key on
each line, so a prediction picks the few tables that it needs by their text, and parses only those.
"""

from functools import cache, lru_cache
from pathlib import Path

import tomli

from steptime.prediction.fit_record import Fit, Values
from steptime.prediction.profile_file import fit_from, known_values, toml_key, toml_value

FOLDER = Path(__file__).with_name("profiles")
BASE = FOLDER / "shipped.toml"

#: Files, the lowest first.
Layers = tuple[Path, ...]


@cache
def shipped_layers() -> Layers:
    return (BASE, *sorted(path for path in FOLDER.glob("*.toml") if path != BASE))


@lru_cache(maxsize=512)
def read_part(layers: Layers, *headers: str, **keys: str) -> Fit:
    """The tables that start with one of `headers`, and in which `keys` have the given values."""
    fit = Fit()
    for path in layers:
        if text := _text(path, headers, keys):
            fit = fit_from(tomli.loads(text)).over(fit)
    return fit


def read_host(layers: Layers, host: str) -> dict[str, Values]:
    """A host's constants with each device."""
    found: dict[str, Values] = {}
    for path in layers:
        tables = tomli.loads(_text(path, (f"[host.{toml_key(host)}.",), {}))
        for device, section in tables.get("host", {}).get(host, {}).items():
            found[device] = found.get(device, {}) | known_values(section)
    return found


def _text(path: Path, headers: tuple[str, ...], keys: dict[str, str]) -> str:
    lines = [f"\n{name} = {toml_value(value)}\n" for name, value in keys.items()]
    return "".join(
        table for table in _tables(path) if table.startswith(headers) and all(line in table for line in lines)
    )


@cache
def _tables(path: Path) -> list[str]:
    return [f"{table}\n" for table in path.read_text(encoding="utf-8").split("\n\n")]
