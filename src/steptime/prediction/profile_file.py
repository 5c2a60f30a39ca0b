"""Reads and writes profiles as TOML."""

import json
import math
import os
import re
import tomllib
from dataclasses import MISSING, asdict, fields
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from steptime.prediction.constants import DECLARED, RETIRED
from steptime.prediction.evidence import Evidence
from steptime.prediction.fit_record import DeviceFit, Fit, Values
from steptime.spec.device import CATALOGUE, all_devices
from steptime.spec.errors import SteptimeError, suggest

FORMAT_VERSION = 1
_DEVICE_FACTS = ("generation", "type")
# Far beyond any machine, and near enough to keep every formula finite.
_WIDEST_FACTOR = 1e6


def read_fit(path: Path) -> Fit:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        _check(document)
    except OSError as error:
        raise SteptimeError(f"cannot read the profile {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise SteptimeError(f"the profile {path} is not UTF-8 TOML: {error}. `steptime calibrate` writes one") from None
    except SteptimeError as error:
        raise SteptimeError(f"the profile {path}: {error}") from None
    return fit_from(document)


def fit_from(document: dict[str, Any]) -> Fit:
    """The fit in a document that is known to be sound."""
    sections, hosts = document.get("device", {}), document.get("host", {})
    devices = {}
    for name in dict.fromkeys([*sections, *(name for by_device in hosts.values() for name in by_device)]):
        section = sections.get(name, {})
        devices[name] = DeviceFit(
            section.get("generation") or next(device.generation for device in all_devices() if device.name == name),
            section.get("type", "gpu"),
            _known(section),
            {host: _known(by_device[name]) for host, by_device in hosts.items() if name in by_device},
        )
    evidence = tuple(Evidence(**item) for item in document.get("evidence", ()))
    return Fit(devices, evidence, document.get("fresh", False))


def write_fit(fit: Fit, path: Path, *, explain: bool = True) -> None:
    """Replace `path` in one step, so that a failure leaves the old profile whole."""
    check_target(path)
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(fit_text(fit, explain=explain), encoding="utf-8")
        draft.replace(target)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise SteptimeError(f"cannot write the profile {path}: {error.strerror}") from None


def check_target(path: Path) -> None:
    """Refuse a path that cannot be written, or that holds something other than a profile, such as the measurements."""
    if path.exists():
        if not path.is_file():
            raise SteptimeError(f"{path} is not a file; give --output a file name")
        with path.open("rb") as file:
            start = file.read(2**16)
        if start.strip() and not re.search(rb"steptime profile|^\[(device|host)\.", start, re.MULTILINE):
            raise SteptimeError(f"{path} exists and is not a profile; give --output another name")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise SteptimeError(f"cannot write the profile {path}: {folder} is not a writable folder")


def fit_text(fit: Fit, *, explain: bool = True) -> str:
    """`explain` adds each constant's meaning to its unit."""
    rest = "keep their generic priors" if fit.fresh else "come from the shipped profiles"
    lines = [f"# A steptime profile. Constants that are not listed {rest}.", f"version = {FORMAT_VERSION}"]
    lines += ["fresh = true"] * fit.fresh
    for name, device in sorted(fit.devices.items()):
        lines += ["", f"[device.{_key(name)}]", f"generation = {_toml(device.generation)}"]
        lines += [] if name in _catalogue_names() else [f"type = {_toml(device.type)}"]
        lines += _constant_lines(device.constants, explain)
        for host, values in sorted(device.hosts.items()):
            lines += ["", f"[host.{_key(host)}.{_key(name)}]", *_constant_lines(values, explain)]
    lines += ["", "# Intervals come from these: 90% of held-out times lay within a factor `spread` of the prediction."]
    for item in fit.evidence:
        lines += ["", "[[evidence]]"]
        lines += [f"{name} = {_toml(value)}" for name, value in asdict(item).items() if value is not None]
    return "\n".join(lines) + "\n"


def _constant_lines(values: Values, explain: bool) -> list[str]:
    known = [constant for constant in DECLARED.values() if constant.name in values]
    return [
        f"{constant.name} = {_toml(values[constant.name])}  # {constant.unit}" + f". {constant.meaning}" * explain
        for constant in sorted(known)
    ]


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_key(name)} = {_toml(item)}" for name, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, float):
        return f"{value:.4g}"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _toml(name)


