"""A config's keys, read one by one, so that whatever nobody read can be reported."""

import json
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

import yaml

from steptime.formats.configs.effects import FUSED_KERNELS, UNKNOWN, Effect, Label
from steptime.spec.errors import SteptimeError
from steptime.spec.text import decode_text

T = TypeVar("T")

MAX_BYTES = 2**20
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".pkl", ".pickle")
_TRUE, _FALSE = ("true", "yes", "on", "y", "t", "1"), ("false", "no", "off", "n", "f", "0", "none", "")


@dataclass
class Findings:
    """What a config and the files that it points to say."""

    fields: dict[str, Any] = field(default_factory=dict)
    #: Settings that may move time or memory either way.
    unmodelled: list[str] = field(default_factory=list)
    #: Settings that are not modelled either, but can only save some time and memory.
    savings: list[str] = field(default_factory=list)
    #: How far each of those two kinds can move memory.
    effects: dict[str, Effect] = field(default_factory=dict)
    #: Keys of the file itself that its reader has never seen.
    unknown_keys: list[str] = field(default_factory=list)
    #: The fields that took the tool's default.
    assumed: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    #: Remarks that go with every answer, as warnings.
    cautions: list[str] = field(default_factory=list)
    max_steps: int | None = None
    #: An epoch ends after these, or sooner if the data runs out.
    max_epoch_steps: int | None = None
    #: Completions for each prompt of the dataset.
    generations: int = 1
    #: Samples in a step, where the tool derives the accumulation from that.
    global_batch: int | None = None
    #: Samples hold images, though no config says how many.
    has_images: bool = False
    #: bf16 gives way to fp16 on a GPU that lacks it.
    follows_device: bool = False
    #: The default LoRA targets are peft's, which differ by family.
    targets_follow_model: bool = False
    #: Every row is padded to the cap, however short its sample.
    pads_to_cap: bool = False
    #: False for a config that came as bytes, whose paths mean nothing here and are never opened.
    reads_files: bool = True
    #: Fields that flags decide, and on which the meaning of other keys depends.
    overrides: Mapping[str, Any] = field(default_factory=dict)


