"""Reads numbers as people type them, and words pydantic's complaints as one line."""

import re
from collections.abc import Collection, Mapping
from decimal import Decimal, InvalidOperation

from pydantic import ValidationError

from steptime.spec.errors import either, suggest

_PREFERENCE_METHODS = {"dpo", "grpo", "ppo", "kto", "orpo"}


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


def explain_invalid(error: ValidationError, subject: str, owners: Mapping[str, Collection[str]]) -> str:
    """The first fault in `error`. `owners` gives the fields of `subject` and of the things it may be mistaken for."""
    # A misspelt field also shows as a missing one, and the misspelling is the cause.
    fault = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
    reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should", 1)
    if not fault["loc"]:
        return reason
    field, value = str(fault["loc"][0]), fault["input"]
    if fault["type"] == "missing":
        return f"{subject} needs a value for {field}"
    if fault["type"] == "extra_forbidden":
        if others := [owner for owner, fields in owners.items() if field in fields]:
            return f"{field} is a field of {either(others)}, not of {subject}; remove it"
        return f"{subject} has no field {field!r}.{suggest(field, owners[subject])}"
    if field == "method" and str(value).lower() in _PREFERENCE_METHODS:
        return (
            f"method is full, lora or qlora; {str(value).upper()} is an objective, of which dpo, kto and grpo are known"
        )
    return f"{field} cannot be {value!r}: {reason}"
