"""Searches device, GPU count, micro-batch, accumulation, sharding and checkpointing for a training job.

The frontier is that of the whole grid. Two facts spare most of it: memory grows with the micro-batch, and no set-up
gets more from a GPU than its datasheet, or its forward and backward passes alone, would. A device on which nothing in
the grid fits or meets the deadline is then tried in larger numbers, for as long as it could still win.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from steptime.planning.frontier import Search, headroom
from steptime.planning.limits import excess
from steptime.planning.plan import Detail, Plan
from steptime.planning.request import PlanRequest, listed
from steptime.planning.space import can_be_built, given_size_cap, searched_fields, sizes_of, starting_cases
from steptime.planning.training_bounds import LeastGpuHours
from steptime.planning.training_grid import (
    DEFAULT_GLOBAL_BATCH,
    GPU_COUNTS,
    MAX_GPUS,
    SEARCHED,
    GpuRoles,
    TrainingGrid,
    further_counts,
    grid_of,
)
from steptime.prediction.job import Job, prepare
from steptime.prediction.memory import is_narrow_fit, verdict
from steptime.prediction.predictor import predict_jobs
from steptime.spec.case import Train
from steptime.spec.device import device_of
from steptime.spec.errors import SteptimeError, either
from steptime.spec.fields import choices
from steptime.spec.result import Result

DEFAULT_TOKENS = 10**9


def plan_training(request: PlanRequest) -> Plan:
    request, notes = with_job_size(request)
    notes += _assumptions(request)
    sizes = sizes_of(request.fields, GPU_COUNTS)
    given_cap = given_size_cap(request.fields, sizes)
    further = [] if given_cap else further_counts(request)
    grid = grid_of(request, [*sizes, *((gpus, None) for gpus in further if gpus < GPU_COUNTS[-1])])
    wider = grid_of(request, [(gpus, None) for gpus in further if gpus > GPU_COUNTS[-1]])
    roles = GpuRoles.of(request.fields)
    if given_cap and not any(roles.replicas(gpus) for gpus, _ in sizes):
        raise SteptimeError(
            f"no count of gpus given divides into replicas of {roles.replica_gpus}, beside {roles.generation_gpus} that"
            f" only generate; the fewest is {roles.fewest_gpus}"
        )
    if not grid.splits and not wider.splits:
        raise SteptimeError(
            f"no gpus x batch x accumulation among those given makes a global batch of {request.global_batch};"
            " free one of them"
        )
    search = Search("hours", request.limits)
    batches = sorted({batch for pairs in (*grid.splits.values(), *wider.splits.values()) for batch, _ in pairs})
    bounds = []
    for start in starting_cases(Train, request, SEARCHED, gpus=roles.fewest_gpus):
        try:
            bounds.append(LeastGpuHours(start, batches, request.profile))
        except SteptimeError as error:
            search.errors.setdefault(str(start.device), str(error))
    # The likely winners go first, since they rule out the most.
    bounds.sort(key=lambda least: least.at_peak * (least.start.price or 0))
    unmet = [least for least in bounds if not _search_unbeaten(grid, least, search, request)]
    hopeful = [least for least in unmet if least.at_peak * (least.start.price or 0) < search.cost_to_beat]
    for least in sorted(hopeful, key=lambda least: _least_cost(least, grid)):
        _widen(wider, least, search, request)
    plan = search.plan(notes)
    if plan.best and is_narrow_fit(plan.best):
        plan = replace(plan, notes=(*_roomier_note(plan.best, grid, wider, request), *plan.notes))
    caps = [given_cap or _size_cap(request, plan, search.most_gpus), *_other_caps(request, plan)]
    return replace(plan, caps=tuple(caps), searched=searched_fields(request, SEARCHED))


def with_job_size(request: PlanRequest) -> tuple[PlanRequest, list[str]]:
    if "tokens" in request.fields or "samples" in request.fields:
        return request, []
    if request.limits:
        raise SteptimeError("a deadline or a budget needs the job's size; give --tokens, or --samples and --epochs")
    fields = {name: value for name, value in request.fields.items() if name != "epochs"} | {"tokens": DEFAULT_TOKENS}
    note = "Time and cost are for a billion tokens; give --tokens or --samples for your job's."
    return replace(request, fields=fields), [note]


def _assumptions(request: PlanRequest) -> Iterator[str]:
    fields = request.fields
    if request.global_batch is None and "accumulation" in fields:
        yield "With accumulation fixed, the global batch differs between choices; --global-batch keeps it."
    elif request.global_batch is None:
        yield (
            f"Each step gathers at least {DEFAULT_GLOBAL_BATCH} sequences, and as few more as it can; on many GPUs, a"
            " larger --global-batch costs less."
        )
    if "lora" in choices("method", fields.get("method")) and not {"autocast", "precision"} & fields.keys():
        yield Detail("Adapters multiply in fp32; add --autocast if you train with Trainer's bf16=True.")


def _size_cap(request: PlanRequest, plan: Plan, most_gpus: int) -> str:
    if plan.best is None and request.global_batch and request.global_batch < MAX_GPUS:
        return (
            f"The GPU count must divide the global batch of {request.global_batch:,}, and went up to {most_gpus:,};"
            " a larger --global-batch allows more."
        )
    return f"GPU counts up to {most_gpus:,} were searched; --gpus sets others."


def _other_caps(request: PlanRequest, plan: Plan) -> Iterator[str]:
    savers = [name for name in ("method", "offload", "optimizer", "loss") if name not in listed(request.fields)]
    if plan.binding == ("memory",) and savers:
        yield f"Another {either(savers)} may save memory; a list, such as --loss plain,fused, is searched."


def _roomier_note(best: Result, grid: TrainingGrid, wider: TrainingGrid, request: PlanRequest) -> Iterator[str]:
    """The cheapest set-up on the winner's GPUs that has room. The bounds may have hidden it, so it is sought anew."""
    case, search = best.case, Search("hours", request.limits)
    assert isinstance(case, Train)
    kept = {name: value for name, value in case.given().items() if name not in (*SEARCHED, "nodes")}
    splits = {size: pairs for size, pairs in (wider.splits | grid.splits).items() if size[0] == case.gpus}
    _search_device(Train(**kept, gpus=case.gpus), replace(grid, splits=splits), search, request)
    roomy = (one for one in search.fitting if not is_narrow_fit(one) and excess(one, request.limits) <= 1)
    if other := min(roomy, key=lambda one: one.metrics["cost"], default=None):
        changed = (name for name in SEARCHED if getattr(other.case, name) != getattr(case, name))
        settings = " ".join(f"{name}={str(getattr(other.case, name)).lower()}" for name in changed)
        extra = other.metrics["cost"] / best.metrics["cost"] - 1
        yield f"The cheapest fits only narrowly; {settings} leaves {headroom(other):.0%} free, for {extra:.1%} more."


