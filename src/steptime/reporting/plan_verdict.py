"""The sentences that open a plan: its winner with the doubts about it, or why nothing will do."""

from collections.abc import Iterable, Iterator

from steptime.planning.limits import excess
from steptime.planning.plan import Plan
from steptime.reporting.settings import in_words
from steptime.reporting.units import counted, quantity, ranged
from steptime.spec.case import Generate, Serve, Train
from steptime.spec.result import Result

_SAFER = 0.9
_LIMIT_NAMES = {"hours": "deadline", "cost": "budget", "ttft_ms": "TTFT limit", "tpot_ms": "TPOT limit"}
_LIMIT_NAMES |= {"ttft_p99_ms": "p99 TTFT limit", "tpot_p99_ms": "p99 TPOT limit"}


def cheapest_verdicts(plan: Plan, best: Result) -> Iterator[str]:
    """The first is the answer."""
    quoted = ["cost"]
    if isinstance(best.case, Train):
        measure = f"in {_figure(best, 'hours')}"
        quoted.append("hours")
    else:
        measure = "an hour" if "total_gpus" in best.tags else "a million tokens"
    yield f"Cheapest: {setup_of(best)}, for {_figure(best, 'cost')} {measure}."
    intervals = [ranged(name, bounds) for name in quoted if (bounds := best.interval(name)) and bounds[1]]
    price = f"{quantity('cost', best.case.price or 0)} a GPU-hour"
    yield f"90% interval: {', and '.join(intervals)}, at {price}." if intervals else f"That is at {price}."
    if isinstance(best.case, Serve):
        yield f"A million new tokens cost {_figure(best, 'cost_per_million_tokens')}."
    yield from _limit_verdicts(plan, best)
    if best.fits is None:
        yield "Whether it fits is undecided, since some of the config's settings are not modelled."
    if best.metrics.get("host_memory_bytes"):
        yield f"Its offloading needs {_figure(best, 'host_memory_bytes')} of RAM on each node."
    if rival := plan.rival:
        took = f" in {_figure(rival, 'hours')}" if isinstance(rival.case, Train) else ""
        yield f"Too close to call: {_beside(rival, best, plan)} would cost {_figure(rival, 'cost')}{took}."
        if rival.metrics["cost_high"] < _SAFER * best.metrics["cost_high"]:
            yield f"That is the safer choice, since its interval ends at {_figure(rival, 'cost_high')}."
    if isinstance(best.case, Generate | Serve) and best.case.quantization not in (None, "none"):
        yield f"Check the quality of {best.case.quantization} on your task; --quantization none rules it out."
    if own := plan.own_precision:
        yield f"At the checkpoint's own precision: {setup_of(own)}, for {_figure(own, 'cost')} an hour."


def nothing_will_do(plan: Plan) -> str:
    closest = plan.closest
    assert closest is not None
    if plan.binding == ("memory",):
        return f"Nothing fits in memory. The closest is {setup_of(closest)}: {closest.message}."
    reached = " and ".join(_figure(closest, name) for name in plan.limits if name in closest.metrics)
    return f"Nothing meets {limits_in_words(plan, plan.binding)}. The closest is {setup_of(closest)}, at {reached}."


def limits_in_words(plan: Plan, names: Iterable[str]) -> str:
    return " and ".join(f"the {_LIMIT_NAMES[name]} of {quantity(name, plan.limits[name])}" for name in names)


def setup_of(result: Result) -> str:
    case = result.case
    if isinstance(case, Generate) and case.reads_gguf:
        gpus = f"{case.gpus} x " if case.gpus > 1 else ""
        memory = f" with {case.memory_gb:g} GB" if case.memory_gb else ""
        return f"{case.quantization or 'the file'} on {gpus}{case.device}{memory}"
    words = f"{case.gpus} x {case.device}"
    if isinstance(case, Generate | Serve):
        if case.quantization not in (None, "none"):
            words += f" in {case.quantization}"
        if (replicas := result.tags.get("replicas", getattr(case, "replicas", 1))) not in (None, 1):
            words = f"{replicas} replicas of {words}"
    if isinstance(case, Serve) and case.prefill_replicas:
        words += f" and {counted(case.prefill_replicas, 'prefill replica')} of {counted(case.prefill_gpus or 1, 'GPU')}"
    return words


def _limit_verdicts(plan: Plan, best: Result) -> Iterator[str]:
    if at_risk := [name for name, limit in plan.limits.items() if excess(best, {name: limit}, "_high") > 1]:
        safe = next((choice for choice in plan.choices if excess(choice, plan.limits, "_high") <= 1), None)
        advice = f"; {_beside(safe, best, plan)} does not" if safe else ""
        yield f"At the slow end of its interval it breaks {limits_in_words(plan, at_risk)}{advice}."


def _beside(other: Result, best: Result, plan: Plan) -> str:
    """On the winner's own hardware, a set-up is told by the settings that differ."""
    if setup_of(other) != setup_of(best):
        return setup_of(other)
    theirs, ours = other.case.effective(), best.case.effective()
    differing = {name: theirs[name] for name in plan.searched if name in theirs and theirs[name] != ours.get(name)}
    return f"the same with {in_words(differing) or 'other settings'}"


def _figure(result: Result, metric: str) -> str:
    return quantity(metric, result.metrics[metric])
