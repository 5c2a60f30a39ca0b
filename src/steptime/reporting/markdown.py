"""Draws a view as Markdown."""

from steptime.reporting.text import markdown_text, printable
from steptime.reporting.view import Block, Commands, Grid, Headline, Notes, Sentences, View, filled, shown


def as_markdown(view: View) -> str:
    return "\n\n".join(part for block in filled(view) for part in _paragraphs(block) if part) + "\n"


def _paragraphs(block: Block) -> list[str]:
    match block:
        case Headline():
            return [f"**{markdown_text(block.text)}**", *map(markdown_text, block.remarks)]
        case Sentences():
            return [markdown_text(line) for line in block.lines]
        case Commands():
            return [markdown_text(block.introduction), "\n".join(f"    {printable(line)}" for line in block.lines)]
        case Notes():
            return [markdown_text(block.title), "\n".join(f"- {markdown_text(line)}" for line in block.lines)]
        case Grid():
            return [_table(block)]


def _table(grid: Grid) -> str:
    columns = grid.headings
    lines = [
        [markdown_text(column) for column in columns],
        ["--:" if grid.is_numeric(column) else "---" for column in columns],
        *([markdown_text(shown(column, row.get(column))) for column in columns] for row in grid.rows),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
