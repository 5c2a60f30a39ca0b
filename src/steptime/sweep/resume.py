"""Finds what an interrupted sweep had finished."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from steptime.spec.case import Case
from steptime.spec.result import Result


def identity(case: Case) -> Hashable:
    # Older stores lack engine_version, and `finished` compares the libraries' versions anyway.
    ignored = {"price", "engine_version"}
    if case.kind == "op":
        # A plug-in backend may name its own accelerator in the result.
        ignored.add("device")
    return frozenset(item for item in case.effective().items() if item[0] not in ignored)


def finished(
    stored: Iterable[Result], cases: Sequence[Case], commit: str | None, versions: Mapping[str, str]
) -> tuple[str | None, list[Result | None]]:
    """The latest run that holds any of `cases`, and its result for each. A repeated case needs as many results.

    Results of another commit or other libraries never count: a run describes one state of the software.
    """
    keys = [identity(case) for case in cases]
    wanted, latest = set(keys), None
    runs: dict[str | None, dict[Hashable, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in stored:
        if result.commit == commit and result.versions == versions and (key := identity(result.case)) in wanted:
            runs[latest := result.run][key].append(result)
    done = runs[latest]
    return latest, [done[key].pop(0) if done[key] else None for key in keys]
