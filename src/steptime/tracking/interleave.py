"""Measures two commits by turns, so that drift in the machine falls on both alike."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from steptime.formats.read import read_results
from steptime.measurement.command import command_results, run_process
from steptime.measurement.environment import host_label
from steptime.measurement.provenance import new_run, timestamp
from steptime.spec.case import Custom
from steptime.spec.errors import SteptimeError
from steptime.spec.result import Result
from steptime.spec.whole_file import write_whole
from steptime.tracking.git import short_commit
from steptime.tracking.worktrees import Worktree


class Benchmark(Protocol):
    def warm_up(self, tree: Worktree) -> None: ...

    def run(self, tree: Worktree) -> list[Result]:
        """One independent run of every case."""


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    name: str
    timeout_s: float | None

    def warm_up(self, tree: Worktree) -> None:
        """A fresh checkout has no bytecode and no build caches."""
        self.run(tree)

    def run(self, tree: Worktree) -> list[Result]:
        try:
            finished = run_process(
                tree.command(self.words), folder=tree.folder, environment=tree.environment(), timeout_s=self.timeout_s
            )
            results = command_results(self.name, finished)
        except SteptimeError as error:
            # The other commit may well have the program.
            results = [Result(Custom(name=self.name), "measured", "error", message=str(error))]
        return [replace(result, case=result.case.replace(host=host_label())) for result in results]


@dataclass(frozen=True)
class SuiteCommand:
    """Run by `steptime measure cases`. In steptime's own repository, that is each commit's own steptime."""

    name_or_file: str
    flags: Sequence[str]
    timeout_s: float | None

    def warm_up(self, tree: Worktree) -> None:
        """Nothing to do: the timer warms up each case."""

    def run(self, tree: Worktree) -> list[Result]:
        path, output = Path(self.name_or_file), tree.root.with_suffix(".json")
        suite = str(tree.twin(path) or path.absolute()) if path.is_file() else self.name_or_file
        command = [sys.executable, "-m", "steptime", "measure", "cases", suite, *self.flags]
        command += ["--format", "json", "--store", str(tree.root.with_suffix(".db"))]
        finished = run_process(command, folder=tree.folder, environment=tree.environment(), timeout_s=self.timeout_s)
        if not finished.stdout.startswith("["):
            raise SteptimeError(f"measuring {self.name_or_file} at {short_commit(tree.commit)} ended: {finished.fault}")
        write_whole(output, finished.stdout)
        return [_at_origin(result, tree) for result in read_results(output).results if result.source != "predicted"]


def build(tree: Worktree, shell_line: str) -> None:
    shell = ["sh", "-c"] if os.name == "posix" else ["cmd", "/c"]
    finished = run_process(tree.command([*shell, shell_line]), folder=tree.folder, environment=tree.environment())
    if finished.fault:
        raise SteptimeError(f"--build at {short_commit(tree.commit)} ended: {finished.fault}")


def interleave(
    benchmark: Benchmark, trees: Sequence[Worktree], runs: int, progress: Callable[[str], None]
) -> Iterator[tuple[int, list[Result]]]:
    """Each run's side and results, in the order ABBAABBA, which cancels a steady drift where ABAB would not."""
    for tree in trees:
        benchmark.warm_up(tree)
    run, sides = new_run(), list(enumerate(trees))
    for number in range(runs):
        for side, tree in reversed(sides) if number % 2 else sides:
            progress(f"run {number + 1} of {runs} at {short_commit(tree.commit)}")
            provenance = f"{run}-{('base', 'new')[side]}"
            results = benchmark.run(tree)
            for result in results:
                result.run, result.commit, result.timestamp = provenance, tree.commit, result.timestamp or timestamp()
                # What --build changes in a checkout belongs to the commit.
                result.tags.pop("dirty", None)
            yield side, results


def _at_origin(result: Result, tree: Worktree) -> Result:
    """A model or device file goes by its place in the user's checkout, so that the two sides pair."""
    for field in ("model", "device"):
        path = Path(getattr(result.case, field, None) or "")
        if path.is_relative_to(tree.root):
            result.case = result.case.replace(**{field: str(tree.origin / path.relative_to(tree.root))})
    return result
