"""A file that was dropped on the page or pasted into it: a training config, or a model's config.json."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steptime.api.from_config import Config
from steptime.formats.configs.read import read_training_bytes
from steptime.formats.configs.settings import parse_mapping
from steptime.reporting.settings import as_typed
from steptime.spec.errors import SteptimeError
from steptime.ui.fields import OF_THE_DEVICE, catalogue_model, read_fields
from steptime.ui.unmodelled import Unmodelled

# A config says nothing of the device. The example stands in for a model or device that the page cannot resolve.
_STAND_INS = {"model": "llama-3.1-8b", "device": "h100-sxm"}
# Axolotl and ms-swift have a model_type too, beside one of these.
_NAMES_A_MODEL = ("base_model", "model")


def describe_file(
    raw: bytes, name: str, tool: str | None, kind: str, typed: Mapping[str, str], scratch: Path
) -> dict[str, Any]:
    """The tab and the fields that the file leads to, given those that were `typed` before, with notes on it."""
    values = parse_mapping(raw, Path(name))
    if "model_type" in values and values.keys().isdisjoint(_NAMES_A_MODEL) and not tool:
        pasted = json.dumps(values, separators=(",", ":"), default=str)
        return {"kind": kind, "fields": {**typed, "model": pasted}, "notes": [f"Read {name} as a model's config."]}
    try:
        config = Config(**vars(read_training_bytes(raw, name, tool)))
    except SteptimeError as error:
        raise SteptimeError(_without_flags(str(error))) from None
    named_model = str(config.fields.get("model", ""))
    model = catalogue_model(named_model)
    device = _usable_device(typed.get("device", ""), scratch)
    (case,) = config.cases(model=model or _STAND_INS["model"], device=device)
    fields = {field: as_typed(value) for field, value in case.given().items() if field != "kind"}
    fields |= {field: text for field, text in typed.items() if field in OF_THE_DEVICE and kind == case.kind}
    fields |= {"model": model or named_model, "device": typed.get("device", "")}
    fields["unmodelled"] = Unmodelled.of_config(config).as_text()
    notes = config.notes()
    if not model:
        notes.append("Its model is not in the catalogue, and no path in it is opened. Paste the model's config.json.")
    if config.has_images and not model:
        notes.append("It may train on images. If so, set Images too.")
    if any("was not opened" in setting for setting in config.unmodelled):
        notes.append("Files that it points to are not opened here. Set Sharding and Offload to what they say.")
    if "gpus" not in config.fields:
        notes.append("It does not say how many GPUs there are, so check that field.")
    return {"kind": case.kind, "fields": fields, "notes": notes}


def _usable_device(text: str, scratch: Path) -> str:
    try:
        return str(read_fields("train", _STAND_INS | {"device": text}, scratch).case.device)
    except SteptimeError:
        return _STAND_INS["device"]


def _without_flags(message: str) -> str:
    """The readers end some messages with how to name the tool on the command line."""
    for advice in (" Give its settings as flags", " Name the tool"):
        if advice in message:
            return f"{message.partition(advice)[0]} Choose its tool here and read it again, or fill in the fields."
    return message
