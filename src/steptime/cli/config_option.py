"""The --from-config flag, which predict, measure and plan share."""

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


def read_and_report(path: Path) -> "Config":
    """Read a training config, and tell the user how it was read."""
    from steptime.api.from_config import read_config

    config = read_config(path)
    for note in config.notes():
        say(note)
    return config
