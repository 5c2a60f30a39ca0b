"""The metrics that a result can hold: unit, and which direction is better."""

from typing import Literal, NamedTuple


class Metric(NamedTuple):
    unit: str
    better: Literal["lower", "higher"] | None


#: For a loaded server, ttft_ms, tpot_ms and total_ms are means over requests, and these lie beside them.
PERCENTILES = (50, 90, 95, 99)
LATENCIES = ("ttft_ms", "tpot_ms", "total_ms")


def percentile_metric(latency: str, percent: int) -> str:
    """ttft_p99_ms for ttft_ms and 99."""
    return f"{latency.removesuffix('_ms')}_p{percent}_ms"


METRICS = {
    "time_us": Metric("us", "lower"),
    "step_ms": Metric("ms", "lower"),
    "generation_ms": Metric("ms", "lower"),
    "tokens_per_s": Metric("tokens/s", "higher"),
    "ttft_ms": Metric("ms", "lower"),
    "tpot_ms": Metric("ms", "lower"),
    "total_ms": Metric("ms", "lower"),
    **{percentile_metric(latency, percent): Metric("ms", "lower") for latency in LATENCIES for percent in PERCENTILES},
    "requests_per_s": Metric("requests/s", "higher"),
    "max_requests_per_s": Metric("requests/s", "higher"),
    "cost_per_million_tokens": Metric("$", "lower"),
    "hours": Metric("h", "lower"),
    "cost": Metric("$", "lower"),
    "params": Metric("count", None),
    "mfu": Metric("share", "higher"),
    "gbps": Metric("GB/s", "higher"),
    "gflops": Metric("GFLOP/s", "higher"),
    "roofline_share": Metric("share", "higher"),
    "checks_passed": Metric("count", None),
    "checks": Metric("count", None),
    "peak_memory_bytes": Metric("bytes", "lower"),
    "reserved_memory_bytes": Metric("bytes", "lower"),
    "host_memory_bytes": Metric("bytes", "lower"),
    "loading_host_memory_bytes": Metric("bytes", "lower"),
    "file_bytes": Metric("bytes", "lower"),
    "kv_tokens": Metric("count", "higher"),
    "max_concurrency": Metric("count", "higher"),
    "compile_ms": Metric("ms", "lower"),
    "perplexity": Metric("", "lower"),
    "perplexity_change": Metric("share", None),
    "energy_j": Metric("J", "lower"),
}

# The times and rates that can be measured and predicted. A result's headline is the first that it holds.
TIMINGS = ("time_us", "step_ms", "tokens_per_s", "ttft_ms", "tpot_ms", "total_ms")
SUMMARY_SUFFIXES = ("_mean", "_std", "_min", "_max")
INTERVAL_SUFFIXES = ("_low", "_high")


def base_metric(column: str) -> str | None:
    """The metric that `column` holds or describes (`step_ms` for `step_ms_std`), or None."""
    if column in METRICS:
        return column
    stem, _, suffix = column.rpartition("_")
    return stem if stem in METRICS and f"_{suffix}" in (*SUMMARY_SUFFIXES, *INTERVAL_SUFFIXES) else None
