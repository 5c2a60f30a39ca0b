"""The sentences that open a list of results: which is best, and how many fit."""

from collections.abc import Iterator, Sequence

from steptime.prediction.memory import is_narrow_fit
from steptime.reporting.figures import is_overloaded
from steptime.reporting.settings import case_label, subject
from steptime.reporting.units import counted, plus_minus, quantity
from steptime.reporting.view import Headline, Row
from steptime.spec.metrics import METRICS
from steptime.spec.result import Result

#: Titles, and what follows each figure. Of each group, the first metric that any result has names a winner.
_COSTS = {"cost_per_million_tokens": ("Cheapest", " a million tokens"), "cost": ("Cheapest", "")}
_THROUGHPUTS = {
    "tokens_per_s": ("Most throughput", " tokens/s"),
    "gbps": ("Most throughput", " GB/s"),
}
_ARITHMETIC = {"gflops": ("Most throughput", " GFLOP/s")}
_TIMES = {
    "total_ms": ("Fastest", " a request"),
    "step_ms": ("Fastest", " a step"),
    "time_us": ("Fastest", " a call"),
}


def sweep_headline(results: Sequence[Result], shared: Row, columns: Sequence[str]) -> Headline:
    """`columns` are the fields that tell the cases apart. If there is a winner, the last remark counts the cases."""
    what = subject(shared, results[0].params if results else None)
    if what.startswith("on "):
        what = f"O{what[1:]}"
    tally = f"{what}: {_tally(results)}." if what else f"{_tally(results).capitalize()}."
    usable = [result for result in results if result.status == "ok" and not is_overloaded(result)]
    winners = list(_winners(usable, columns)) if "kind" in shared and columns and are_predicted(results) else []
    if not winners:
        return Headline(tally, "plain" if usable or not results else "bad")
    return Headline(winners[0], remarks=[*winners[1:], tally])


def are_predicted(results: Sequence[Result]) -> bool:
    return all(result.source == "predicted" for result in results)


def _tally(results: Sequence[Result]) -> str:
    counts = {
        "out of memory": sum(result.status == "oom" for result in results),
        "overloaded": sum(result.status == "ok" and is_overloaded(result) for result in results),
        "failed": sum(result.status == "failed" for result in results),
        "not answered": sum(result.status == "error" for result in results),
    }
    if not are_predicted(results) or not results:
        total = counted(len(results), "result")
    elif counts["out of memory"] == len(results):
        return f"{counted(len(results), 'case')}, and none fits"
    elif all(result.fits for result in results) and not counts["overloaded"]:
        return {1: "it fits", 2: "both cases fit"}.get(len(results), f"all {len(results):,} cases fit")
    else:
        total = counted(len(results), "case")
    return ", ".join([total, *(f"{number:,} {state}" for state, number in counts.items() if number)])


def _winners(usable: Sequence[Result], columns: Sequence[str]) -> Iterator[str]:
    """Of predictions of one kind that fit and keep up: the cheapest where there are prices, and the fastest."""
    # The smallest job costs least however it is run.
    if len({getattr(result.case, "job_tokens", 0) for result in usable}) == 1:
        yield from _best(usable, columns, _COSTS)
    paced = [result for result in usable if getattr(result.case, "rate", None) and result.total_ms]
    if paced and "rate" in columns:
        yield _busiest(paced, columns)
    elif paced or any(getattr(result.case, "trace", None) for result in usable):
        # A server that keeps up with a given load makes as many tokens however fast it is.
        yield from _best(usable, columns, _TIMES)
    elif all(getattr(result.case, "op", "") in ("gemm", "attention") for result in usable):
        yield from _best(usable, columns, _ARITHMETIC)
    else:
        yield from _best(usable, columns, _THROUGHPUTS | _TIMES)


def _best(results: Sequence[Result], columns: Sequence[str], measures: dict[str, tuple[str, str]]) -> list[str]:
    """One sentence, or none if there is nothing to judge by or all are equal."""
    metric = next((name for name in measures if any(name in result.metrics for result in results)), "")
    rivals = [result for result in results if metric in result.metrics]
    if not rivals or (len(rivals) > 1 and len({result.metrics[metric] for result in rivals}) == 1):
        return []
    winner = (max if METRICS[metric].better == "higher" else min)(rivals, key=lambda result: result.metrics[metric])
    title, unit = measures[metric]
    risk = "; it barely fits" if is_narrow_fit(winner) else ""
    return [f"{title}: {case_label(winner, columns)}, at {_with_doubt(winner, metric, unit)}{risk}."]


def _busiest(paced: Sequence[Result], columns: Sequence[str]) -> str:
    winner = max(paced, key=lambda result: (getattr(result.case, "rate", 0), -result.metrics["total_ms"]))
    latency = _with_doubt(winner, "total_ms", " a request")
    return f"Highest rate without overload: {case_label(winner, columns)}, at {latency}."


def _with_doubt(result: Result, metric: str, unit: str) -> str:
    bounds = result.interval(metric)
    doubt = f" ({plus_minus(bounds)})" if bounds and bounds[0] else ""
    return f"{quantity(metric, result.metrics[metric])}{unit}{doubt}"
