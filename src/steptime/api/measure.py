"""Measures cases on the device at hand, or on a cluster's."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace

from steptime.measurement.support import check_workload, require_measure_extra
from steptime.measurement.timer import DEFAULT_RULE, check_seconds
from steptime.prediction.profile import load_profile
from steptime.reporting.measured import progress_line
from steptime.reporting.settings import split_fields
from steptime.reporting.units import duration
from steptime.spec.case import BaseCase, Case, Generate, Op, Train
from steptime.spec.errors import SteptimeError
from steptime.spec.paths import PathLike
from steptime.spec.result import Result, Results
from steptime.store import Store
from steptime.sweep.cluster import ClusterExecutor
from steptime.sweep.executor import Executor, LocalExecutor
from steptime.sweep.forecast import predicted_tags
from steptime.sweep.llama_bench import LlamaBenchExecutor
from steptime.sweep.suite import Suite, load_suite
from steptime.sweep.sweep import Options, Slot, Sweep

_MAX_RUNS = 1000


def measure(
    cases: Case | Iterable[Case] | PathLike,
    *,
    fields: Mapping[str, object] | None = None,
    runs: int = 1,
    max_time_s: float = 10.0,
    timeout_s: float = 1800.0,
    real_weights: bool = False,
    force: bool = False,
    resume: bool = False,
    dry_run: bool = False,
    cluster: str | None = None,
    store: PathLike | None = None,
    profile: PathLike | None = None,
    progress: Callable[[str], object] = lambda line: None,
) -> Results:
    """Run each case `runs` times in fresh processes, store each result as it finishes, and return them in order.

    `cases` may also name a bundled suite, a TOML file or a table, whose fields `fields` then override. A case that
    runs out of memory, crashes, times out or cannot be measured here is a result with that status; only when none
    can be measured does this raise. One that clearly cannot fit is predicted instead, unless `force` is set.

    Warm-up and sampling take about `max_time_s` at most, and a whole case `timeout_s`. Predictions are in the tags,
    as `predicted_step_ms` and so on. A dry run returns the predictions and stores nothing. Under torchrun, the first
    rank gets the results and the others an empty list.
    """
    _check_limits(runs, max_time_s, timeout_s)
    source = _source(cases, fields or {}, progress)
    constants, destination = load_profile(profile or None), Store(store)
    if not dry_run:
        destination.check_writable()
    options = Options(DEFAULT_RULE.within(max_time_s), timeout_s, real_weights, force)
    with closing(_executor(cluster, source)) as executor:
        if isinstance(executor, LocalExecutor) and executor.is_follower:
            return Results()
        sweep = Sweep(executor, destination, options)
        chosen = source.cases_for(sweep.hardware, progress) if isinstance(source, Suite) else source
        slots = sweep.plan(chosen, constants, runs)
        if all(slot.result for slot in slots):
            raise SteptimeError(_outcome(slots[0]).message)
        if resume:
            found = sweep.resume(slots)
            progress(
                f"Resuming run {sweep.provenance.run}, with {found} done." if found else "Found nothing to resume."
            )
        _announce(sweep, slots, dry_run, progress)
        if not dry_run:
            _, varying = split_fields([_outcome(slot) for slot in slots])
            sweep.run(slots, lambda step: progress(progress_line(*step, varying)))
    return Results(_outcome(slot) for first in range(len(chosen)) for slot in slots[first :: len(chosen)])


def _check_limits(runs: int, max_time_s: float, timeout_s: float) -> None:
    if not 1 <= runs <= _MAX_RUNS:
        raise SteptimeError(f"runs cannot be {runs}: it should be from 1 to {_MAX_RUNS}")
    check_seconds("max-time", max_time_s)
    check_seconds("timeout", timeout_s)


def _source(
    cases: Case | Iterable[Case] | PathLike, fields: Mapping[str, object], note: Callable[[str], object]
) -> Suite | list[Case]:
    if isinstance(cases, str | os.PathLike):
        return load_suite(os.fspath(cases), fields, note)
    if fields:
        raise SteptimeError("fields override those of a suite or a file; set them in the cases themselves")
    listed: list[Case] = [cases] if isinstance(cases, BaseCase) else list(cases)
    if not listed:
        raise SteptimeError("there are no cases to measure")
    # A misspelt model should not wait for torch to load, let alone for the cases before it.
    for case in listed:
        if isinstance(case, Train | Generate | Op):
            check_workload(case)
    return listed


def _executor(cluster: str | None, source: Suite | list[Case]) -> Executor:
    if cluster is None and isinstance(source, list):
        of_gguf = [case for case in source if isinstance(case, Generate) and case.reads_gguf]
        if len(of_gguf) == len(source):
            return LlamaBenchExecutor(of_gguf[0].device, of_gguf[0].backend)
    require_measure_extra()
    if cluster is None:
        return LocalExecutor()
    device = source.fields.get("device") if isinstance(source, Suite) else source[0].device
    return ClusterExecutor(cluster, str(device) if device else None)


def _announce(sweep: Sweep, slots: Sequence[Slot], dry_run: bool, say: Callable[[str], object]) -> None:
    waiting = [slot for slot in slots if not slot.result and not sweep.skips(slot)]
    known = sweep.hardware.device() is not None
    line = f"{'Would measure' if dry_run else 'Measuring'} {len(waiting)} of {len(slots)} on {sweep.hardware.name}"
    if waiting:
        seconds = round(sum(slot.expected_s for slot in waiting))
        line += f", in {'about' if known else 'very roughly'} {duration(max(1, seconds))}"
    say(f"{line}.")
    if not known:
        say("This device has no known peak, so no MFU or prediction; run `steptime calibrate`.")


def _outcome(slot: Slot) -> Result:
    """A slot's result with its prediction beside it; before it has run, the prediction alone."""
    if slot.result:
        return replace(slot.result, tags=slot.result.tags | predicted_tags(slot.result, slot.prediction))
    return replace(slot.prediction or Result(slot.case, "predicted"), tags={"expected_s": round(slot.expected_s, 1)})
