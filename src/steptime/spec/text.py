"""Text from outside: a user's file, or a program's output."""

import json
import logging

from steptime.spec.errors import SteptimeError

_log = logging.getLogger("steptime")
# The library would also print its own complaint, which names no file.
logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())
_SAMPLE_CHARACTERS = 4096


def decode_text(data: bytes, source: object) -> str:
    """`data` as UTF-8, UTF-16 or UTF-32, or else as Windows-1252 with a warning. `source` names it in messages."""
    # Statistical detectors misread short tables, even valid UTF-8. This tries each encoding strictly, in order.
    from bs4.dammit import UnicodeDammit

    decoded = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), "windows-1252"])
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    sample = text[:_SAMPLE_CHARACTERS]
    if text and (decoded.contains_replacement_characters or sample.count("\0") > len(sample) / 4):
        raise SteptimeError(f"{source} is cut short, or is not text in a known encoding; save it as UTF-8")
    if not encoding.startswith("utf-"):
        _log.warning(
            "note: %s is not UTF-8, so it was read in the encoding %s; if any letter looks wrong, save it as UTF-8",
            source,
            encoding.title(),
        )
    return text


def last_line(output: str) -> str:
    """Of what a program printed, which is where it usually says why it failed."""
    return "".join(output.strip().splitlines()[-1:])
