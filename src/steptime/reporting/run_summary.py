"""The lines that the Trainer callback prints when training ends."""

from steptime.reporting.units import duration, number, size
from steptime.spec.result import Result

_BETWEEN_STEPS = {
    "data_wait_ms": "waiting for data",
    "logging_ms": "logging",
    "evaluating_ms": "evaluating",
    "saving_ms": "saving",
}
_LEAST_SHARE = 0.01


def run_summary(result: Result) -> str:
    step_ms = result.metrics["step_ms"]
    figures = [f"{duration(step_ms / 1e3)} a step", f"{number(result.metrics['tokens_per_s'])} tokens/s within it"]
    if result.peak_memory_bytes:
        figures.append(f"{size(result.peak_memory_bytes)} at the peak")
    pauses = {label: float(result.tags.get(tag) or 0) for tag, label in _BETWEEN_STEPS.items()}
    whole_ms = result.metrics.get("step_ms_mean", step_ms) + sum(pauses.values())
    costs = [
        f"{duration(time_ms / 1e3)} {label} ({time_ms / whole_ms:.0%} of the run)"
        for label, time_ms in pauses.items()
        if time_ms >= _LEAST_SHARE * whole_ms
    ]
    lines = [f"steptime: {', '.join(figures)}, over {result.tags['steps']} steps."]
    if costs:
        lines.append(f"Between steps, on average: {', '.join(costs)}.")
    if (padding := float(result.tags.get("padding_share") or 0)) >= _LEAST_SHARE:
        lines.append(f"{padding:.0%} of each batch is padding.")
    return "\n  ".join([*lines, "`steptime diagnose` ranks the causes and what to change."])
