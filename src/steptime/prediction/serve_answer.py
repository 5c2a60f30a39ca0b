"""Answers a serve case: its figures with their intervals, and what to beware of."""

from math import exp, hypot, log

from steptime.prediction.interval import Uncertainty, uncertainties
from steptime.prediction.job import Job
from steptime.prediction.profile import Profile
from steptime.prediction.serve import Simulated, simulate_job
from steptime.prediction.serve_load import load_warnings, longest_request, offered_rate
from steptime.spec.device_warnings import cuda_kernel_warnings, device_warnings
from steptime.spec.result import Result, Status
from steptime.spec.serve import Serve

_COST = "cost_per_million_tokens"
_OF_THROUGHPUT = ("tokens_per_s", "requests_per_s", _COST)
# Closer to the limit than this gain implies, no interval holds, and a warning says so.
_MOST_GAIN = 4
_NEVER_MORE_THAN = (
    *((f"{name}_p50_ms", f"{name}_p99_ms") for name in ("ttft", "tpot", "total")),
    *((f"ttft{summary}_ms", f"total{summary}_ms") for summary in ("", "_p50", "_p99")),
)


def answer_serve(job: Job, profile: Profile) -> Result:
    """An overloaded server is an answer, with a warning and the rate that it can hold."""
    case, graph, start = job.case, job.graph, job.graph.verdict
    assert isinstance(case, Serve)
    assert job.architecture
    assert start
    simulated = simulate_job(job, profile.constants(job.device, case.host))
    (uncertainty,) = uncertainties(profile, [job], None)
    metrics = _with_intervals(case, simulated, uncertainty)
    metrics |= {"params": job.architecture.params, "peak_memory_bytes": round(graph.memory.peak_bytes)} | start.metrics
    context = job.architecture.context
    warnings = [*load_warnings(case, simulated.outcome, context), *graph.warnings, *start.warnings]
    if context and (longest := longest_request(case)) > context:
        warnings.append(f"{longest:,} tokens is past the model's context of {context:,}.")
    warnings += [*cuda_kernel_warnings(job.device), *device_warnings(case, job.device)]
    status: Status = "ok" if start.fits else "oom"
    return Result(case, "predicted", status, metrics, start.fits, start.message, tuple(warnings), uncertainty.basis)


def _with_intervals(case: Serve, simulated: Simulated, uncertainty: Uncertainty) -> dict[str, float]:
    figures = dict(simulated.outcome.metrics)
    if case.price is not None:
        figures[_COST] = 1e6 * case.price * case.total_gpus / (3600 * figures["tokens_per_s"])
    keeps_pace = bool(case.rate or case.trace) and not simulated.outcome.overloaded
    # Nearly all measured errors are of closed loops, so an open one adds what its feedback makes of them.
    gain = _feedback_gain(simulated) if keeps_pace else 1
    added = log(uncertainty.bounds("tpot_ms", 1)[1]) * (gain**2 - 1) ** 0.5
    least_rate, most_rate = uncertainty.bounds("tokens_per_s", 1)
    # However fast a server turns out to be, it serves no more than it is sent.
    most_served = min(most_rate, max(offered_rate(case) / figures["requests_per_s"], 1))
    metrics = {}
    for metric, value in figures.items():
        metrics[metric] = value
        if metric.endswith("_ms"):
            low, high = (hypot(log(bound), added) for bound in uncertainty.bounds(metric, 1))
            factors = exp(-low), exp(high)
        elif keeps_pace and case.rate and not case.requests and metric in _OF_THROUGHPUT:
            # In the steady state these follow from the rate, however fast the server is.
            continue
        elif metric == _COST:
            factors = 1 / most_served, 1 / least_rate
        else:
            factors = least_rate, most_served if metric in _OF_THROUGHPUT else most_rate
        metrics[f"{metric}_low"], metrics[f"{metric}_high"] = value * factors[0], value * factors[1]
    return _in_order(metrics)


def _in_order(metrics: dict[str, float]) -> dict[str, float]:
    """Each metric's width comes from its own errors, which alone could end a whole's interval below its part's.

    Low ends are left alone: to raise them would narrow an interval past what was measured.
    """
    ordered = dict(metrics)
    for lesser, greater in _NEVER_MORE_THAN:
        if lesser in ordered:
            ordered[f"{greater}_high"] = max(ordered[f"{greater}_high"], ordered[f"{lesser}_high"])
    return ordered


def _feedback_gain(simulated: Simulated) -> float:
    """How many times over an error in a step's time shows in an open loop, where slower steps gather larger batches.

    Let a step take s x (fixed + each x batch), with batch proportional to TPOT by Little's law. Then
    d ln TPOT / d ln s = TPOT / fixed, where `fixed` is what is left of a step as its tangent reaches an empty batch.
    """
    outcome, times = simulated.outcome, simulated.deployment.main.times
    step = max(outcome.steps, key=lambda kind: kind.of_later_tokens).step
    if "tpot_ms" not in outcome.metrics:
        return 1
    batch, context = max(step.decoding, 1), outcome.mean_prompt + outcome.mean_new_tokens / 2
    fixed_us = 2 * times.decode(batch, context).time_us - times.decode(2 * batch, context).time_us
    round_us = 1e3 * outcome.metrics["tpot_ms"] * simulated.deployment.main.policy.tokens_gained
    return max(round_us / max(fixed_us, round_us / _MOST_GAIN), 1)
