"""Numbers for people: three significant digits, in a unit that suits the value."""

from math import isfinite

from steptime.spec.metrics import METRICS, base_metric

_SECONDS = {"us": 1e-6, "ms": 1e-3, "h": 3600.0}
_HEADINGS = {
    "generation_ms": "generating",
    "ttft_ms": "TTFT",
    "tpot_ms": "TPOT",
    "ttft_p99_ms": "p99 TTFT",
    "tpot_p99_ms": "p99 TPOT",
    "tokens_per_s": "tokens/s",
    "requests_per_s": "requests/s",
    "max_requests_per_s": "max requests/s",
    "gbps": "GB/s",
    "gflops": "GFLOP/s",
    "mfu": "MFU",
    "roofline_share": "roofline",
    "peak_memory_bytes": "memory",
    "reserved_memory_bytes": "reserved",
    "host_memory_bytes": "host RAM",
    "max_concurrency": "requests that fit",
    "hours": "job time",
    "cost_per_million_tokens": "$/M tokens",
    "compile_ms": "compiling",
    "perplexity_change": "change",
    "energy_j": "energy (J)",
}
_FIELD_UNITS = {
    **dict.fromkeys(("seq", "mean_seq", "prompt", "max_len"), "tokens"),
    "rate": "req/s",
    "price": "$/GPU-h",
}


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.95 or value == int(value) else f"{value:#.3g}"


def count(value: float) -> str:
    """8.03B."""
    for scale, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        # 999.9M would otherwise round up to 1,000M.
        if value >= 0.9995 * scale:
            return number(max(value / scale, 1)) + suffix
    return number(value)


def duration(seconds: float) -> str:
    for limit, scale, unit in ((1e-3, 1e-6, "us"), (1, 1e-3, "ms"), (120, 1, "s"), (3600, 60, "min")):
        if abs(seconds) < limit:
            return f"{number(seconds / scale)} {unit}"
    return f"{number(seconds / 3600)} h"


def size(bytes_: float) -> str:
    for scale, unit in ((2**40, "TiB"), (2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if abs(bytes_) >= scale:
            return f"{number(bytes_ / scale)} {unit}"
    return f"{bytes_:.0f} B"


def dollars(value: float) -> str:
    return f"${value:,.0f}" if value >= 100 else f"${value:.2f}" if value >= 0.1 else f"${value:.2g}"


def quantity(column: str, value: float) -> str:
    """`value` as the metric in `column` is best read. Rates are bare, since their heading names the unit."""
    if not isfinite(value):
        return str(value)
    metric = base_metric(column)
    unit = METRICS[metric].unit if metric else ""
    if unit in _SECONDS:
        return duration(value * _SECONDS[unit])
    if unit == "share":
        return f"{value:.1%}" if value < 0.0995 else f"{value:.0%}"
    return {"bytes": size, "$": dollars, "count": count}.get(unit, number)(value)


def ranged(metric: str, bounds: tuple[float, float]) -> str:
    return " to ".join(quantity(metric, bound) for bound in bounds)


def plus_minus(bounds: tuple[float, float]) -> str:
    """An interval as the factor by which its ends differ from their geometric middle.

    From a factor of two on it is said as one, since ±150% would seem to reach below zero.
    """
    low, high = bounds
    factor = (high / low) ** 0.5
    return f"±{factor - 1:.0%}" if factor < 1.995 else f"within {factor:.1f}x"


def counted(amount: float, noun: str) -> str:
    return f"{amount:,.15g} {noun}{'' if amount == 1 else 's'}"


def heading(metric: str) -> str:
    """A rate's heading is its unit. Other figures carry their own."""
    return _HEADINGS.get(metric, metric.removesuffix("_ms").removesuffix("_us"))


def field_heading(field: str) -> str:
    """With its unit, unless its name gives that."""
    return f"{field} ({_FIELD_UNITS[field]})" if field in _FIELD_UNITS else field
