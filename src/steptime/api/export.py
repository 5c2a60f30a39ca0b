"""Takes results out of the store."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

from steptime.formats.cells import FLAGS
from steptime.formats.columns import is_known
from steptime.spec.errors import SteptimeError, suggest
from steptime.spec.fields import choices
from steptime.spec.other_names import catalogue_name
from steptime.spec.paths import PathLike
from steptime.spec.result import Cell, Result, Results
from steptime.store import Store


def export(*, store: PathLike | None = None, **where: object) -> Results:
    """The stored results, oldest first, whose columns have the values in `where`.

    A column is a field, a tag or provenance, as in `device="h100-sxm", source="measured"`. A list or a comma list
    allows any of its values, and a commit may be cut short.
    """
    return Results(select(Store(store).results(), where))


def select(results: Iterable[Result], where: Mapping[str, object]) -> list[Result]:
    # A sweep never parts `kind` at its commas, but a filter should.
    wanted = {
        column: choices("kinds" if column == "kind" else column, values)
        for column, values in where.items()
        if values is not None
    }
    if not wanted:
        return list(results)
    selected: list[Result] = []
    seen: set[str] = set()
    for result in results:
        row = result.row()
        seen.update(row)
        if all(any(_matches(column, row.get(column), value) for value in values) for column, values in wanted.items()):
            selected.append(result)
    if seen and (unknown := [column for column in wanted if column not in seen and not is_known(column)]):
        raise SteptimeError(f"no stored result has a column {unknown[0]!r}.{suggest(unknown[0], seen)}")
    return selected


def _matches(column: str, cell: Cell, wanted: object) -> bool:
    text = str(wanted)
    if cell is None:
        return False
    if isinstance(cell, bool):
        return FLAGS.get(text.lower()) is cell
    if not isinstance(cell, str):
        with suppress(ValueError):
            return cell == float(text)
        return False
    if column == "device":
        return catalogue_name(cell) == catalogue_name(text)
    return cell.startswith(text) if column in ("commit", "timestamp") else cell == text
