"""Where a sweep's cases come from: a bundled suite, a TOML file in the same format, or a table."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_args

from steptime.formats.cases import read_cases
from steptime.formats.field_cells import beside
from steptime.measurement.environment import Hardware, TorchDevice, resolved_name
from steptime.spec.case import CASE_TYPES, Case
from steptime.spec.device import LOCAL
from steptime.spec.errors import SteptimeError, either, suggest
from steptime.spec.fields import MAX_SWEEP_CASES, choices, expand
from steptime.spec.paths import user_path
from steptime.spec.toml_file import read_toml

SUITES = Path(__file__).with_name("suites")
FORMAT_VERSION = 1
_KEYS = ("version", "description", "defaults", "case")
_DEVICE_TYPES = get_args(TorchDevice)


class SuiteEntry(NamedTuple):
    case: Case
    #: The device types that it is meant for.
    only: tuple[str, ...] = _DEVICE_TYPES


class Suite(NamedTuple):
    entries: list[SuiteEntry]
    #: These override the entries' own.
    fields: Mapping[str, object]
    #: A bundled suite serves every machine, so it drops the cases that need more GPUs than there are.
    bundled: bool = False

    def cases_for(self, hardware: Hardware, note: Callable[[str], object]) -> list[Case]:
        """The cases meant for `hardware`. Those of a table from another machine are moved to this one."""
        entries = _moved_to(hardware, self.entries, note)
        cases = [case for case, only in _override(entries, self.fields) if hardware.type in only]
        if self.bundled and "gpus" not in self.fields:
            devices = hardware.devices if hardware.type == "cuda" else 1
            if too_wide := sum(case.gpus > devices for case in cases):
                note(f"Left out {too_wide} cases that need more GPUs than this machine has.")
            cases = [case for case in cases if case.gpus <= devices]
        if not cases:
            raise SteptimeError(f"none of the cases is meant for the device at hand, {hardware.name}")
        return cases


def _moved_to(hardware: Hardware, entries: list[SuiteEntry], note: Callable[[str], object]) -> list[SuiteEntry]:
    names = dict.fromkeys(case.device for case, _ in entries if case.device not in (None, LOCAL, hardware.type))
    if foreign := [name for name in names if name and resolved_name(name) != hardware.name]:
        note(f"Cases written for {', '.join(foreign)} are measured on {hardware.name}.")
    return [
        SuiteEntry(case.replace(device=None, host=None, price=None) if case.device in foreign else case, only)
        for case, only in entries
    ]


def suite_names() -> list[str]:
    return sorted(path.stem for path in SUITES.glob("*.toml"))


def load_suite(source: str | Path, fields: Mapping[str, object], note: Callable[[str], object]) -> Suite:
    """`fields` override the source's in every case whose kind has them, and a list among them is a sweep."""
    if bundled := str(source) in suite_names():
        entries = read_suite(SUITES / f"{source}.toml")
    elif not (path := user_path(source)).exists() and str(source) != "-":
        hint = suggest(str(source), suite_names()) or f" The suites are {either(suite_names())}."
        raise SteptimeError(f"{source} is neither a file nor a suite.{hint}")
    else:
        entries = read_suite(path) if path.suffix.lower() == ".toml" else _read_table(path, note)
    if not entries:
        raise SteptimeError(f"{source} holds no cases")
    # A bad field is reported now, and not once torch has loaded.
    _override(entries, fields)
    return Suite(entries, fields, bundled)


def _read_table(path: Path, note: Callable[[str], object]) -> list[SuiteEntry]:
    entries = []
    for row in read_cases(path, note):
        if row.case is None:
            raise SteptimeError(f"{path}, line {row.line}: {row.error}")
        entries.append(SuiteEntry(row.case))
    return entries


def read_suite(path: Path) -> list[SuiteEntry]:
    document = read_toml(path, "the sweep", FORMAT_VERSION)
    if unknown := [key for key in document if key not in _KEYS]:
        raise SteptimeError(f"{path}: unknown key {unknown[0]!r}; fields go under [defaults] or [[case]]")
    defaults, tables = document.get("defaults", {}), document.get("case", [])
    if not (isinstance(tables, list) and all(isinstance(table, dict) for table in (defaults, *tables))):
        raise SteptimeError(f"{path}: write shared fields under [defaults], and each group of cases under [[case]]")
    entries: list[SuiteEntry] = []
    for number, table in enumerate(tables, 1):
        try:
            entries += _expand_table(defaults | table, path.parent)
        except SteptimeError as error:
            raise SteptimeError(f"{path}, [[case]] {number}: {error}") from None
        if len(entries) > MAX_SWEEP_CASES:
            raise SteptimeError(f"{path} has over {MAX_SWEEP_CASES:,} cases; shorten its lists")
    return entries


def _expand_table(fields: dict[str, Any], folder: Path) -> list[SuiteEntry]:
    only = tuple(map(str, choices("only", fields.pop("only", _DEVICE_TYPES))))
    if wrong := [name for name in only if name not in _DEVICE_TYPES]:
        raise SteptimeError(f"only cannot be {wrong[0]!r}: it should be {either(_DEVICE_TYPES)}")
    for name in fields.keys() & {"model", "device"}:
        fields[name] = [beside(folder, item) if isinstance(item, str) else item for item in choices(name, fields[name])]
    if "op" in fields:
        fields.setdefault("kind", "op")
    return [SuiteEntry(case, only) for case in expand(**fields)]


def _override(entries: list[SuiteEntry], fields: Mapping[str, object]) -> list[SuiteEntry]:
    if not fields:
        return entries
    known = {name for kind in {entry.case.kind for entry in entries} for name in CASE_TYPES[kind].model_fields}
    if unused := [name for name in fields if name not in known]:
        raise SteptimeError(f"none of these cases has a field {unused[0]}; remove it")
    # Cases that differed only in an overridden field are now the same, and run once.
    merged: dict[SuiteEntry, None] = {}
    for case, only in entries:
        kept = {name: [value] for name, value in case.given().items()} | {"kind": [case.kind]}
        own = {name: value for name, value in fields.items() if name in type(case).model_fields}
        merged |= dict.fromkeys(SuiteEntry(changed, only) for changed in expand(**kept | own))
    return list(merged)