class Settings:
    """One mapping of a config. A key that is null counts as omitted. Where several keys are named, the first wins."""

    def __init__(self, values: Mapping[Any, Any], path: Path, found: Findings | None = None, prefix: str = "") -> None:
        self.values = {str(key): value for key, value in values.items() if value is not None}
        self.nulls = {str(key) for key, value in values.items() if value is None}
        self.path, self.found, self.prefix = path, found or Findings(), prefix
        self._read: set[str] = set()

    @property
    def fields(self) -> dict[str, Any]:
        """The fields of the case that have been set so far."""
        return self.found.fields

    def get(self, *keys: str) -> Any:
        self._read.update(keys)
        return next((self.values[key] for key in keys if key in self.values), None)

    def has(self, *keys: str) -> bool:
        return any(key in self.values for key in keys)

    def enabled(self, *keys: str) -> bool:
        """Whether any of `keys` holds something other than false, zero or nothing."""
        return any([_is_set(self.get(key)) for key in keys])  # noqa: C419 (every key must count as read)

    def flag(self, *keys: str, default: bool = False) -> bool:
        value = self.get(*keys)
        if value is None:
            return default
        if not isinstance(value, int | str) or str(value).strip().lower() not in (*_TRUE, *_FALSE):
            raise self.invalid(keys, "true or false")
        return _is_set(value)

    def number(self, *keys: str, default: float = 0) -> float:
        value = self.get(*keys)
        try:
            # YAML 1.1 reads 2e-4 as text.
            number = default if value is None else float(value)
        except (TypeError, ValueError, OverflowError):
            raise self.invalid(keys, "a number") from None
        if isinstance(value, bool) or not abs(number) <= 1e18:
            raise self.invalid(keys, "a number")
        return number

    def count(self, *keys: str, default: int = 1) -> int:
        number = self.number(*keys, default=default)
        if number < 1 or number != int(number):
            raise self.invalid(keys, "a whole number of at least 1")
        return int(number)

    def text(self, *keys: str, default: str = "") -> str:
        value = self.get(*keys)
        if isinstance(value, list | dict):
            raise self.invalid(keys, "a single value")
        return default if value is None else str(value).strip()

    def names(self, *keys: str) -> list[str]:
        """A list, or one text with commas or spaces in it."""
        value = self.get(*keys)
        parts = value if isinstance(value, list) else [value] if _is_set(value) else []
        if any(isinstance(part, list | dict) for part in parts):
            raise self.invalid(keys, "a list of names")
        return [name for part in parts for name in re.split(r"[,\s]+", str(part)) if name]

    def section(self, *keys: str) -> "Settings":
        """A nested mapping: written in place, as JSON text, or in a file that the key names."""
        value, path = self.get(*keys), self.path
        if isinstance(value, str) and value.lstrip().startswith("{"):
            value = _parse(value, path)
        elif isinstance(value, str) and _is_set(value) and not self.found.reads_files:
            self.unmodelled(keys[0], f"in {value}, which was not opened")
            value = {}
        elif isinstance(value, str) and _is_set(value):
            located = self.locate(value)
            if located is None:
                raise SteptimeError(
                    f"{self.path}: {self._name(keys)} points to {value}, which is neither under the working directory "
                    "nor beside or above this file; run from the folder that you train in"
                )
            value, path = load_mapping(located), located
        if _is_set(value) and not isinstance(value, dict):
            raise self.invalid(keys, "a mapping or a file's path")
        return Settings(value if isinstance(value, dict) else {}, path, self.found, f"{self._name(keys)}.")

    def locate(self, name: str) -> Path | None:
        """The tools resolve paths from where they are launched, which is often a folder above the config."""
        if not self.found.reads_files:
            return None
        folders = (Path(), *self.path.absolute().parents)
        try:
            return next((path for folder in folders if (path := folder / Path(name).expanduser()).exists()), None)
        except (OSError, ValueError, RuntimeError):
            return None

    def put(self, name: str, value: T, *keys: str) -> T:
        """Set a field of the case. It counts as the tool's default when the file has none of `keys`."""
        self.fields[name] = value = self.found.overrides.get(name, value)
        if name in self.found.assumed:
            self.found.assumed.remove(name)
        if keys and not self.has(*keys) and name not in self.found.overrides:
            self.found.assumed.append(name)
        return value

    def put_count(self, name: str, *keys: str, default: int) -> int:
        return self.put(name, self.count(*keys, default=default), *keys)

    def remark(self, sentence: str) -> None:
        self.found.remarks.append(sentence)

    def unmodelled(self, key: str, what: str = "", effect: Effect = UNKNOWN) -> None:
        """Report a setting that no field describes, with how far it can move memory."""
        self._read.add(key)
        self.found.unmodelled.append(self._described(key, what, effect))

    def saving(self, *keys: str, effect: Effect = FUSED_KERNELS, what: str = "") -> None:
        """Report those of `keys` that are enabled as settings that are not modelled, but can only save."""
        self.found.savings.extend(self._described(key, what, effect) for key in keys if self.enabled(key))

    def finish(self, harmless: str = "", labels: Mapping[str, Label] | None = None) -> None:
        """Report each enabled key that nobody read, unless one of the patterns in `harmless` matches it.

        A key that we have never seen may well cost memory, so it is reported too. `labels` says what a pattern means.
        """
        patterns = harmless.split()
        for key, value in self.values.items():
            if key in self._read or not _is_set(value) or any(fnmatchcase(key, each) for each in patterns):
                continue
            label = next((label for each, label in (labels or {}).items() if fnmatchcase(key, each)), None)
            self.unmodelled(key, *label or ())
            if not (label or self.prefix):
                self.found.unknown_keys.append(key)

    def _described(self, key: str, what: str, effect: Effect) -> str:
        name = self.prefix + key + (f" ({what})" if what else "")
        self.found.effects[name] = effect
        return name

    def invalid(self, keys: tuple[str, ...], expected: str) -> SteptimeError:
        value = reprlib.repr(self.get(*keys))[:80]
        return SteptimeError(f"{self.path}: {self._name(keys)} is {value}; it should be {expected}")

    def _name(self, keys: tuple[str, ...]) -> str:
        return self.prefix + next((key for key in keys if key in self.values), keys[0])


def load_mapping(path: Path) -> dict[Any, Any]:
    """The top-level mapping of a YAML or JSON file."""
    if path.suffix.lower() in _PICKLE_SUFFIXES:
        raise _pickled(path)
    try:
        with path.open("rb") as file:
            return parse_mapping(file.read(MAX_BYTES + 1), path)
    except OSError as error:
        raise SteptimeError(f"cannot read the config {path}: {error.strerror}") from None


def parse_mapping(raw: bytes, path: Path) -> dict[Any, Any]:
    """The same for a file's bytes. `path` only names it."""
    if raw.startswith((b"PK\x03\x04", b"\x80")):
        raise _pickled(path)
    if len(raw) > MAX_BYTES:
        raise SteptimeError(f"{path} is over 1 MiB, too large for a training config")
    values = _parse(decode_text(raw, path), path)
    if not isinstance(values, dict) or not values:
        raise SteptimeError(f"{path} holds no settings; give a YAML or JSON training config")
    return values


def _pickled(path: Path) -> SteptimeError:
    return SteptimeError(
        f"{path} is a pickle, which could run code, so it is never opened; "
        "give the YAML or JSON config, or save `args.to_json_string()` from your training script"
    )


def _parse(text: str, path: Path) -> Any:
    try:
        try:
            return json.loads(text)
        except json.JSONDecodeError:
            # YAML would accept broken JSON too, but read a comment in it as part of a key.
            if path.suffix.lower() == ".json":
                raise
            return yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SteptimeError(f"{path}{line}: not plain YAML or JSON: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise SteptimeError(f"{path} is not plain YAML or JSON: {str(error).splitlines()[0]}") from None


def _is_set(value: object) -> bool:
    return value.strip().lower() not in _FALSE if isinstance(value, str) else bool(value)
