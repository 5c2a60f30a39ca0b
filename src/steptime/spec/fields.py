"""Builds cases from text: one row of cells, or flags with comma lists."""

from collections.abc import Mapping
from itertools import product
from math import prod

from steptime.spec.case import CASE_TYPES, Case
from steptime.spec.errors import SteptimeError, either

MAX_SWEEP_CASES = 1_000_000
# A label may hold a comma, and sweeping over it would only repeat the case.
_NEVER_SWEPT = {"kind", "name"}


def parse_case(fields: Mapping[str, object]) -> Case:
    """The case that `fields` describe. `kind` picks its type, and an empty value means the default."""
    given = {name: value for name, value in fields.items() if value is not None and value != ""}
    kind = given.get("kind")
    if not isinstance(kind, str) or kind not in CASE_TYPES:
        problem = "kind is missing" if kind is None else f"kind cannot be {kind!r}"
        raise SteptimeError(f"{problem}: it should be {either(CASE_TYPES)}")
    return CASE_TYPES[kind](**given)  # type: ignore[arg-type]


def choices(name: str, value: object) -> list[object]:
    """The values of one field in a sweep: a list, a comma list or a single value."""
    if isinstance(value, list | tuple | range):
        values = list(value)
    elif isinstance(value, str) and name not in _NEVER_SWEPT:
        values = [part.strip() for part in value.split(",")]
    else:
        return [value]
    if not values or "" in values:
        raise SteptimeError(f"{name} has an empty value in {value!r}")
    # 4,096 would otherwise run 4 and 96 without a word.
    if any(isinstance(part, str) and part.isdigit() and len(part) == 3 and part[0] == "0" for part in values[1:]):
        raise SteptimeError(f"{name} is {value!r}, but a comma starts a new value; write it without separators")
    return values


def expand(**fields: object) -> list[Case]:
    """Every combination of the given values, in the order given; the last field varies fastest."""
    axes = {name: choices(name, value) for name, value in fields.items() if value is not None}
    if (size := prod(map(len, axes.values()))) > MAX_SWEEP_CASES:
        raise SteptimeError(f"the sweep has {size:,} cases; shorten its lists to at most {MAX_SWEEP_CASES:,}")
    return [parse_case(dict(zip(axes, values, strict=True))) for values in product(*axes.values())]


def unused_fields(asked: Case, answered: Case) -> list[str]:
    """Those that were changed but do not apply, as a LoRA rank does not to full training.

    `answered` is the same case with its engine's defaults, which can decide what applies.
    """
    declared, used = type(asked).model_fields, answered.effective()
    given = asked.given().items()
    return [name for name, value in given if name not in used and value not in (None, declared[name].default)]
