"""The files of the page."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from steptime.spec.device import Device
from steptime.ui.form import describe_form

_FOLDER = Path(__file__).with_name("page")


def page_files(backend: Literal["served", "exported"], devices: Iterable[Device]) -> dict[str, bytes]:
    """Contents by name. The two forms of the page differ in their backend.js, which says who answers."""
    paths = [path for folder in (_FOLDER, _FOLDER / backend) for path in folder.iterdir() if path.is_file()]
    return {path.name: path.read_bytes() for path in paths} | {"form.json": json.dumps(describe_form(devices)).encode()}
