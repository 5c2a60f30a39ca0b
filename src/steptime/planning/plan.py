"""A planner's answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf

from steptime.planning.limits import Limits
from steptime.spec.display import Displayed
from steptime.spec.result import Cell, Result

#: Every choice has these tags, so that a plan's rows keep its winner and limits wherever they go.
WINNER_TAG, LIMITS_TAG = "plan_winner", "plan_limits"


class Detail(str):
    """A note on method that cannot change the verdict, so that a brief answer may leave it out."""

    __slots__ = ()


@dataclass(frozen=True, repr=False)
class Plan(Displayed):
    """The set-ups worth having for a workload, or for each of several."""

    #: Those that fit, meet the limits, and that no other beats on both cost and time. Cheapest first, by workload.
    choices: list[Result]
    limits: Limits
    #: A set-up whose cost is too close to the winner's to call.
    rival: Result | None = None
    #: With no winner: the metrics whose limits cannot be met (or "memory"), and the nearest miss.
    binding: tuple[str, ...] = ()
    closest: Result | None = None
    #: What the search assumed, one sentence each.
    notes: tuple[str, ...] = ()
    #: Shell commands that would confirm the winner on real hardware.
    commands: tuple[str, ...] = ()
    #: Where the search stopped, one sentence each. A better set-up may lie beyond.
    caps: tuple[str, ...] = ()
    #: The fields whose values the search chose.
    searched: tuple[str, ...] = ()
    #: What tells this workload from the others that were planned with it, such as {"prompt": 8000}.
    workload: Mapping[str, Cell] = field(default_factory=dict)
    _parts: tuple["Plan", ...] = ()
    #: Where the winner is quantised: the cheapest fleet at the checkpoint's own precision. It is among the choices.
    own_precision: Result | None = None

    @classmethod
    def combine(cls, plans: Sequence["Plan"]) -> "Plan":
        """The choices of all. The verdict is the hardest workload's, so that it never quotes too little."""
        if len(plans) == 1:
            return plans[0]
        choices = [choice for plan in plans for choice in plan.choices]
        return replace(_hardest(plans), choices=choices, _parts=tuple(plans))

    @property
    def workloads(self) -> tuple["Plan", ...]:
        """The plan of each workload, in the order given."""
        return self._parts or (self,)

    @property
    def best(self) -> Result | None:
        """The cheapest choice. Of several workloads, that of the dearest one, or None if any has no choice."""
        if self._parts:
            return _hardest(self._parts).best
        return self.choices[0] if self.choices else None

    def rows(self) -> list[dict[str, Cell]]:
        return [choice.row() for choice in self.choices]


def _hardest(plans: Sequence[Plan]) -> Plan:
    return max(plans, key=lambda plan: plan.best.metrics.get("cost", plan.best.total_ms or 0) if plan.best else inf)
