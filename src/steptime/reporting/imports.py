"""Words what became of an imported file."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from steptime.formats.importing import Skipped
from steptime.formats.read import Imported
from steptime.reporting.units import counted
from steptime.reporting.view import Row

_MAX_REASONS, _MAX_PLACES = 20, 10


def import_row(path: Path, imported: Imported) -> Row:
    counts = {"rows": imported.rows, "stored": imported.stored, "already_stored": imported.already_stored}
    return {
        "file": str(path),
        "format": imported.format,
        **counts,
        "skipped": len(imported.skipped),
        "run": imported.run,
    }


def import_sentence(path: Path, imported: Imported) -> str:
    parts = [f"read {counted(imported.rows, 'row')}", f"stored {counted(imported.stored, 'result')}"]
    if imported.stored and imported.run not in (None, path.name):
        parts[-1] += f" as run {imported.run}"
    if imported.already_stored:
        parts.append(f"had {imported.already_stored:,} already")
    if imported.skipped:
        parts.append(f"skipped {len(imported.skipped):,}")
    return f"{path.name} ({imported.format}): {', '.join(parts)}"


def skipped_lines(skipped: Sequence[Skipped]) -> Iterator[str]:
    """One line for each reason, with the rows that it applies to."""
    by_reason: dict[tuple[str, str], list[Skipped]] = defaultdict(list)
    for row in skipped:
        by_reason[row.reason, row.counted_in].append(row)
    groups = list(by_reason.items())
    for (reason, _), rows in groups[:_MAX_REASONS]:
        places = ", ".join(str(row.line) for row in rows[:_MAX_PLACES])
        more = f" and {len(rows) - _MAX_PLACES:,} more" if len(rows) > _MAX_PLACES else ""
        yield f"skipped {rows[0].counted_in}{'s' * (len(rows) > 1)} {places}{more}: {reason}"
    if rest := sum(len(rows) for _, rows in groups[_MAX_REASONS:]):
        yield f"skipped {counted(rest, 'more row')}, the first at {groups[_MAX_REASONS][1][0]}"
