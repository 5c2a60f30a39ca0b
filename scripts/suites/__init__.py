"""One module for each suite of public measurements. Each has a `SUITE`, and a layer of its name in the profile."""

import csv
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import partial
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Any

from steptime.calibration.suite import PublicRun, PublicSuite, PublicTable
from steptime.formats.cases import read_cases
from steptime.prediction.layers import BASE, FOLDER
from steptime.spec.case import FIELD_NAMES
from steptime.spec.metrics import METRICS

NAMES = sorted(module.name for module in iter_modules(__path__))
_HINTS = ("stated_memory_bytes",)


def load_suite(name: str) -> PublicSuite:
    suite: PublicSuite = import_module(f"suites.{name}").SUITE
    return suite


def layer_path(name: str) -> Path:
    return BASE if name == "base" else FOLDER / f"{name}.toml"


def cases(path: str, hosts: str = "*", **options: Any) -> PublicTable:
    """The rows of FOLDER/cases/PATH whose host matches `hosts`. `options` are those of `PublicTable`."""
    return PublicTable(partial(_read, path, hosts), **options)


def _read(path: str, hosts: str, folder: Path) -> Iterator[PublicRun]:
    table = folder / "cases" / path
    with table.open(newline="", encoding="utf-8") as file:
        for cells, row in zip(csv.DictReader(file), read_cases(table), strict=True):
            if fnmatchcase(cells["host"], hosts):
                # A setting that steptime has no field for makes it another run, unless it is a size of 1.
                lost = [name for name, cell in row.cells.items() if name not in (*FIELD_NAMES, *_HINTS) and cell != "1"]
                metrics = {name: float(cell) for name, cell in cells.items() if cell and name in METRICS}
                yield PublicRun(cells["kind"], None if lost else row.case, metrics)
