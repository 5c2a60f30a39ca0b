"""Finds each case's twin on the other side, and what else changed between the sides."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from steptime.spec.result import Result, cell_text
from steptime.tracking.cases import Key, by_case, without
from steptime.tracking.load_tests import LoadTestKeys

_MACHINE = ("device", "host")
_VALUES_SHOWN = 3


class Pair(NamedTuple):
    key: Key
    base: list[Result]
    new: list[Result]


def pair_cases(base: Iterable[Result], new: Iterable[Result], ignore: Collection[str] = ()) -> list[Pair]:
    """Equal cases pair first. The rest pair across machines, and then by name, where only one twin is possible."""
    load_tests = LoadTestKeys()
    before, after = by_case(base, ignore, load_tests), by_case(new, ignore, load_tests)
    twins = {key: key for key in after if key in before}
    loosenings: tuple[Callable[[Key], object], ...] = (
        lambda key: without(key, _MACHINE),
        lambda key: dict(key).get("name", key),
    )
    for loosen in loosenings:
        candidates: dict[object, tuple[list[Key], list[Key]]] = defaultdict(lambda: ([], []))
        for side, (keys, paired) in enumerate(((before, set(twins.values())), (after, set(twins)))):
            for key in keys:
                if key not in paired:
                    candidates[loosen(key)][side].append(key)
        twins |= {news[0]: bases[0] for bases, news in candidates.values() if len(bases) == len(news) == 1}
    pairs = [Pair(key, before.pop(twins[key]) if key in twins else [], runs) for key, runs in after.items()]
    return pairs + [Pair(key, runs, []) for key, runs in before.items()]


def differences(pairs: Sequence[Pair]) -> tuple[str, ...]:
    """Such as 'torch: 2.11.0 -> 2.13.0', over the cases that both sides have."""
    changed: dict[str, tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))
    for pair in pairs:
        before, after = circumstances(pair.base), circumstances(pair.new)
        for name, values in before.items():
            if after.get(name, values) != values:
                changed[name][0].update(values)
                changed[name][1].update(after[name])
    return tuple(f"{name}: {_listed(before)} -> {_listed(after)}" for name, (before, after) in changed.items())


def circumstances(results: Sequence[Result]) -> dict[str, set[str]]:
    """The machine and the versions, and any other field, since twins by name may differ in one."""
    seen = defaultdict(set)
    for (case, versions), _ in groupby(results, key=attrgetter("case", "versions")):
        # A table's engine_version column is the version of the library "engine", which must not hide that field.
        libraries = {"engine_version" if name == "engine" else name: version for name, version in versions.items()}
        for name, value in (case.effective() | libraries).items():
            if name not in ("price", "kind"):
                seen[name].add(cell_text(value))
    return seen


def _listed(values: set[str]) -> str:
    return ", ".join(sorted(values)[:_VALUES_SHOWN]) + (", ..." if len(values) > _VALUES_SHOWN else "")