def _least_cost(least: LeastGpuHours, grid: TrainingGrid) -> float:
    return min(least.of_passes(min(grid.checkpointings, key=bool)).values()) * (least.start.price or 0)


def _widen(wider: TrainingGrid, least: LeastGpuHours, search: Search, request: PlanRequest) -> None:
    """Try further GPU counts, fewest first, until one will do. More than that would only cost more."""
    for size, pairs in wider.splits.items():
        if _least_cost(least, wider) >= search.cost_to_beat:
            return
        if _search_unbeaten(replace(wider, splits={size: pairs}), least, search, request):
            return


def _search_unbeaten(grid: TrainingGrid, least: LeastGpuHours, search: Search, request: PlanRequest) -> bool:
    """Searches what the bounds leave of one device's grid. Returns whether any of it fits and meets the deadline."""
    start, sizes = least.start, sorted(grid.splits, key=lambda size: size[0])

    def is_beaten(gpu_hours: float, gpus: int) -> bool:
        return search.beats(gpu_hours * (start.price or 0), gpu_hours / gpus, start.device)

    if not sizes or is_beaten(least.at_peak, sizes[-1][0]):
        return False
    # The fewest and the most GPUs go first: they lie near the ends of the frontier, and rule out much between.
    ends, met = list(dict.fromkeys((sizes[0], sizes[-1]))), False
    checkpointings = sorted(grid.checkpointings, key=bool)
    for part, checkpointing in product((ends, sizes[1:-1]), checkpointings):
        # Until a set-up will do, a slower one still matters: it shows that the device needs no further GPU counts.
        gpu_hours = least.of_passes(checkpointing if met else checkpointings[0])
        splits = {
            size: [pair for pair in grid.splits[size] if not is_beaten(gpu_hours[pair[0]], size[0])] for size in part
        }
        met |= _search_device(start, TrainingGrid(splits, grid.shardings, [checkpointing]), search, request)
    return met


def _search_device(start: Train, grid: TrainingGrid, search: Search, request: PlanRequest) -> bool:
    """Returns whether any set-up fits and meets the deadline."""
    device, given = device_of(start), start.given()
    fitting: list[Job] = []
    too_large: list[tuple[float, Job]] = []
    for (gpus, nodes), splits in grid.splits.items():
        if not can_be_built(request.fields, device, gpus, nodes):
            continue
        shardings = grid.shardings if gpus > 1 else grid.shardings[:1]
        for sharding, checkpointing in product(shardings, grid.checkpointings):
            given.update(gpus=gpus, nodes=nodes, sharding=sharding, checkpointing=checkpointing)
            # A step that accumulates holds more gradients than one that does not, so each kind overflows apart.
            overflowed = set()
            for batch, accumulation in splits:
                if (accumulation > 1) in overflowed:
                    continue
                try:
                    job = prepare(Train(**given, batch=batch, accumulation=accumulation), device)
                except SteptimeError as error:
                    search.errors.setdefault(str(start.device), str(error))
                    break
                search.note_judged(job.case)
                if (memory := verdict(job)).fits:
                    fitting.append(job)
                else:
                    too_large.append((memory.metrics["reserved_memory_bytes"], job))
                    overflowed.add(accumulation > 1)
    results = [with_plan_tags(result, device.memory_bytes) for result in predict_jobs(fitting, request.profile)]
    search.add(results)
    if too_large and not search.fitting:
        (nearest,) = predict_jobs([min(too_large, key=lambda pair: pair[0])[1]], request.profile)
        search.miss(with_plan_tags(nearest, device.memory_bytes))
    return any(map(search.is_fast_enough, results))


def with_plan_tags(result: Result, memory_bytes: int) -> Result:
    case = result.case
    assert isinstance(case, Train)
    result.tags["global_batch"] = case.data_parallel * case.batch * case.accumulation
    result.tags["headroom"] = 1 - result.metrics["reserved_memory_bytes"] / memory_bytes
    return result
