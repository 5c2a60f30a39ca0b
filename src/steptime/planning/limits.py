"""The limits that a plan must meet, and how people write them."""

import re
from collections.abc import Mapping
from datetime import timedelta

from pydantic import TypeAdapter, ValidationError

from steptime.spec.case import Count
from steptime.spec.errors import SteptimeError
from steptime.spec.result import Result

#: The most that a metric may be, by its name: hours, cost, ttft_ms, tpot_ms, ttft_p99_ms or tpot_p99_ms.
Limits = Mapping[str, float]
Duration = str | timedelta | None

MAX_GLOBAL_BATCH = 10**7
_SECONDS = {
    "ms": 1e-3,
    **dict.fromkeys(("s", "sec", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86400),
}
_PART = r"(\d+(?:\.\d+)?(?:e[+-]?\d+)?|\.\d+)\s*([a-z]+)\s*"


def limits_of(deadline: Duration, budget: float | None, **latencies: Duration) -> dict[str, float]:
    """`latencies` are named as their flags are: max_ttft, max_tpot_p99."""
    limits = {
        "hours": deadline is not None and seconds("deadline", deadline) / 3600,
        "cost": budget is not None and positive("budget", budget),
    }
    for name, duration in latencies.items():
        if duration is not None:
            limits[f"{name.removeprefix('max_')}_ms"] = seconds(name.replace("_", "-"), duration) * 1e3
    return {metric: limit for metric, limit in limits.items() if limit}


def seconds(name: str, duration: str | timedelta) -> float:
    """A bare number is refused: 12 could be hours for a deadline, and 40 milliseconds for a token."""
    if isinstance(duration, timedelta):
        return positive(name, duration.total_seconds())
    text = str(duration).strip().lower()
    parts = re.findall(_PART, text)
    if not re.fullmatch(f"(?:{_PART})+", text) or any(unit not in _SECONDS for _, unit in parts):
        raise SteptimeError(f"{name} is {duration!r}; give a time with its unit, such as 40ms, 1.5s, 90m, 12h or 2d")
    return positive(name, sum(float(amount) * _SECONDS[unit] for amount, unit in parts))


def positive(name: str, value: float) -> float:
    if not 0 < value <= 1e15:
        raise SteptimeError(f"{name} must lie above 0 and below 1e15, not {value:g}")
    return value


def sequences(global_batch: int | float | str) -> int:
    """A global batch, written as any other count is."""
    try:
        count = TypeAdapter(Count).validate_python(global_batch)
    except ValidationError:
        count = 0
    if not 1 <= count <= MAX_GLOBAL_BATCH:
        raise SteptimeError(
            f"global-batch counts sequences, from 1 to {MAX_GLOBAL_BATCH:,}; it cannot be {global_batch!r}"
        )
    return int(count)


def excess(result: Result, limits: Limits, suffix: str = "") -> float:
    """The largest ratio of a metric to its limit, so at most 1 when all are met. `_high` judges the slow end."""
    return max((result.metrics.get(metric + suffix, 0) / limit for metric, limit in limits.items()), default=0)
