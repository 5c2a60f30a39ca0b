"""Which choices are worth having, which are too close to call, and what to say when none will do."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import inf

from steptime.planning.limits import Limits, excess
from steptime.planning.plan import Plan
from steptime.spec.case import Case
from steptime.spec.errors import SteptimeError
from steptime.spec.result import Result

# Errors on one device largely cancel between two of its set-ups, so their intervals overstate the doubt.
SAME_DEVICE_MARGIN = 0.05
_NO_SETUP = "the fields given need more GPUs than a machine with this device holds; give --gpus to plan them anyway"


@dataclass
class Search:
    """What a search has seen so far."""

    #: The metric that cost is traded against.
    time_metric: str
    limits: Limits
    #: Results that fit, whether or not they meet the limits.
    fitting: list[Result] = field(default_factory=list)
    #: The one nearest to fitting, of those that do not.
    nearest_oom: Result | None = None
    #: Why a device could not be predicted, by its name.
    errors: dict[str, str] = field(default_factory=dict)
    #: The most GPUs in any set-up that was judged.
    most_gpus: int = 0
    _judged_devices: set[str | None] = field(default_factory=set)
    _front: list[Result] = field(default_factory=list)
    #: Of the set-ups that are fast enough: the cheapest, and the cheapest on another device.
    _cheapest: list[Result] = field(default_factory=list)

    def add(self, results: Iterable[Result]) -> None:
        results = list(results)
        self.fitting += results
        for result in results:
            self.note_judged(result.case)
        # A result that breaks a limit on another metric must not hide those that it beats.
        others = {metric: limit for metric, limit in self.limits.items() if metric not in ("cost", self.time_metric)}
        self._front = pareto(
            self._front + [result for result in results if excess(result, others) <= 1], self.time_metric
        )
        fast = sorted(filter(self.is_fast_enough, self._cheapest + results), key=lambda result: result.metrics["cost"])
        self._cheapest = fast[:1] + [result for result in fast if result.case.device != fast[0].case.device][:1]

    def miss(self, result: Result) -> None:
        """Note a result that does not fit."""
        self.note_judged(result.case)
        self.nearest_oom = max(result, self.nearest_oom or result, key=headroom)

    def note_judged(self, case: Case) -> None:
        self._judged_devices.add(case.device)
        self.most_gpus = max(self.most_gpus, case.gpus)

    def is_fast_enough(self, result: Result) -> bool:
        return all(result.metrics.get(metric, 0) <= limit for metric, limit in self.limits.items() if metric != "cost")

    @property
    def cost_to_beat(self) -> float:
        """The cost of the cheapest set-up so far that fits and is fast enough."""
        return self._cheapest[0].metrics["cost"] if self._cheapest else inf

    def beats(self, least_cost: float, least_time: float, device: str | None = None) -> bool:
        """Whether something already seen is better than anything within these lower bounds, and no rival lies there.

        A rival is the cheapest set-up of its `device`, so it must also cost less than that device's best so far.
        """
        own = [result for result in self._cheapest if result.case.device == device]
        to_pass = own or self._cheapest[1:]
        may_be_runner_up = not to_pass or least_cost < to_pass[0].metrics["cost"]
        if may_be_runner_up and least_time <= self.limits.get(self.time_metric, inf):
            return False
        # The dearest point of the frontier within the cost is also the fastest.
        cheaper = bisect_right(self._front, least_cost, key=lambda result: result.metrics["cost"])
        return cheaper > 0 and self._front[cheaper - 1].metrics[self.time_metric] < least_time

    def plan(self, notes: Sequence[str]) -> Plan:
        if not self.fitting and not self.nearest_oom:
            raise SteptimeError(next(iter(self.errors.values()), _NO_SETUP))
        skipped = {device: reason for device, reason in self.errors.items() if device not in self._judged_devices}
        if skipped:
            notes = [*notes, f"Left out {', '.join(sorted(skipped))} ({skipped[min(skipped)]})."]
        if choices := [result for result in self._front if excess(result, self.limits) <= 1]:
            return Plan(choices, self.limits, rival=self._rival(choices), notes=tuple(notes))
        if not self.fitting:
            return Plan([], self.limits, binding=("memory",), closest=self.nearest_oom, notes=tuple(notes))
        closest = min(
            self.fitting,
            key=lambda result: (excess(result, self.limits), not self.is_fast_enough(result), result.metrics["cost"]),
        )
        return Plan([], self.limits, binding=self._binding(), closest=closest, notes=tuple(notes))

    def _rival(self, choices: Sequence[Result]) -> Result | None:
        best = choices[0]
        other = next((result for result in self._cheapest if result.case.device != best.case.device), None)
        if other and excess(other, self.limits) <= 1 and _within_interval(best, other):
            return other
        margin = best.metrics["cost"] * (1 + SAME_DEVICE_MARGIN)
        return next((result for result in reversed(choices[1:]) if result.metrics["cost"] < margin), None)

    def _binding(self) -> tuple[str, ...]:
        """The limits that nothing meets even alone; failing that, all of them, which conflict."""
        alone = ({metric: limit} for metric, limit in self.limits.items())
        unmet = [next(iter(limit)) for limit in alone if all(excess(result, limit) > 1 for result in self.fitting)]
        return tuple(unmet or self.limits)


def headroom(result: Result) -> float:
    """The share of memory that a planned result leaves free."""
    return float(result.tags["headroom"] or 0)


def pareto(results: Iterable[Result], time_metric: str) -> list[Result]:
    """Cheapest first, each faster than the one before. Of exact ties, the one that needs least memory stays."""
    front: list[Result] = []
    order = ("cost", time_metric, "peak_memory_bytes")
    for result in sorted(results, key=lambda result: [result.metrics[metric] for metric in order]):
        if not front or result.metrics[time_metric] < front[-1].metrics[time_metric]:
            front.append(result)
    return front


def _within_interval(cheaper: Result, dearer: Result) -> bool:
    """Either one's cost lies inside the other's 90% interval."""
    low, high = cheaper.metrics, dearer.metrics
    return high["cost"] <= low["cost_high"] or high["cost_low"] <= low["cost"]
