"""Reads and writes profiles as TOML."""

import json
import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from steptime.prediction.constants import DECLARED
from steptime.prediction.evidence import BlindErrors, Evidence
from steptime.prediction.fit_record import DeviceFit, Fit, Values
from steptime.prediction.profile_check import FORMAT_VERSION, catalogue_names, check_profile
from steptime.spec.case import CASE_TYPES
from steptime.spec.device import load_device
from steptime.spec.errors import SteptimeError
from steptime.spec.toml_file import read_toml
from steptime.spec.whole_file import write_whole


def read_fit(path: Path) -> Fit:
    document = read_toml(path, "the profile", FORMAT_VERSION)
    try:
        check_profile(document)
    except SteptimeError as error:
        raise SteptimeError(f"the profile {path}: {error}") from None
    return fit_from(document)


def fit_from(document: dict[str, Any]) -> Fit:
    """The fit in a document that is known to be sound."""
    sections, hosts = document.get("device", {}), document.get("host", {})
    devices = {}
    for name in dict.fromkeys([*sections, *(name for by_device in hosts.values() for name in by_device)]):
        section = sections.get(name, {})
        if not section.get("generation"):
            device = load_device(name)
            section = section | {"generation": device.generation, "type": device.type}
        devices[name] = DeviceFit(
            section["generation"],
            section.get("type", "gpu"),
            known_values(section),
            {host: known_values(by_device[name]) for host, by_device in hosts.items() if name in by_device},
        )
    return Fit(
        devices,
        tuple(map(_evidence, document.get("evidence", ()))),
        document.get("fresh", False),
        known_values(document.get("engine", {})),
        tuple(BlindErrors(**item) for item in document.get("blind", ())),
    )


def _evidence(item: dict[str, Any]) -> Evidence:
    """The first release kept a generation's engine and metrics among its choices, and knew one training engine."""
    seen = dict(item["seen"])
    engines, metrics = seen.pop("engine", ()), seen.pop("metric", ())
    case_type = CASE_TYPES.get(item["workload"])
    field = case_type.model_fields.get("engine") if case_type else None
    engine = engines[0] if engines else field.default if field else ""
    return Evidence(**{"engine": engine, "spreads": dict.fromkeys(metrics, item["spread"]), **item, "seen": seen})


def write_fit(fit: Fit, path: Path, *, explain: bool = True) -> None:
    """Replace `path` in one step, so that a failure leaves the old profile whole."""
    check_target(path)
    try:
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SteptimeError(f"cannot write the profile {path}: {error.strerror}") from None
    write_whole(path, fit_text(fit, explain=explain))


def check_target(path: Path) -> None:
    """Refuse a path that cannot be written, or that holds something other than a profile, such as the measurements."""
    if path.exists():
        if not path.is_file():
            raise SteptimeError(f"{path} is not a file; give --output a file name")
        with path.open("rb") as file:
            start = file.read(2**16)
        if start.strip() and not re.search(rb"steptime profile|^\[(device\.|host\.|engine\])", start, re.MULTILINE):
            raise SteptimeError(f"{path} exists and is not a profile; give --output another name")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise SteptimeError(f"cannot write the profile {path}: {folder} is not a writable folder")


def fit_text(fit: Fit, *, explain: bool = True) -> str:
    """`explain` adds each constant's meaning to its unit."""
    rest = "keep their generic priors" if fit.fresh else "come from the shipped profiles"
    lines = [f"# A steptime profile. Constants that are not listed {rest}.", f"version = {FORMAT_VERSION}"]
    if fit.fresh:
        lines.append("fresh = true")
    if fit.engine:
        lines += ["", "[engine]", *_constant_lines(fit.engine, explain)]
    for name, device in sorted(fit.devices.items()):
        lines += ["", f"[device.{toml_key(name)}]", f"generation = {toml_value(device.generation)}"]
        if device.type != "gpu" or name not in catalogue_names():
            lines.append(f"type = {toml_value(device.type)}")
        lines += _constant_lines(device.constants, explain)
        for host, values in sorted(device.hosts.items()):
            lines += ["", f"[host.{toml_key(host)}.{toml_key(name)}]", *_constant_lines(values, explain)]
    lines += ["", "# Intervals come from these: 90% of held-out times lay within a factor `spread` of the prediction."]
    for item in fit.evidence:
        lines += ["", "[[evidence]]", *_record_lines(item)]
    for errors in fit.blind:
        lines += ["", "[[blind]]", *_record_lines(errors)]
    return "\n".join(lines) + "\n"


def _record_lines(record: Evidence | BlindErrors) -> list[str]:
    return [f"{name} = {toml_value(value)}" for name, value in asdict(record).items() if _is_set(name, value)]


def _is_set(name: str, value: object) -> bool:
    return value is not None and (bool(value) or name not in ("engine", "spreads"))


def _constant_lines(values: Values, explain: bool) -> list[str]:
    comments = {known.name: f"{known.unit}. {known.meaning}" if explain else known.unit for known in DECLARED.values()}
    return [f"{name} = {toml_value(value)}  # {comments[name]}" for name, value in sorted(values.items())]


def toml_value(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{toml_key(name)} = {toml_value(item)}" for name, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(toml_value, value))}]"
    if isinstance(value, float):
        return f"{value:.4g}"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def toml_key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else toml_value(name)


def known_values(section: dict[str, Any]) -> Values:
    return {name: float(value) for name, value in section.items() if name in DECLARED}
