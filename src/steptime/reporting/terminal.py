"""Draws a view in a terminal. rich could, but importing it takes longer than a prediction does."""

import os
import re
import shutil
import sys
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import TextIO

from steptime.reporting.text import printable
from steptime.reporting.view import Block, Commands, Grid, Headline, Notes, Sentences, Tone, View, filled, shown

_GAP = "  "
_NARROWEST_TEXT = 10
#: Select Graphic Rendition codes (ECMA-48).
_CODES = {"plain": "", "good": "32", "bad": "31", "doubtful": "33", "dim": "2", "accent": "36"}
_BOLD = "1"
_ASCII = str.maketrans({"±": "+-", "━": "#", "╸": None, "…": "~"})
_UNBROKEN = re.compile(r"\d (?:us|ms|s|min|h|[KMGT]i?B|x)\b|--[a-z-]+ [^-]")


class Terminal:
    """Stdout or another stream, with its width, and whether it takes colours and letters beyond ASCII."""

    def __init__(self, stream: TextIO | None = None) -> None:
        self._stream = stream or sys.stdout
        self._encoding = self._stream.encoding or "utf-8"
        self.width = max(shutil.get_terminal_size().columns, 2 * _NARROWEST_TEXT)
        self.is_unicode = self._encoding.lower().startswith("utf")
        is_capable = self._stream.isatty() and os.environ.get("TERM") != "dumb"
        self._has_colour = not os.environ.get("NO_COLOR") and (is_capable or bool(os.environ.get("FORCE_COLOR")))

    def draw(self, view: View) -> None:
        if blocks := ["\n".join(self._lines(block)) for block in filled(view)]:
            self.write("\n\n".join(blocks))

    def write(self, text: str) -> None:
        """`text` must be safe already, as what `styled` returns is."""
        self._stream.write(text.encode(self._encoding, "replace").decode(self._encoding) + "\n")

    def styled(self, text: str, tone: Tone = "plain", *, bold: bool = False) -> str:
        text = self._safe(text)
        codes = ";".join(filter(None, (_BOLD if bold else "", _CODES[tone])))
        return f"\x1b[{codes}m{text}\x1b[0m" if self._has_colour and codes and text else text

    def _safe(self, text: str) -> str:
        return printable(text if self.is_unicode else text.translate(_ASCII))

    def _lines(self, block: Block) -> Iterator[str]:
        match block:
            case Headline():
                yield from (self.styled(line, block.tone, bold=True) for line in self._wrapped([block.text]))
                yield from self._wrapped(block.remarks)
            case Sentences():
                yield from (self.styled(line, block.tone) for line in self._wrapped(block.lines))
            case Commands():
                yield from self._wrapped([block.introduction])
                yield from (f"  {self._safe(line)}" for line in block.lines)
            case Notes():
                yield from self._wrapped([block.title])
                yield from (self.styled(line, "dim") for line in self._wrapped(block.lines, "- "))
            case Grid():
                yield from self._table(block)

    def _wrapped(self, sentences: Sequence[str], bullet: str = "") -> Iterator[str]:
        """A path stays whole, a flag stays beside its value, and a number beside its unit."""
        wrapper = textwrap.TextWrapper(self.width, bullet, " " * len(bullet))
        wrapper.break_long_words = wrapper.break_on_hyphens = False
        for sentence in sentences:
            lines = wrapper.wrap(_UNBROKEN.sub(lambda pair: pair[0].replace(" ", "\0"), self._safe(sentence)))
            yield from (line.replace("\0", " ") for line in lines)

    def _table(self, grid: Grid) -> Iterator[str]:
        cells = {name: [self._safe(shown(name, row.get(name))) for row in grid.rows] for name in grid.headings}
        numeric = set(filter(grid.is_numeric, cells))
        widths = _column_widths(cells, numeric, grid.dispensable, self.width)

        def joined(texts: Sequence[str], tones: Sequence[Tone], *, bold: bool = False) -> str:
            parts = []
            for (name, width), text, tone in zip(widths.items(), texts, tones, strict=True):
                padding, styled = " " * (width - _width(text)), self.styled(text, tone, bold=bold)
                parts.append(padding + styled if name in numeric else styled + padding)
            return _GAP.join(parts).rstrip()

        # The last line of every heading lies just above its column.
        headings = [_folded(self._safe(name), width)[::-1] for name, width in widths.items()]
        for texts in reversed(list(zip_longest(*headings, fillvalue=""))):
            yield joined(texts, ["plain"] * len(texts), bold=True)
        for row in zip(*(cells[name] for name in widths), strict=True):
            tones = list(map(grid.tone_of, widths, row))
            for texts in zip_longest(*map(_folded, row, widths.values()), fillvalue=""):
                yield joined(texts, tones)
        if left_out := [name for name in cells if name not in widths]:
            note = f"No room for {', '.join(left_out)}; widen the terminal or use --format csv."
            yield from self._lines(Sentences([note], "dim"))


def _column_widths(
    cells: dict[str, list[str]], numeric: set[str], dispensable: Sequence[str], room: int
) -> dict[str, int]:
    """Until the table fits: fold headings, leave out dispensable columns, then fold text. A number is never folded."""
    needed = {name: max(map(_width, [*texts, *name.split()])) for name, texts in cells.items()}

    def spare() -> int:
        return room - sum(needed.values()) - len(_GAP) * (len(needed) - 1)

    for name in dispensable:
        if spare() < 0:
            needed.pop(name, None)
    while spare() < 0 and (foldable := [name for name in needed.keys() - numeric if needed[name] > _NARROWEST_TEXT]):
        needed[max(sorted(foldable), key=needed.__getitem__)] -= 1
    unfolded = {name: max(width, _width(name)) for name, width in needed.items()}
    return unfolded if sum(unfolded.values()) - sum(needed.values()) <= spare() else needed


def _folded(text: str, width: int) -> list[str]:
    return [text] if _width(text) <= width else textwrap.wrap(text, width, break_on_hyphens=False)


def _width(text: str) -> int:
    """In a terminal's cells, of which a Chinese character takes two."""
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)
