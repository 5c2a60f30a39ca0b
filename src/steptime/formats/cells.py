"""Reads one cell as people type it: text, number, quantity or switch. Faults raise ValueError with the cause."""

import re
import unicodedata
from functools import lru_cache
from typing import Literal, NamedTuple

DecimalMark = Literal[".", ","]

_EMPTY_WORDS = ("", "null", "n/a", "na", "#n/a", "<na>", "-", "\N{EN DASH}", "\N{EM DASH}")
EMPTY = frozenset(spelling(word) for word in _EMPTY_WORDS for spelling in (str.lower, str.upper, str.title))
FLAGS = {
    **dict.fromkeys(("true", "yes", "y", "t", "on", "1", "1.0", "1,0"), True),
    **dict.fromkeys(("false", "no", "n", "f", "off", "0", "0.0", "0,0"), False),
}

_SECONDS = {
    "ns": 1e-9,
    "us": 1e-6,
    "\N{GREEK SMALL LETTER MU}s": 1e-6,
    "ms": 1e-3,
    "s": 1.0,
    "min": 60.0,
    "h": 3600.0,
    "nsecond": 1e-9,
    "usecond": 1e-6,
    "msecond": 1e-3,
    "second": 1.0,
    "sec": 1.0,
}
_BYTES = {
    "B": 1.0,
    "byte": 1.0,
    "bytes": 1.0,
    "kB": 1e3,
    **{f"{prefix}{name}": 1e3**power for power, prefix in enumerate("KMGT", 1) for name in ("B", "byte")},
    **{f"{prefix}iB": 1024.0**power for power, prefix in enumerate("KMGT", 1)},
}
_UNIT_FAMILIES = (
    _SECONDS,
    _BYTES,
    {"count": 1.0, "k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9, "T": 1e12},
    {"share": 1.0, "%": 0.01},
    {"tokens/s": 1.0, "tok/s": 1.0, "t/s": 1.0},
    {"GB/s": 1.0, "TB/s": 1e3, "MB/s": 1e-3},
    {"GFLOP/s": 1.0, "TFLOP/s": 1e3},
)

_TERMINAL_CODES = re.compile("\x1b\\[[0-9;]*m|[\x00\u200b\ufeff]")
_GUARDED = re.compile(r"'+[=+\-@\t\r]")
_QUANTITY = re.compile(r"(\$?)\s*([-+]?[.,]?\d(?:[\d.,' ]*\d)?\.?(?:[eE][-+]?\d+)?)\s*([^\d\s]*)")
_EITHER_MARK = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_PLAIN_SIGNS = str.maketrans({"\N{MINUS SIGN}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"})
_MARKS: dict[DecimalMark, DecimalMark] = {".": ",", ",": "."}
# For each decimal mark: what a number written with it looks like, and how to make it one that Python reads.
_STYLES = {
    mark: (
        re.compile(rf"[-+]?(?:\d*|[1-9]\d{{0,2}}(?:[{other}' ]\d{{3}})+)(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?"),
        str.maketrans(mark, ".", f"{other}' "),
    )
    for mark, other in _MARKS.items()
}


class Quantity(NamedTuple):
    digits: str
    unit: str
    #: The number under each decimal mark that it allows. There are two only for one like 1,234.
    readings: dict[DecimalMark, float]


class AmbiguousError(ValueError):
    """A cell that reads in two ways. Its neighbours may be misread too, so the whole file is in doubt."""


def clean(text: str) -> str:
    """Without padding, terminal codes or no-break spaces, and with accents composed."""
    if not (text.isascii() and text.isprintable()):
        text = unicodedata.normalize("NFC", _TERMINAL_CODES.sub("", text)).replace("\N{NO-BREAK SPACE}", " ")
    return text.strip()


def unguard(text: str) -> str:
    """A clean cell of a CSV, without the apostrophe that keeps a spreadsheet from running it as a formula."""
    text = clean(text)
    return text[1:] if _GUARDED.match(text) else text


@lru_cache(maxsize=4096)
def column_name(heading: str) -> str:
    """`Tokens/s` as tokens_per_s, `TTFT (mean)` as ttft_mean."""
    words = unicodedata.normalize("NFKC", clean(heading)).lower()
    words = words.replace("/", " per ").replace("%", " pct ").replace("\N{GREEK SMALL LETTER MU}", "u")
    return re.sub(r"[^\w.]+", "_", words).strip("_")


@lru_cache(maxsize=4096)
def keyword(text: str) -> str:
    return unicodedata.normalize("NFKC", text).lower().removesuffix(".")


def is_total(name: str) -> bool:
    """Whether it is what a spreadsheet's last row is called."""
    return keyword(name).rstrip(":") in ("total", "totals", "sum", "grand total")


def parse_flag(text: str) -> bool:
    if (flag := FLAGS.get(keyword(text))) is None:
        raise ValueError("is neither true nor false")
    return flag


@lru_cache(maxsize=4096)
def read_quantity(text: str) -> Quantity:
    """A number with any separators and unit, such as `1,234.5 ms`."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_PLAIN_SIGNS)
    if len(text) > 100 or not (match := _QUANTITY.fullmatch(text)):
        raise ValueError("is not a number")
    digits = match[2]
    readings: dict[DecimalMark, float] = {}
    for mark, (pattern, to_plain) in _STYLES.items():
        if pattern.fullmatch(digits):
            readings[mark] = float(digits.translate(to_plain))
            if not _EITHER_MARK.fullmatch(digits):
                break
    if not readings:
        raise ValueError("is not a number")
    return Quantity(digits, match[1] + match[3], readings)


def convert(value: float, unit: str, wanted: str) -> float:
    """`value` in `unit`, as the `wanted` unit."""
    if unit == wanted:
        return value
    for family in _UNIT_FAMILIES:
        if unit in family and wanted in family:
            # Rounding drops the noise of the multiplication, so that 0.1465 ms is 146.5 us.
            return float(f"{value * family[unit] / family[wanted]:.15g}")
    raise ValueError(f"has the unit {unit!r}, which does not convert to {wanted}" if wanted else "is not a number")
