"""Which search plans which workload. A new search is a module of its own and one entry in `PLANNERS`."""

from collections.abc import Callable
from typing import NamedTuple

from steptime.planning.generation import plan_generation
from steptime.planning.local import plan_local
from steptime.planning.plan import Plan
from steptime.planning.pretraining import plan_pretraining
from steptime.planning.request import PlanRequest
from steptime.planning.serving.fleet import plan_fleet
from steptime.planning.training import plan_training
from steptime.spec.case import Case, Generate, Serve, Train
from steptime.spec.engines import TRAIN_ENGINES
from steptime.spec.errors import SteptimeError


class Planner(NamedTuple):
    #: What it plans, as a message names it.
    subject: str
    #: Whether it plans this case, which has the workload's model and engine.
    handles: Callable[[Case], bool]
    #: The arguments of `steptime.plan` that it honours, beside the budget. Any other is refused.
    options: tuple[str, ...]
    search: Callable[[PlanRequest], Plan]
    #: It plans for a machine that the user has. Prices are then optional, and its commands start the job.
    is_local: bool = False


def _is_large_scale(case: Case) -> bool:
    return isinstance(case, Train) and TRAIN_ENGINES[case.engine].is_large_scale


def _reads_gguf(case: Case) -> bool:
    return isinstance(case, Generate) and case.reads_gguf


_LATENCY_LIMITS = ("max_ttft", "max_tpot", "max_ttft_p99", "max_tpot_p99")
#: The first that handles a case plans it, so a planner for one family of engines goes before the general one.
PLANNERS = (
    Planner("training", _is_large_scale, ("deadline", "global_batch"), plan_pretraining),
    Planner("training", lambda case: isinstance(case, Train), ("deadline", "global_batch"), plan_training),
    Planner("a local model", _reads_gguf, ("max_ttft", "max_tpot"), plan_local, is_local=True),
    Planner("generation", lambda case: isinstance(case, Generate), ("rate", "max_ttft", "max_tpot"), plan_generation),
    Planner("serving", lambda case: isinstance(case, Serve), _LATENCY_LIMITS, plan_fleet),
)


def planner_for(case: Case) -> Planner:
    for planner in PLANNERS:
        if planner.handles(case):
            return planner
    raise SteptimeError(f"a case of kind {case.kind} cannot be planned")