def _known(section: dict[str, Any]) -> Values:
    return {name: float(value) for name, value in section.items() if name in DECLARED}


def _catalogue_names() -> set[str]:
    return {path.stem for path in CATALOGUE.glob("*.toml")}


def _check(document: dict[str, Any]) -> None:
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise SteptimeError(f"it needs `version = {FORMAT_VERSION}` at the top; `steptime calibrate` writes a profile")
    if version > FORMAT_VERSION:
        raise SteptimeError(f"it has format version {version}; upgrade steptime to read it")
    _check_keys(document, {"version", "fresh", "device", "host", "evidence"}, "key")
    if not isinstance(document.get("fresh", False), bool):
        raise SteptimeError("fresh must be true or false")
    devices = _catalogue_names()
    for name, section in _tables(document.get("device", {}), "device").items():
        if section.get("type", "gpu") not in ("gpu", "cpu", "mps") or not isinstance(
            section.get("generation", ""), str
        ):
            raise SteptimeError(f"[device.{name}] needs a type of gpu, cpu or mps, and a generation in quotes")
        if "type" in section and section.get("generation"):
            devices.add(name)
        _check_keys([name], devices, "device")
        _check_constants({key: value for key, value in section.items() if key not in _DEVICE_FACTS}, "device", name)
    for host, by_device in _tables(document.get("host", {}), "host").items():
        for name, section in _tables(by_device, f"host.{host}").items():
            _check_keys([name], devices, "device")
            _check_constants(section, "host", f"{host}.{name}")
    _check_evidence(document.get("evidence", []))


def _tables(value: object, place: str) -> dict[str, dict[str, Any]]:
    if not isinstance(value, dict) or not all(isinstance(item, dict) for item in value.values()):
        raise SteptimeError(f"[{place}] holds a bare value; constants go in [device.DEVICE] or [host.HOST.DEVICE]")
    return value


def _check_keys(names: Any, known: set[str], what: str) -> None:
    for name in names:
        if name not in known:
            hint = suggest(name, known) or " If a newer steptime wrote it, upgrade."
            raise SteptimeError(f"unknown {what} {name!r}.{hint}")


def _check_constants(section: dict[str, Any], scope: str, place: str) -> None:
    _check_keys(section, DECLARED.keys() | RETIRED, "constant")
    for name, value in section.items():
        if name in RETIRED:
            continue
        constant = DECLARED[name]
        if constant.scope != scope:
            home = "[host.HOST.DEVICE]" if constant.scope == "host" else "[device.DEVICE]"
            raise SteptimeError(f"{name} describes a {constant.scope}; move it to {home}")
        least, most = constant.prior / _WIDEST_FACTOR, min(constant.maximum, constant.prior * _WIDEST_FACTOR)
        if type(value) not in (int, float) or not least <= value <= most:
            raise SteptimeError(f"{name} in [{scope}.{place}] is {value!r}; give a number from {least:g} to {most:g}")


def _check_evidence(items: object) -> None:
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise SteptimeError("evidence must be a list of [[evidence]] tables")
    for item in items:
        _check_keys(item, {field.name for field in fields(Evidence)}, "evidence key")
        if absent := [field.name for field in fields(Evidence) if field.default is MISSING and field.name not in item]:
            raise SteptimeError(f"an [[evidence]] table lacks {absent[0]}; calibrate again")
    try:
        records = TypeAdapter(list[Evidence]).validate_json(json.dumps(items, default=repr), strict=True)
    except ValidationError as error:
        raise SteptimeError(
            f"{error.errors()[0]['loc'][1]} in an [[evidence]] table is broken; calibrate again"
        ) from None
    for record in records:
        spreads = (record.spread, record.new_model_spread or 1)
        sizes = (record.rows, *(bound for bounds in record.ranges.values() for bound in bounds))
        if not all(1 <= spread < _WIDEST_FACTOR for spread in spreads) or not all(
            0 < size < math.inf for size in sizes
        ):
            raise SteptimeError("an [[evidence]] table has a spread under 1 or a size that is not positive")
