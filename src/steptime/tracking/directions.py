"""Which metrics of a result are tracked, and which way is better for each."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Literal

from steptime.spec.errors import SteptimeError, suggest
from steptime.spec.metrics import (
    INTERVAL_SUFFIXES,
    LATENCIES,
    METRICS,
    PERCENTILES,
    SUMMARY_SUFFIXES,
    TIMINGS,
    percentile_metric,
)

Better = Literal["lower", "higher"]

_RATE = re.compile(r"(_per_(s|sec|second)|(^|_)(throughput|fps|qps|tps|[gt]?flops|gbps))$", re.IGNORECASE)
_COST = re.compile(r"(^|_)(ns|us|ms|s|sec|seconds|time|latency|bytes|[kmg]i?b)$", re.IGNORECASE)
# These restate a time, so beside one they would only repeat its verdict.
_DERIVED = {"mfu", "gbps", "gflops", "roofline_share", "hours", "cost"}
# These follow the state of a cache or the temperature of the room more than they follow the code.
_ON_REQUEST = {"compile_ms", "energy_j"}


@lru_cache(maxsize=1024)
def better(metric: str) -> Better | None:
    """A user's own metric says it through the unit that ends its name."""
    if metric in METRICS:
        return METRICS[metric].better
    return "higher" if _RATE.search(metric) else "lower" if _COST.search(metric) else None


def is_memory(metric: str) -> bool:
    return metric.endswith("_bytes")


class MetricChoice:
    """The metrics named as `step_ms` or `loss:lower`; with none named, every one whose direction is known."""

    def __init__(self, named: Iterable[str] = ()) -> None:
        self.named = dict(map(_parse, named))
        self._seen: set[str] = set()

    def among(self, metrics: Collection[str], kind: str) -> dict[str, Better]:
        """The tracked ones of a case's `metrics`, times first."""
        self._seen.update(metrics)
        if self.named:
            return {metric: way for metric, way in self.named.items() if metric in metrics}
        left_out = set(_ON_REQUEST)
        if any(metric in metrics for metric in TIMINGS):
            left_out |= _DERIVED
        if kind == "serve":
            left_out |= _restated_by_a_server(metrics)
        elif kind != "custom" and ("step_ms" in metrics or "tpot_ms" in metrics):
            left_out.add("tokens_per_s")
        if kind not in ("custom", "serve") and "ttft_ms" in metrics and "tpot_ms" in metrics:
            left_out.add("total_ms")
        ordered = sorted(metrics, key=lambda metric: TIMINGS.index(metric) if metric in TIMINGS else len(TIMINGS))
        return {metric: way for metric in ordered if metric not in left_out and (way := better(metric))}

    def notes(self) -> list[str]:
        """Call this last. It raises if a named metric never turned up, and names the metrics that were passed over."""
        plain = {metric for metric in self._seen if not metric.endswith((*SUMMARY_SUFFIXES, *INTERVAL_SUFFIXES))}
        for metric in self.named:
            if metric not in self._seen:
                raise SteptimeError(f"no result has the metric {metric!r}.{suggest(metric, plain)}")
        unknown = sorted(metric for metric in plain if metric not in METRICS and not better(metric))
        if self.named or not unknown:
            return []
        return [
            f"Left out, as the better direction is unknown: {', '.join(unknown[:10])}. "
            f"Give it as --metric {unknown[0]}:lower or :higher."
        ]


def _restated_by_a_server(metrics: Collection[str]) -> set[str]:
    """Under load, throughput and the longest tail move apart from the means, so they are judged too."""
    restated = {"cost_per_million_tokens", "requests_per_s"} if "tokens_per_s" in metrics else set()
    for latency in LATENCIES:
        percentiles = [name for percent in PERCENTILES if (name := percentile_metric(latency, percent)) in metrics]
        if latency == "total_ms" and "ttft_ms" in metrics and "tpot_ms" in metrics:
            restated.add(latency)
        restated.update(percentiles[:-1] if latency in metrics else percentiles[1:-1])
    return restated


def _parse(text: str) -> tuple[str, Better]:
    metric, _, way = text.rpartition(":")
    if way in ("lower", "higher") and metric:
        return metric, "lower" if way == "lower" else "higher"
    if known := better(text):
        return text, known
    raise SteptimeError(
        f"which direction is better for {text!r}?{suggest(text, METRICS)} Write --metric {text}:lower or {text}:higher"
    )
