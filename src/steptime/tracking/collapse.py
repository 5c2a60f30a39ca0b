"""Changes too large to need statistics: a metric that fell to zero, turned NaN or infinite, or lost all its values."""

import math
from collections.abc import Sequence

from steptime.spec.metrics import TIMINGS
from steptime.spec.result import NOT_FINITE_TAG, Result
from steptime.tracking.cases import run_values
from steptime.tracking.directions import Better
from steptime.tracking.pairing import Pair

#: No noise makes every run this many times worse, so one run a side is evidence enough.
COLLAPSE_FACTOR = 10


def describe_collapse(pair: Pair, metric: str, better: Better, *, is_expected: bool) -> str | None:
    """How `metric` broke on the new side, if it did. It `is_expected` when that side's file has a column for it."""
    if not run_values(pair.base, metric):
        return None
    before, after = (_broken_values(side, metric, better) for side in (pair.base, pair.new))
    runs = [result for result in pair.new if result.status == "ok"]
    has_values = any(math.isfinite(result.metrics.get(metric, math.nan)) for result in runs)
    # A case that broke now and then before is judged on its good runs, as long as it has any.
    if after and (not before or len(after) == len(runs) or not has_values):
        return f"{metric} is {after[0]} in {len(after):,} of {len(runs):,} runs"
    if runs and not has_values and (is_expected or not any(result.metrics for result in runs)):
        return f"no run has a value for {metric}"
    return None


def rose_from_zero(pair: Pair, metric: str, better: Better) -> bool:
    """Whether a cost that was 0 in every run, such as a count of errors, is now above it in every run."""
    before, after = ([run.metrics[metric] for run in side if metric in run.metrics] for side in (pair.base, pair.new))
    return better == "lower" and metric not in TIMINGS and set(before) == {0} and bool(after) and min(after) > 0


def _broken_values(results: Sequence[Result], metric: str, better: Better) -> list[str]:
    broken = []
    for result in (result for result in results if result.status == "ok"):
        value = result.metrics.get(metric)
        if metric in str(result.tags.get(NOT_FINITE_TAG, "")).split(","):
            broken.append("not a finite number")
        # A cost of the user's own may well reach 0. A rate that does has collapsed, and nothing takes no time.
        elif value is not None and (
            not math.isfinite(value) or (value <= 0 and (better == "higher" or metric in TIMINGS))
        ):
            broken.append(f"{value:g}")
    return broken
