"""Prints a model's reply."""

import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from steptime.reporting.text import printable
from steptime.reporting.units import number, quantity
from steptime.reporting.view import Row

if TYPE_CHECKING:
    from steptime.runtime.native.reply import Reply


def stream_text(pieces: Iterable[str]) -> None:
    """Print each piece as it comes. Lines and tabs are kept, but a model cannot send the terminal commands."""
    try:
        for piece in pieces:
            text = re.sub(r"[^\n\t]+", lambda match: printable(match[0]), piece)
            encoding = sys.stdout.encoding or "utf-8"
            print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
    finally:
        print(flush=True)


def reply_summary(reply: "Reply") -> str:
    """One line about a reply that has been read to its end."""
    cut_short = "" if reply.finished else " (cut short)"
    parts = [f"{len(reply.prompt_tokens)} tokens in", f"{len(reply.tokens)} out{cut_short}"]
    if reply.ttft_ms:
        parts.append(f"the first after {quantity('ttft_ms', reply.ttft_ms)}")
    if reply.tokens_per_s:
        parts.append(f"then {number(reply.tokens_per_s)} tokens/s")
    return ", ".join(parts)


def reply_row(model: str, reply: "Reply") -> Row:
    # Reading the text finishes the reply, so it comes before the counts and times.
    return {
        "model": model,
        "text": reply.text,
        "prompt": len(reply.prompt_tokens),
        "new_tokens": len(reply.tokens),
        "finished": reply.finished,
        "ttft_ms": reply.ttft_ms,
        "tokens_per_s": reply.tokens_per_s,
    }
