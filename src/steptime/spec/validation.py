"""Reads numbers as people type them, and words pydantic's complaints as one line."""

import re
from collections.abc import Collection, Mapping
from decimal import Decimal, InvalidOperation

from pydantic import ValidationError

from steptime.spec.errors import either, suggest

_PREFERENCE_METHODS = {"dpo", "grpo", "ppo", "kto", "orpo"}
_PLANNED_KINDS = ("train", "generate", "serve")
#: What a plan takes beside a case's fields, and for which kinds of case.
_PLAN_LIMITS = {
    "budget": _PLANNED_KINDS,
    **dict.fromkeys(("deadline", "global_batch"), ("train",)),
    **dict.fromkeys(("rate", "max_ttft", "max_tpot"), ("generate", "serve")),
    **dict.fromkeys(("max_ttft_p99", "max_tpot_p99"), ("serve",)),
}


def whole_number(value: object) -> object:
    """Accept 2e9 and 2.0 where an integer is expected. Anything else is left for pydantic to judge."""
    if isinstance(value, bool):
        raise ValueError("it should be a whole number")
    if isinstance(value, str) and not value.isdigit():
        try:
            number = Decimal(value)
        except InvalidOperation:
            return value
        if number.is_finite() and number.adjusted() < 30 and number == int(number):
            return int(number)
    return value


def version_label(value: object) -> object:
    """A version as text. TOML and YAML read an unquoted one as a number, and so drop the last zero of 0.10."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return value
    text = str(value).strip()
    if isinstance(value, float) and re.fullmatch(r"\d+\.[1-9]", text):
        raise ValueError(f'as a number it could mean {text} or {text}0; write it in quotes, as "{text}" or "{text}0"')
    # pandas writes a missing value as NaN.
    return None if text.lower() in ("", "nan") else text


def plan_commands(limit: str, kind: str = "") -> str:
    """The commands that take `limit`: that for `kind` if it does, or else all that do."""
    kinds = [kind] if kind in _PLAN_LIMITS[limit] else _PLAN_LIMITS[limit]
    return either(f"`steptime plan {each}`" for each in kinds)


def explain_invalid(error: ValidationError, subject: str, owners: Mapping[str, Collection[str]]) -> str:
    """The first fault in `error`. `owners` gives the fields of `subject` and of the things it may be mistaken for."""
    # A misspelt field also shows as a missing one, and the misspelling is the cause.
    fault = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
    reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should", 1)
    reason = reason.partition(", unable to parse")[0]
    if not fault["loc"]:
        return reason
    field, value = str(fault["loc"][0]), fault["input"]
    if fault["type"] == "missing":
        return f"{subject} needs a value for {field}"
    if fault["type"] == "extra_forbidden":
        if others := [owner for owner, fields in owners.items() if field in fields]:
            commands = either(f"`steptime predict {kind}`" for kind in others)
            return f"{field} is a field of {either(others)}, not of {subject}; remove it, or see {commands}"
        if field in _PLAN_LIMITS and subject in _PLANNED_KINDS:
            return (
                f"{field} is not a field of {subject}, but a limit of steptime.plan and {plan_commands(field, subject)}"
            )
        return f"{subject} has no field {field!r}.{suggest(field, owners[subject])}"
    if field == "method" and str(value).lower() in _PREFERENCE_METHODS:
        return (
            f"method is full, lora or qlora; {str(value).upper()} is an objective, of which dpo, kto and grpo are known"
        )
    return f"{field} cannot be {value!r}: {reason}"
