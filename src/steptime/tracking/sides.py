"""Picks the results that make up each side of a comparison."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from steptime.formats.cells import keyword
from steptime.spec.case import FIELD_NAMES
from steptime.spec.errors import SteptimeError, either, suggest
from steptime.spec.result import Result, cell_text
from steptime.store import Store
from steptime.tracking.cases import evidence
from steptime.tracking.git import find_commit, short_commit
from steptime.tracking.order import in_order, moment
from steptime.tracking.pairing import circumstances

_BASE_WORDS = {"base", "baseline", "before", "old", "main", "master"}


class Side(NamedTuple):
    label: str
    results: list[Result]
    notes: tuple[str, ...] = ()
    #: Those of its file, whether or not a row fills them.
    columns: Collection[str] = ()
    #: Rows of its file that could not be read, and so may belong to any case.
    unread_rows: int = 0


def side_of(label: str, results: Sequence[Result], notes: Sequence[str] = ()) -> Side:
    measured = evidence(results)
    if not measured:
        raise SteptimeError(
            f"{label} holds {'only predictions' if results else 'no results'}; compare needs measurements"
        )
    if predicted := len(results) - len(measured):
        notes = (*notes, f"Predictions are not evidence: left out {predicted:,} of {label}.")
    return Side(label, measured, tuple(notes))


def stored_side(reference: str, store: Store) -> Side:
    """The results of a run, or else of a commit: anything that git resolves here, or the start of a stored hash."""
    if results := list(store.results(run=reference)):
        return side_of(reference, results)
    commit = find_commit(reference)
    results = _of_commit(commit or reference, store) if commit or len(reference) >= 4 else []
    if not results and commit:
        raise SteptimeError(
            f"{store.path} has no results for {commit_label(reference, commit)}; "
            "measure at that commit, or add --measure SUITE to measure both now"
        )
    if not results:
        known = {name for result in store.results() for name in (result.run, result.commit) if name}
        raise SteptimeError(
            f"{reference!r} is not a file, a git revision, or a run or commit in {store.path}."
            + suggest(reference, known)
        )
    if not commit and len(commits := {result.commit for result in results}) > 1:
        raise SteptimeError(f"{reference} starts {len(commits)} stored commits; give more of the hash")
    label = commit_label(reference, commit or reference)
    clean = [result for result in results if not result.tags.get("dirty")]
    if len(clean) == len(results):
        return side_of(label, results)
    if evidence(clean):
        return side_of(label, clean, [f"Left out the results of {label} that were measured with uncommitted changes."])
    return side_of(label, results, [f"The results of {label} were measured with uncommitted changes."])


def commit_label(reference: str, commit: str) -> str:
    return short_commit(commit) if commit.startswith(reference) else f"{reference} ({short_commit(commit)})"


def split_by(whole: Side, by: str) -> tuple[Side, Side]:
    """`by` is a column with two values, or `column=base,new`."""
    column, _, chosen = by.partition("=")
    groups = defaultdict(list)
    for result in whole.results:
        if (value := result.row().get(column)) is not None:
            groups[cell_text(value)].append(result)
    if not groups:
        columns = {name for result in whole.results for name in result.row()}
        raise SteptimeError(f"{whole.label} has no column {column!r}.{suggest(column, columns)}")
    values = [value.strip() for value in chosen.split(",")] if chosen else _older_first(column, groups)
    if unknown := [value for value in values if value not in groups]:
        raise SteptimeError(f"no row has {column} {unknown[0]!r}; choose from {_some(list(groups))}")
    if len(values) != 2 or values[0] == values[1]:
        raise SteptimeError(
            f"compare needs two values of {column}, and {whole.label} has {len(groups)} ({_some(list(groups))}); "
            f"name them as --by {column}=BASE,NEW"
        )
    notes = (*whole.notes, *_stray_rows(whole, column, groups, values))
    base, new = (
        whole._replace(label=f"{column} {short_commit(value)}", results=groups[value], notes=notes) for value in values
    )
    return base, new


def bound_fields(base: Side, new: Side) -> set[str]:
    """The settings that have one value on each side, and so changed with whatever parts the sides."""
    before, after = (circumstances(side.results) for side in (base, new))
    settings = (before.keys() & after.keys() & FIELD_NAMES) - {"name", "model", "op"}
    return {name for name in settings if len(before[name]) == len(after[name]) == 1 and before[name] != after[name]}


def _stray_rows(whole: Side, column: str, groups: dict[str, list[Result]], chosen: Sequence[str]) -> Iterator[str]:
    """Notes on the rows that are on neither side, though they were probably meant for one."""
    if blank := len(whole.results) - sum(map(len, groups.values())):
        yield f"Left out {blank:,} of {whole.label}'s rows, which have no {column}."
    spellings = {keyword(value): value for value in chosen}
    for value, results in groups.items():
        if value not in chosen and (meant := spellings.get(keyword(value))):
            yield f"Left out {len(results):,} of {whole.label}'s rows, whose {column} is {value!r} and not {meant!r}."


def _of_commit(commit: str, store: Store) -> list[Result]:
    # Other tools often record only the start of a hash.
    found = store.results(commit=commit[:7])
    return [result for result in found if (its := str(result.commit)).startswith(commit) or commit.startswith(its)]


def _older_first(column: str, groups: dict[str, list[Result]]) -> list[str]:
    """Numbers and versions ascend; words such as 'before' lead; the rest go by time, and then by the file's order."""
    if column == "commit":
        return in_order({value: moment(results) for value, results in groups.items()})
    if set(groups) == {"true", "false"}:
        return ["false", "true"]
    is_version = all(re.fullmatch(r"v?\d+(\.\d+)+.*", value) for value in groups)
    if is_version or len({re.sub(r"\d+", "0", value) for value in groups}) == 1:
        return sorted(groups, key=lambda value: [int(number[:100]) for number in re.findall(r"\d+", value)])
    return sorted(groups, key=lambda value: (value.lower() not in _BASE_WORDS, moment(groups[value]) or 0))


def _some(values: Sequence[str]) -> str:
    return either([*map(short_commit, values[:5]), *(["others"] if len(values) > 5 else [])])
