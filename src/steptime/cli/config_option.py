"""The --from-config flag, which predict, measure and plan share."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from steptime.cli.options import say

if TYPE_CHECKING:
    from steptime.api.from_config import Config

ConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--from-config",
        metavar="FILE",
        help="An Axolotl, LLaMA-Factory, ms-swift, torchtune, TRL or Trainer config. Flags override it.",
    ),
]


@contextmanager
def reported_after(path: Path, fields: Mapping[str, object]) -> Iterator["Config"]:
    """Read a training config. How it was read is told at the end, so that the answer comes first."""
    from steptime.api.from_config import read_config

    config = read_config(path).under(fields)
    try:
        yield config
    finally:
        for note in config.notes():
            say(note)


def read_and_report(path: Path, fields: Mapping[str, object]) -> "Config":
    """For a slow command, which tells at once how the config was read."""
    with reported_after(path, fields) as config:
        return config
