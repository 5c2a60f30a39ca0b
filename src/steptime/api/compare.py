"""Compares two commits, runs or result files."""

import os
import shlex
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from steptime.api.measure_command import check_command
from steptime.api.sources import read_side
from steptime.measurement.provenance import git_is_dirty
from steptime.spec.errors import SteptimeError
from steptime.spec.paths import PathLike
from steptime.spec.result import Result
from steptime.store import Store
from steptime.tracking import interleave
from steptime.tracking.compare import compare_sides
from steptime.tracking.comparison import DEFAULT_THRESHOLD, Comparison
from steptime.tracking.directions import MetricChoice
from steptime.tracking.options import check_options
from steptime.tracking.sides import Side, bound_fields, commit_label, side_of, split_by, stored_side
from steptime.tracking.worktrees import resolve_commit, worktrees


def compare(
    base: PathLike | Iterable[Result],
    new: PathLike | Iterable[Result] | None = None,
    *,
    by: str | None = None,
    threshold: float = DEFAULT_THRESHOLD,
    ignore: Collection[str] = (),
    metrics: Sequence[str] = (),
    store: PathLike | None = None,
) -> Comparison:
    """A verdict for each metric of each case. A side is a result file, a stored run or commit, or a list of results.

    With `by`, a column or `column=base,new`, the one source is split into the two sides. `threshold` is the smallest
    change that matters, as a share. Cases pair even if they differ in the fields in `ignore`. `metrics` picks the
    metrics, as `step_ms` or `loss:lower`.
    """
    check_options(threshold, ignore)
    if by and new is None:
        sides = split_by(_side(base, "the results", store), by)
        ignore = {*ignore, by.partition("=")[0], *bound_fields(*sides)}
    elif new is not None and not by:
        sides = _side(base, "base", store), _side(new, "new", store)
    else:
        raise SteptimeError("give BASE and NEW, or one FILE and --by COLUMN")
    return compare_sides(*sides, threshold=threshold, ignore=ignore, metrics=metrics)


def measure_commits(
    base: str,
    new: str,
    *,
    suite: str | None = None,
    command: Sequence[str] = (),
    name: str | None = None,
    build: str | None = None,
    runs: int = 5,
    timeout_s: float | None = None,
    threshold: float = DEFAULT_THRESHOLD,
    ignore: Collection[str] = (),
    metrics: Sequence[str] = (),
    store: PathLike | None = None,
    progress: Callable[[str], None] = lambda line: None,
) -> Comparison:
    """Check out two commits in temporary worktrees, measure them by turns, store the results and compare them.

    It measures `command`, or else `suite`, for which `command` holds further flags of `steptime measure cases`.
    `build` is a shell line that runs once in each worktree first.
    """
    check_options(threshold, ignore)
    check_command([suite] if suite else command, runs)
    MetricChoice(metrics)
    benchmark: interleave.Benchmark = (
        interleave.SuiteCommand(suite, command, timeout_s)
        if suite
        else interleave.Command(command, name or shlex.join(command), timeout_s)
    )
    commits = [resolve_commit(base), resolve_commit(new)]
    destination = Store(store)
    destination.check_writable()
    notes = ("Uncommitted changes were not measured.",) if git_is_dirty() else ()
    sides = [Side(commit_label(*named), [], notes) for named in zip((base, new), commits, strict=True)]
    with worktrees(commits) as trees:
        for side, tree in zip(sides, trees, strict=True):
            if build:
                progress(f"building {side.label}")
                interleave.build(tree, build)
        for index, results in interleave.interleave(benchmark, trees, runs, progress):
            destination.add(results)
            sides[index].results.extend(results)
    every = [result for side in sides for result in side.results]
    if all(result.status == "error" for result in every):
        raise SteptimeError(f"nothing ran at either commit: {every[-1].message if every else 'no case fits here'}")
    return compare_sides(*sides, threshold=threshold, ignore=ignore, metrics=metrics)


def _side(source: PathLike | Iterable[Result], label: str, store: PathLike | None) -> Side:
    if not isinstance(source, str | os.PathLike):
        return side_of(label, list(source))
    # A branch may share its name with a folder.
    if not isinstance(source, str) or source == "-" or (Path(source).exists() and not Path(source).is_dir()):
        return read_side(source)
    return stored_side(source, Store(store))
