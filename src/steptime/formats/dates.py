"""Reads a date as people and spreadsheets write it. Faults raise ValueError with the cause."""

import re
from contextlib import suppress
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Literal

Order = Literal["day-first", "month-first"]

_YEAR_LAST = re.compile(r"(?<![\d:./-])(\d{1,2})([/.-])(\d{1,2})\2(\d{4}|\d{2})(?!\d)")
# dateutil reads GMT+1 as POSIX does, as an hour behind. Those who write it mean an hour ahead.
_BEFORE_OFFSET = re.compile(r"(GMT|UTC)(?=[-+]\d)")
# From 2001 to 2065. The same dates in seconds or nanoseconds have other lengths.
_EPOCH_MS = re.compile(r"[12][0-9]{12}")
_NOT_A_DATE = "is not a date; write it as 2025-01-31 14:30:00"


def shown_order(text: str) -> Order | None:
    """The order that a date such as 3/16/2026 proves by a number over 12."""
    if match := _YEAR_LAST.search(text):
        first, second = int(match[1]), int(match[3])
        if first > 12 >= second:
            return "day-first"
        if second > 12 >= first:
            return "month-first"
    return None


def is_ambiguous(text: str) -> bool:
    """Whether it is a date such as 3/4/2026, which either order can read."""
    match = _YEAR_LAST.search(text)
    return match is not None and int(match[1]) != int(match[3]) and max(int(match[1]), int(match[3])) <= 12


def customary_order(text: str) -> Order | None:
    """Countries that write 3.4.2026 put the day first. Slashes and dashes say nothing."""
    match = _YEAR_LAST.search(text)
    return "day-first" if match and match[2] == "." else None


def from_machine_form(text: str) -> str | None:
    """ISO 8601 for a date in that form, or as pandas writes one: in milliseconds since 1970, with no time zone."""
    if _EPOCH_MS.fullmatch(text):
        return (datetime(1970, 1, 1) + timedelta(milliseconds=int(text))).isoformat()
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return text if text[10:11] in ("T", "") and text[4] == "-" else moment.isoformat()
    return None


@lru_cache(maxsize=1024)
def parse_timestamp(text: str, order: Order | None) -> str:
    """ISO 8601. No time zone is added to a time that has none."""
    from dateutil import parser

    match = _YEAR_LAST.search(text)
    if match and match[2] == "-" and len(match[4]) == 2:
        raise ValueError("could have the year first or last; write it as 2025-01-31")
    if text.replace(".", "", 1).isdigit():
        raise ValueError("is a bare number, such as a spreadsheet's serial day; write it as 2025-01-31 14:30:00")
    if len(text) > 100:
        raise ValueError(_NOT_A_DATE)
    try:
        # dateutil takes a missing year, month or day from the default, so two defaults show whether one is missing.
        first, second = (
            parser.parse(_BEFORE_OFFSET.sub("", text), default=default, dayfirst=order == "day-first", tzinfos=_zone)
            for default in (datetime(2000, 1, 1), datetime(2004, 3, 3))
        )
        stamp = first.isoformat()
    except (ValueError, ArithmeticError):
        raise ValueError(_NOT_A_DATE) from None
    if first != second:
        raise ValueError(_NOT_A_DATE)
    return stamp


def _zone(name: str | None, offset_s: int | None) -> int | None:
    if name and offset_s is None:
        raise ValueError(f"{name} may be one of several time zones")
    return offset_s
