"""Draws a view as HTML. Styles are inline and colours suit light and dark, since the page may be someone else's."""

from html import escape

from steptime.reporting.text import printable
from steptime.reporting.view import Block, Commands, Grid, Headline, Notes, Sentences, Tone, View, filled, shown

_TONES: dict[Tone, str] = {
    "plain": "",
    "good": "color:#23904f",
    "bad": "color:#dc4a3d",
    "doubtful": "color:#b8780a",
    "dim": "opacity:.75",
    "accent": "color:#4a7de8",
}
_LINE = "margin:.2em 0;"
_CELL = "padding:.25em .6em;border-bottom:1px solid #8883;"
_LONGEST_UNWRAPPED = 30
# Without these, Jupyter typesets whatever lies between two prices as a formula.
_NO_MATHS = "tex2jax_ignore mathjax_ignore"


def as_html(view: View) -> str:
    blocks = "".join(f'<div style="margin:.7em 0;overflow-x:auto">{_block(block)}</div>' for block in filled(view))
    return f'<div class="{_NO_MATHS}">{blocks}</div>'


def _block(block: Block) -> str:
    match block:
        case Headline():
            verdict = _element("p", block.text, f"{_LINE}font-size:1.15em;font-weight:600;{_TONES[block.tone]}")
            return verdict + "".join(_element("p", remark, _LINE) for remark in block.remarks)
        case Sentences():
            return "".join(_element("p", line, _LINE + _TONES[block.tone]) for line in block.lines)
        case Commands():
            style = f"{_LINE}padding:.5em;background:#8882;white-space:pre-wrap"
            lines = "".join(_element("pre", line, style) for line in block.lines)
            return _element("p", block.introduction, _LINE) + lines
        case Notes():
            title = _element("p", block.title, _LINE) if block.title else ""
            items = "".join(_element("li", line, "") for line in block.lines)
            return f'{title}<ul style="{_LINE}padding-left:1.2em;font-size:.92em;{_TONES["dim"]}">{items}</ul>'
        case Grid():
            return _table(block)


def _table(grid: Grid) -> str:
    styles = {
        column: f"{_CELL}text-align:{'right' if grid.is_numeric(column) else 'left'};" for column in grid.headings
    }

    def cell(column: str, text: str) -> str:
        indent = "padding-left:1.6em;" if text.startswith(" ") else ""
        wrapping = "white-space:nowrap;" if len(text) <= _LONGEST_UNWRAPPED else ""
        return _element("td", text, styles[column] + indent + wrapping + _TONES[grid.tone_of(column, text)])

    head = "".join(_element("th", column, style) for column, style in styles.items())
    rows = ("".join(cell(column, shown(column, row.get(column))) for column in styles) for row in grid.rows)
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return (
        '<table style="margin:0;border-collapse:collapse;table-layout:auto;color:inherit;font:inherit">'
        f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    )


def _element(tag: str, text: str, style: str) -> str:
    """All text passes through here."""
    return f'<{tag} style="{style}">{escape(printable(text))}</{tag}>'
