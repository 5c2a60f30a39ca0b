"""What every importer shares: the user's flags, the count of rows, and the rows that were skipped."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeVar

from steptime.formats.table import AmbiguousCellError, Row
from steptime.spec.case import CASE_TYPES, BaseCase, Case
from steptime.spec.errors import SteptimeError, flag
from steptime.spec.metrics import TIMINGS, base_metric
from steptime.spec.other_names import catalogue_name
from steptime.spec.result import Cell, Result

Item = TypeVar("Item")
Fields = Mapping[str, Any]
# None stands for a custom case's own metrics.
_SIGNED = ("perplexity_change", None)


class BrokenRunError(SteptimeError):
    """A run of a known case that gave zero, NaN or nothing. It is no measurement, but `compare` must hear of it."""


class Skipped(NamedTuple):
    line: int
    reason: str
    #: What `line` counts: lines of text, or the items of a list.
    counted_in: str = "line"

    def __str__(self) -> str:
        return f"{self.counted_in} {self.line}: {self.reason}"


@dataclass
class Importing:
    """The reading of one file."""

    #: Fields that the user gave for what the file lacks.
    defaults: dict[str, Any]
    rows: int = 0
    skipped: list[Skipped] = field(default_factory=list)
    #: What the user should know, such as what was assumed. A dict keeps each once and in order.
    notes: dict[str, None] = field(default_factory=dict)
    #: The defaults that some case took.
    used: set[str] = field(default_factory=set)
    #: The results of the skipped rows that raised `BrokenRunError`, with their values as they were written.
    broken_runs: list[Result] = field(default_factory=list)

    def note(self, message: str) -> None:
        self.notes[message] = None

    def note_means(self) -> None:
        self.note("the file has no medians, so its means stand in for them")

    def note_lacking(self, fields: Iterable[str]) -> None:
        self.note(f"only for tracking; to calibrate on it too, give {' '.join(map(flag, fields))}")

    def each(self, rows: Iterable[Row], convert: Callable[[Row], Item | None]) -> Iterator[Item]:
        """`convert` of each row. A row that raises `SteptimeError`, or whose result is impossible, is skipped."""
        for row in rows:
            self.rows += 1
            try:
                if row.fault:
                    raise SteptimeError(row.fault)
                item = convert(row)
                if isinstance(item, Result):
                    self._check(item)
            except AmbiguousCellError as error:
                raise SteptimeError(f"{row.table.path}, {row.table.counted_in} {row.line}, {error}") from None
            except SteptimeError as error:
                self.skipped.append(Skipped(row.line, str(error), row.table.counted_in))
            else:
                if item is not None:
                    yield item

    def _check(self, result: Result) -> None:
        try:
            check_possible(result)
        except BrokenRunError:
            self.broken_runs.append(result)
            raise

    def case(self, kind: str, found: Fields, assumed: Fields | None = None) -> Case:
        """A case from what the file says, then from the user's flags, then from what the tool is known to do."""
        found = present(found)
        own = _fields_of(kind)
        given = {name: value for name, value in self.defaults.items() if name in own and name not in found}
        given.pop("kind", None)
        self.used.update(given)
        fields = present(assumed or {}) | given | found
        if "device" in fields:
            fields["device"] = catalogue_name(fields["device"])
        return _build(kind, tuple(fields.items()))

    def case_or_custom(self, kind: str, name: str, needs: Iterable[str], found: Fields, assumed: Fields) -> Case:
        """A case that can be predicted if all that it `needs` is known; else one called `name`, only for tracking."""
        found = present(found)
        known = present(assumed) | self.defaults | found
        lacking = [need for need in needs if need not in known]
        if not lacking:
            return self.case(kind, found, assumed)
        self.note_lacking(lacking)
        # A custom case has no such fields, so its name keeps apart what they would.
        given = [key for key in CASE_TYPES[kind].model_fields if key in self.defaults and key not in found]
        given = [key for key in given if key not in BaseCase.model_fields and key != "kind"]
        self.used.update(given)
        name = " ".join([name, *(f"{key}={self.defaults[key]}" for key in given)])
        common = {key: value for key, value in found.items() if key in BaseCase.model_fields}
        return self.case("custom", common, {"name": name})


def imported(case: Case, metrics: Mapping[str, float | None], tags: Mapping[str, Cell], **rest: Any) -> Result:
    """A result without the metrics and tags that the file left empty."""
    return Result(case, "imported", metrics=present(metrics), tags=present(tags), **rest)


def present(values: Mapping[str, Item | None]) -> dict[str, Item]:
    return {name: value for name, value in values.items() if value is not None}


def check_possible(result: Result) -> None:
    """Raises unless the metrics could have been measured."""
    metrics = result.metrics
    # `measure command` stores whatever numbers a program prints, a rate of 0 included.
    is_as_printed = result.source == "measured" and result.case.kind == "custom"
    for name, value in metrics.items():
        if not math.isfinite(value):
            raise BrokenRunError(f"{name} is {value}, not a finite number")
        is_impossible = value <= 0 if name in TIMINGS else value < 0 and base_metric(name) not in _SIGNED
        if is_impossible and result.source != "predicted" and not is_as_printed:
            raise BrokenRunError(f"{name} is {value:g}, which is impossible")
    if metrics.get("checks_passed", 0) > metrics.get("checks", math.inf) and not is_as_printed:
        raise SteptimeError("checks_passed is above checks")
    if result.source == "imported":
        for name in metrics.keys() & TIMINGS if len(metrics) > 1 else ():
            low, high = metrics.get(f"{name}_min", 0), metrics.get(f"{name}_max", math.inf)
            if not low * (1 - 1e-6) <= metrics[name] <= high * (1 + 1e-6):
                raise SteptimeError(f"{name} lies outside its own minimum and maximum; check their units")
        if metrics.get("mfu", 0) > 1:
            raise SteptimeError(f"mfu is {metrics['mfu']:g}, but it is a share of 1; write 45% or 0.45")
        if not metrics and result.status == "ok" and result.fits is None:
            raise BrokenRunError("it holds no measurement")


@cache
def _fields_of(kind: str) -> frozenset[str]:
    """pydantic's `model_fields` is slow to reach once a row."""
    return frozenset(CASE_TYPES[kind].model_fields)


@lru_cache(maxsize=4096)
def _build(kind: str, fields: tuple[tuple[str, Any], ...]) -> Case:
    return CASE_TYPES[kind](**dict(fields))
