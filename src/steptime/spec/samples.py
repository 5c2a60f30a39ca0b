"""Turns repeated readings of a metric into the columns that a result holds."""

import statistics
from collections.abc import Sequence


def summarise(metric: str, values: Sequence[float]) -> dict[str, float]:
    """The median under `metric`, with its mean, deviation and extremes. One value has no deviation."""
    summary = {metric: statistics.median(values), f"{metric}_mean": statistics.fmean(values)}
    if len(values) > 1:
        summary[f"{metric}_std"] = statistics.stdev(values)
    return summary | {f"{metric}_min": min(values), f"{metric}_max": max(values)}
