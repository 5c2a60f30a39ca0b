"""Searches device, layout, weight format, replicas, batch limit and disaggregation for a loaded server."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf

from steptime.planning.frontier import Search
from steptime.planning.plan import Detail, Plan
from steptime.planning.request import PlanRequest
from steptime.planning.serving.demand import demand_of
from steptime.planning.serving.estimate import MOST_UTILIZATION
from steptime.planning.serving.layouts import NODE_SIZES
from steptime.planning.serving.search import FleetSearch, hourly_cost
from steptime.planning.serving.trials import Trials
from steptime.planning.space import axis, check_size, given_size_cap, searched_fields, sizes_of, starting_cases
from steptime.spec.collector import collector_paused
from steptime.spec.models.load import load_architecture
from steptime.spec.result import Result
from steptime.spec.serve import Serve

_OWN_AXES = ("gpus", "quantization", "replicas")
_SHOWN_AXES = ("tensor_parallel", "data_parallel", "pipeline_parallel", "expert_parallel", "max_batch")
_PREFILL_AXES = ("prefill_replicas", "prefill_gpus", "prefill_data_parallel", "prefill_expert_parallel")


def plan_fleet(request: PlanRequest) -> Plan:
    fields = request.fields
    sizes, counts = sizes_of(fields, NODE_SIZES), sorted(axis(Serve, fields, "replicas", ()))
    formats = axis(Serve, fields, "quantization", ("none", "int8", "int4"))
    check_size(request, _OWN_AXES, {"gpus": len(sizes), "quantization": len(formats), "replicas": len(counts) or 1})
    starts = starting_cases(Serve, request, _OWN_AXES)
    demand, search = demand_of(starts[0]), Search("total_ms", request.limits)
    latency_limits = {metric: limit for metric, limit in request.limits.items() if metric != "cost"}
    fleets = FleetSearch(Trials(demand, latency_limits, request.profile, search), request, counts)
    with collector_paused():
        layouts = fleets.promising_layouts(starts)

    hopeful = [layout for layout in layouts if fleets.idle_excess(layout) <= 1]
    ranks = sorted({layout.format_rank for layout in hopeful})
    found = [fleets.best_of([layout for layout in hopeful if layout.format_rank == rank]) for rank in ranks]
    if winners := [result for result in found if result]:
        fleets.add_alternatives(hopeful, min(winners, key=hourly_cost))
    elif layouts:
        fleets.add_closest(layouts)

    plan = _with_own_precision(search.plan(_notes(starts[0])), winners)
    caps = [
        given_size_cap(fields, sizes) or f"Replicas of up to {search.most_gpus} GPUs were searched; --gpus sets others."
    ]
    if fleets.untried:
        caps.append(
            f"Less promising layouts were not simulated ({fleets.untried}); naming a --device tries more of its own."
        )
    searched = dict.fromkeys((*searched_fields(request, _OWN_AXES), *_SHOWN_AXES, *_PREFILL_AXES))
    return replace(plan, caps=tuple(caps), searched=tuple(searched))


def _with_own_precision(plan: Plan, winners: Sequence[Result]) -> Plan:
    """It stays among the choices even if a quantised one beats it, and it wins a tie."""
    own = next(filter(_has_own_precision, winners), None)
    if not own or not plan.best or own is plan.best or hourly_cost(own) > plan.limits.get("cost", inf):
        return plan
    choices = sorted([own, *(choice for choice in plan.choices if choice is not own)], key=hourly_cost)
    if choices[0] is own:
        return replace(plan, choices=choices, rival=None if plan.rival is own else plan.rival)
    return replace(plan, choices=choices, own_precision=own)


def _has_own_precision(result: Result) -> bool:
    assert isinstance(result.case, Serve)
    return result.case.quantization in (None, load_architecture(result.case.model).quantization or "none")


def _notes(case: Serve) -> list[str]:
    if case.concurrency:
        return [Detail("Cost is for an hour of all replicas.")]
    busiest = f"{MOST_UTILIZATION:.0%} of their throughput"
    return [Detail(f"Cost is for an hour of all replicas, which run at no more than {busiest}.")]
