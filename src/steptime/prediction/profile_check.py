"""Finds the faults in a profile that someone edited by hand."""

import json
import math
from dataclasses import MISSING, fields
from typing import Any

from pydantic import TypeAdapter, ValidationError

from steptime.prediction.constants import DECLARED, RETIRED
from steptime.prediction.evidence import BlindErrors, Evidence
from steptime.spec.device import CATALOGUE
from steptime.spec.errors import SteptimeError, suggest

FORMAT_VERSION = 1
_DEVICE_FACTS = ("generation", "type")
_TABLE_OF_SCOPE = {"device": "[device.DEVICE]", "engine": "[engine]", "host": "[host.HOST.DEVICE]"}
# Far beyond any machine, and near enough to keep every formula finite.
_WIDEST_FACTOR = 1e6


def catalogue_names() -> set[str]:
    return {path.stem for path in CATALOGUE.glob("*.toml")}


def check_profile(document: dict[str, Any]) -> None:
    if type(document.get("version")) is not int:
        raise SteptimeError(f"it needs `version = {FORMAT_VERSION}` at the top; `steptime calibrate` writes a profile")
    _check_keys(document, {"version", "fresh", "engine", "device", "host", "evidence", "blind"}, "key")
    if not isinstance(document.get("fresh", False), bool):
        raise SteptimeError("fresh must be true or false")
    if not isinstance(document.get("engine", {}), dict):
        raise SteptimeError("engine must be a table, [engine], of constants")
    _check_constants(document.get("engine", {}), ("engine",), "engine")
    devices = catalogue_names()
    for name, section in _tables(document.get("device", {}), "device").items():
        if section.get("type", "gpu") not in ("gpu", "cpu", "mps") or not isinstance(
            section.get("generation", ""), str
        ):
            raise SteptimeError(f"[device.{name}] needs a type of gpu, cpu or mps, and a generation in quotes")
        if "type" in section and section.get("generation"):
            devices.add(name)
        _check_keys([name], devices, "device")
        constants = {key: value for key, value in section.items() if key not in _DEVICE_FACTS}
        _check_constants(constants, ("device",), f"device.{name}")
    for host, by_device in _tables(document.get("host", {}), "host").items():
        for name, section in _tables(by_device, f"host.{host}").items():
            _check_keys([name], devices, "device")
            _check_constants(section, ("host", "engine"), f"host.{host}.{name}")
    _check_evidence(document)


def _tables(value: object, place: str) -> dict[str, dict[str, Any]]:
    if not isinstance(value, dict) or not all(isinstance(item, dict) for item in value.values()):
        raise SteptimeError(f"[{place}] holds a bare value; constants go in [device.DEVICE] or [host.HOST.DEVICE]")
    return value


def _check_keys(names: Any, known: set[str], what: str) -> None:
    for name in names:
        if name not in known:
            hint = suggest(name, known) or " If a newer steptime wrote it, upgrade."
            raise SteptimeError(f"unknown {what} {name!r}.{hint}")


def _check_constants(section: dict[str, Any], scopes: tuple[str, ...], place: str) -> None:
    _check_keys(section, DECLARED.keys() | RETIRED, "constant")
    for name, value in section.items():
        if name in RETIRED:
            continue
        constant = DECLARED[name]
        if constant.scope not in scopes:
            what = "an engine" if constant.scope == "engine" else f"a {constant.scope}"
            raise SteptimeError(f"{name} describes {what}; move it to {_TABLE_OF_SCOPE[constant.scope]}")
        least, most = constant.prior / _WIDEST_FACTOR, min(constant.maximum, constant.prior * _WIDEST_FACTOR)
        if type(value) not in (int, float) or not least <= value <= most:
            raise SteptimeError(f"{name} in [{place}] is {value!r}; give a number from {least:g} to {most:g}")


def _records(items: object, table: str, record_type: Any) -> list[Any]:
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise SteptimeError(f"{table} must be a list of [[{table}]] tables")
    required = [field.name for field in fields(record_type) if field.default is field.default_factory is MISSING]
    for item in items:
        _check_keys(item, {field.name for field in fields(record_type)}, f"{table} key")
        if absent := [name for name in required if name not in item]:
            raise SteptimeError(f"one [[{table}]] table lacks {absent[0]}; calibrate again")
    if not items:
        return []
    try:
        records: list[Any] = TypeAdapter(list[record_type]).validate_json(json.dumps(items, default=repr), strict=True)
    except ValidationError as error:
        name = error.errors()[0]["loc"][1]
        raise SteptimeError(f"{name} in one [[{table}]] table is broken; calibrate again") from None
    for record in records:
        sizes = (record.rows, *(bound for bounds in record.ranges.values() for bound in bounds))
        if not all(0 < size < math.inf for size in sizes):
            raise SteptimeError(f"one [[{table}]] table has a size that is not positive")
    return records


def _check_evidence(document: dict[str, Any]) -> None:
    for item in _records(document.get("evidence", []), "evidence", Evidence):
        spreads = (item.spread, item.new_model_spread or 1, *item.spreads.values())
        if not all(1 <= spread < _WIDEST_FACTOR for spread in spreads):
            raise SteptimeError("one [[evidence]] table has a spread under 1, or far too large")
    for errors in _records(document.get("blind", []), "blind", BlindErrors):
        lists = errors.deciles.values()
        if not lists or not all(own and all(0 <= value < math.log(_WIDEST_FACTOR) for value in own) for own in lists):
            raise SteptimeError("one [[blind]] table has deciles that are missing, negative or far too large")
