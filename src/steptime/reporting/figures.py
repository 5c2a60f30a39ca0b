"""A result in brief: its fit in a word, its speed in a phrase, and figures that can be compared."""

from dataclasses import replace

from steptime.prediction.memory import is_narrow_fit
from steptime.reporting.units import quantity
from steptime.spec.case import Generate, Train
from steptime.spec.result import Result

_SPEEDS = {"time_us": "a call", "step_ms": "a step", "ttft_ms": "to the first token"}
_SPEEDS |= {"tpot_ms": "to each later one", "tokens_per_s": "tokens/s"}
_ENDS = ("", "_low", "_high")
_MS_PER_HOUR = 3.6e6


def fit_word(result: Result) -> str:
    if not result.fits:
        return "unsure" if result.fits is None else "no"
    return "barely" if is_narrow_fit(result) else "yes"


def is_overloaded(result: Result) -> bool:
    return any(warning.startswith("Overloaded") for warning in result.warnings)


def speed_of(result: Result) -> str:
    metrics = result.metrics
    return ", ".join(f"{quantity(name, metrics[name])} {unit}" for name, unit in _SPEEDS.items() if name in metrics)


def comparable(result: Result) -> Result:
    """A prediction with the figures that can be set beside another's.

    One batch's cost grows with the batch, so generation is priced by the token. Training's memory is all that must fit.
    """
    case, metrics = result.case, dict(result.metrics)
    if result.source != "predicted":
        return result
    if isinstance(case, Train) and "reserved_memory_bytes" in metrics:
        metrics["peak_memory_bytes"] = metrics["reserved_memory_bytes"]
    if isinstance(case, Generate) and "cost_per_million_tokens" not in metrics:
        for end in _ENDS:
            metrics.pop(f"hours{end}", None)
            if metrics.pop(f"cost{end}", None) is not None and f"total_ms{end}" in metrics and case.price is not None:
                batch_cost = metrics[f"total_ms{end}"] / _MS_PER_HOUR * case.gpus * case.price
                metrics[f"cost_per_million_tokens{end}"] = batch_cost / (case.batch * case.new_tokens) * 1e6
    return replace(result, metrics=metrics)
