"""Compares two sets of results: pairs their cases, and gives each metric a verdict."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from math import exp, inf, log, log1p
from statistics import fmean
from typing import NamedTuple

from steptime.spec.metrics import TIMINGS
from steptime.spec.result import Result
from steptime.tracking.cases import case_names, metric_names, run_values
from steptime.tracking.collapse import COLLAPSE_FACTOR, describe_collapse, rose_from_zero
from steptime.tracking.comparison import DEFAULT_THRESHOLD, Change, Comparison, Verdict
from steptime.tracking.directions import Better, MetricChoice, better, is_memory
from steptime.tracking.inference import MIN_RUNS, Runs, Shift, estimate_shifts, group_shift, runs_needed
from steptime.tracking.pairing import Pair, differences, pair_cases
from steptime.tracking.sides import Side

_MIN_GROUP = 3
# The runs to ask for when there are too few to estimate the noise.
_FIRST_RUNS = 3
_FAULTS = {"failed": "fails its check", "oom": "runs out of memory", "error": "ends in an error"}


class _Measured(NamedTuple):
    """A metric that both sides have, before its verdict."""

    change: Change
    #: 1 where larger is worse, else -1.
    sign: int
    runs: Runs

    @property
    def difference(self) -> float:
        return fmean(self.runs.new) - fmean(self.runs.base)


def compare_sides(
    base: Side,
    new: Side,
    *,
    threshold: float = DEFAULT_THRESHOLD,
    ignore: Collection[str] = (),
    metrics: Iterable[str] = (),
) -> Comparison:
    choice = MetricChoice(metrics)
    pairs = pair_cases(base.results, new.results, ignore)
    entries = [
        entry
        for name, pair in zip(case_names([pair.key for pair in pairs]), pairs, strict=True)
        for entry in _entries(name, pair, choice, new)
    ]
    measured = [entry for entry in entries if isinstance(entry, _Measured)]
    judged = iter(_judge(measured, log1p(threshold)))
    changes = [next(judged) if isinstance(entry, _Measured) else entry for entry in entries]
    notes = [*base.notes, *new.notes, *choice.notes()]
    if not any(pair.base and pair.new for pair in pairs):
        notes.append("No case is on both sides. If they differ in a field, pair them with --ignore FIELD.")
    every = (*_group_shifts(measured, log1p(threshold)), *changes)
    return Comparison(base.label, new.label, every, threshold, differences(pairs), tuple(dict.fromkeys(notes)))


def _entries(name: str, pair: Pair, choice: MetricChoice, new_side: Side) -> list[Change | _Measured]:
    results = [*pair.base, *pair.new]
    metrics = metric_names(results)
    tracked = choice.among(metrics, results[0].case.kind)
    counts = Change(name=name, metric="status", verdict="same", base_runs=len(pair.base), new_runs=len(pair.new))
    if status := _status_change(pair):
        return [replace(counts, verdict=status[0], note=status[1])]
    if not pair.new and new_side.unread_rows and any(run_values(pair.base, metric) for metric in tracked):
        return [replace(counts, verdict="failed", note=f"has no usable run, and {new_side.label} has unreadable rows")]
    # A rate that only restates a time is not compared, but its collapse still counts.
    restated = {metric: way for metric in TIMINGS if metric in metrics and not choice.named and (way := better(metric))}
    entries: list[Change | _Measured] = []
    for metric, way in (tracked | restated).items():
        if fault := describe_collapse(pair, metric, way, is_expected=metric in new_side.columns):
            entries.append(replace(_unjudged(name, pair, metric), verdict="failed", note=fault))
        elif metric in tracked and (entry := _metric_entry(name, pair, metric, way)):
            entries.append(entry)
    if entries or choice.named:
        return entries
    return [counts if pair.base and pair.new else replace(counts, verdict="new" if pair.new else "missing")]


def _metric_entry(name: str, pair: Pair, metric: str, way: Better) -> Change | _Measured | None:
    change = _unjudged(name, pair, metric)
    if change.base_runs and change.new_runs:
        sign = 1 if way == "lower" else -1
        logs = ([sign * log(value) for value in run_values(side, metric)] for side in (pair.base, pair.new))
        return _Measured(change, sign, Runs(metric, *logs))
    if rose_from_zero(pair, metric, way):
        return replace(change, base=0.0, base_runs=len(pair.base), verdict="slower", note="it was 0 before")
    if any(metric in run.metrics for run in (pair.new if change.base_runs else pair.base) if run.status == "ok"):
        return replace(change, verdict="inconclusive", note="a ratio needs values above zero")
    return change if change.base_runs or change.new_runs else None


def _unjudged(name: str, pair: Pair, metric: str) -> Change:
    base, new = run_values(pair.base, metric), run_values(pair.new, metric)
    return Change(
        name=name,
        metric=metric,
        base=_geometric_mean(base),
        new=_geometric_mean(new),
        verdict="missing" if base else "new",
        base_runs=len(base),
        new_runs=len(new),
    )


def _status_change(pair: Pair) -> tuple[Verdict, str] | None:
    """A verdict that makes the timings beside the point."""
    before, after = _faults(pair.base), _faults(pair.new)
    base_broken, new_broken = (
        bool(side) and all(result.status != "ok" for result in side) for side in (pair.base, pair.new)
    )
    if after:
        status, result = next((item for item in after.items() if item[0] not in before), next(iter(after.items())))
        fault = _FAULTS[status] + (f": {result.message}" if result.message else "")
        if status == "oom" and (not pair.base or base_broken):
            return ("same" if "oom" in before else "new", _FAULTS[status]) if new_broken else None
        if status not in before or (new_broken and not base_broken):
            return "failed", fault
        if new_broken:
            return "inconclusive", f"as before, {fault}"
    if base_broken:
        return ("new", f"no longer {_FAULTS[next(iter(before))]}") if pair.new else ("missing", "")
    return None


def _faults(results: Sequence[Result]) -> dict[str, Result]:
    """An example of each way in which the runs went wrong."""
    faults: dict[str, Result] = {}
    for result in results:
        if result.status != "ok":
            faults.setdefault(result.status, result)
        elif result.metrics.get("checks_passed", inf) < result.metrics.get("checks", 0):
            faults.setdefault("failed", result)
        elif result.fits is False:
            faults.setdefault("oom", result)
    return faults


def _judge(measured: Sequence[_Measured], threshold: float) -> list[Change]:
    testable = [entry.runs for entry in measured if _is_testable(entry)]
    shifts = iter(estimate_shifts(testable))
    changes = []
    for entry in measured:
        if _is_exact(entry):
            exact = Shift(entry.difference, entry.difference, entry.difference, True, 0.0)
            changes.append(_with_verdict(entry.change, entry.sign, exact, threshold))
        elif _is_testable(entry):
            shift = next(shifts)
            change = _with_verdict(entry.change, entry.sign, shift, threshold)
            if change.verdict == "inconclusive":
                # A change known to be real is open only as to which side of the threshold it lies.
                gap = threshold - abs(shift.mean) if shift.significant else max(abs(shift.mean), threshold)
                needed = runs_needed(shift.deviation, gap, 1 if shift.significant else len(testable))
                change = replace(change, runs_needed=max(needed, min(change.base_runs, change.new_runs) + 1))
            changes.append(change)
        else:
            ratio = _ratio(entry.sign * entry.difference)
            changes.append(replace(entry.change, ratio=ratio, verdict="inconclusive", runs_needed=_FIRST_RUNS))
    return [_unless_collapsed(entry, change) for entry, change in zip(measured, changes, strict=True)]


def _unless_collapsed(entry: _Measured, change: Change) -> Change:
    if change.verdict != "inconclusive" or min(entry.runs.new) - max(entry.runs.base) < log(COLLAPSE_FACTOR):
        return change
    return replace(change, verdict="slower", runs_needed=None, note=f"every run is {COLLAPSE_FACTOR}x worse or more")


def _is_exact(entry: _Measured) -> bool:
    """Memory is counted, not timed, so one run is enough unless others show it to vary."""
    return is_memory(entry.runs.metric) and len(set(entry.runs.base)) == len(set(entry.runs.new)) == 1


def _is_testable(entry: _Measured) -> bool:
    return len(entry.runs.base) + len(entry.runs.new) >= MIN_RUNS and not _is_exact(entry)


def _group_shifts(measured: Sequence[_Measured], threshold: float) -> list[Change]:
    by_metric = defaultdict(list)
    for entry in measured:
        if not _is_testable(entry) and not _is_exact(entry):
            by_metric[entry.runs.metric].append(entry)
    groups = [group for group in by_metric.values() if len(group) >= _MIN_GROUP]
    changes = []
    for group in groups:
        sign = group[0].sign
        change = Change(
            name=f"all {len(group):,} cases",
            metric=group[0].runs.metric,
            base=exp(sign * fmean(fmean(entry.runs.base) for entry in group)),
            new=exp(sign * fmean(fmean(entry.runs.new) for entry in group)),
            verdict="same",
            base_runs=1,
            new_runs=1,
            cases=len(group),
        )
        shift = group_shift([entry.difference for entry in group], len(groups))
        change = _with_verdict(change, sign, shift, threshold)
        changes.append(replace(change, runs_needed=_FIRST_RUNS if change.verdict == "inconclusive" else None))
    return changes


def _with_verdict(change: Change, sign: int, shift: Shift, threshold: float) -> Change:
    verdict: Verdict = "inconclusive"
    if shift.significant and abs(shift.mean) > threshold:
        verdict = "slower" if shift.mean > 0 else "faster"
    elif max(shift.high, -shift.low) <= threshold:
        verdict = "same"
    low, high = sorted((_ratio(sign * shift.low), _ratio(sign * shift.high)))
    return replace(change, ratio=_ratio(sign * shift.mean), ratio_low=low, ratio_high=high, verdict=verdict)


def _ratio(logarithm: float) -> float:
    # The bound keeps absurd inputs within a float's range.
    return exp(min(logarithm, 700.0))


def _geometric_mean(values: Sequence[float]) -> float | None:
    if len(set(values)) < 2:
        return values[0] if values else None
    return exp(fmean(map(log, values)))
