"""Times any command."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace

from steptime.measurement.command import command_results, run_process
from steptime.measurement.environment import host_label
from steptime.measurement.provenance import Provenance
from steptime.spec.errors import SteptimeError
from steptime.spec.paths import PathLike
from steptime.spec.result import Results
from steptime.store import Store


def measure_command(
    command: Sequence[str],
    *,
    name: str | None = None,
    runs: int = 5,
    warmup: int = 1,
    timeout_s: float | None = None,
    store: PathLike | None = None,
    progress: Callable[[str], None] = lambda line: None,
) -> Results:
    """Run `command`, a program and its arguments, `runs` times after `warmup` untimed runs, and store each result.

    A result holds the wall time as `total_ms`, and every number in the JSON objects that the command prints. An object
    with a `name` is a case of its own. The first run that exits with an error ends the series.
    """
    check_command(command, runs)
    name, destination = name or shlex.join(command), Store(store)
    destination.check_writable()
    provenance, host = Provenance(), host_label()
    results = Results()
    for number in range(1 - warmup, runs + 1):
        progress(f"run {number} of {runs}" if number > 0 else "warming up")
        finished = run_process(command, timeout_s=timeout_s)
        if number > 0 or finished.fault:
            new = [
                provenance.stamp(replace(result, case=result.case.replace(host=host)))
                for result in command_results(name, finished)
            ]
            destination.add(new)
            results += new
        if finished.fault:
            break
    return results


def check_command(command: Sequence[str], runs: int) -> None:
    if isinstance(command, str) or not command:
        raise SteptimeError("give the program and its arguments as separate words, as in: -- python bench.py")
    if runs < 1:
        raise SteptimeError(f"runs cannot be {runs}: it should be at least 1")
