"""Turns the timer's samples into a result."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from steptime.measurement.timer import Timing
from steptime.spec.case import Case, Generate
from steptime.spec.errors import SteptimeError
from steptime.spec.result import Result
from steptime.spec.samples import summarise


def timed_result(
    case: Case,
    timing: Timing,
    times: Mapping[str, list[float]],
    rates: Mapping[str, list[float]] | None = None,
    *,
    compiled: bool = False,
) -> Result:
    """A result that summarises `times` and `rates`, each by metric and in its unit, and keeps `times` raw."""
    metrics: dict[str, float] = {}
    for metric, values in {**times, **(rates or {})}.items():
        metrics |= summarise(metric, values)
    if compiled:
        metrics["compile_ms"] = timing.startup_s * 1e3
    return Result(case, "measured", metrics=metrics, fits=True, warnings=timing.warnings, samples=dict(times))


def generation_result(case: Generate, timing: Timing) -> Result:
    """The result of `time_generation`. The first token belongs to prefill, so decoding makes one token fewer."""
    times = {"ttft_ms": [prefill * 1e3 for prefill, _ in timing.laps]}
    rates = {}
    if decoded := case.new_tokens - 1:
        times["tpot_ms"] = [decode * 1e3 / decoded for _, decode in timing.laps]
        rates["tokens_per_s"] = [case.batch * decoded / decode for _, decode in timing.laps]
    times["total_ms"] = [seconds * 1e3 for seconds in timing.seconds]
    return timed_result(case, timing, times, rates, compiled=case.compile)


def confirm_compiled(result: Result) -> None:
    """torch.compile can fall back to eager without a word, as under TORCHDYNAMO_DISABLE."""
    counters: Any = import_module("torch._dynamo.utils").counters
    if not (graphs := counters["stats"]["unique_graphs"]):
        raise SteptimeError("torch.compile compiled nothing; unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE")
    result.tags["compiled_graphs"] = graphs
    # A hit in Inductor's cache on disk makes compile_ms several times shorter.
    result.tags["compile_cache"] = "cold" if counters["inductor"]["fxgraph_cache_miss"] else "warm"
