"""Searches device, GPU count, micro-batch, accumulation, sharding and checkpointing for a training job.

The frontier is that of the whole grid. Two facts spare most of it: memory grows with the micro-batch, and no set-up
gets more from a GPU than its forward and backward passes alone would. A device on which nothing in the grid fits or
meets the deadline is then tried in larger numbers, for as long as it could still win.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

from steptime.planning.frontier import Search
from steptime.planning.plan import Detail, Plan
from steptime.planning.request import PlanRequest, listed
from steptime.planning.space import can_be_built, given_size_cap, searched_fields, sizes_of, starting_cases
from steptime.planning.training_grid import (
    DEFAULT_GLOBAL_BATCH,
    GPU_COUNTS,
    MAX_GPUS,
    SEARCHED,
    TrainingGrid,
    further_counts,
    grid_of,
)
from steptime.prediction.job import Job, prepare
from steptime.prediction.memory import verdict
from steptime.prediction.predictor import predict_jobs
from steptime.prediction.profile import Profile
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
    grid = grid_of(request, sizes)
    wider = grid_of(request, [] if given_cap else [(gpus, None) for gpus in further_counts(request.global_batch)])
    if not grid.splits and not wider.splits:
        raise SteptimeError(
            f"no gpus x batch x accumulation among those given makes a global batch of {request.global_batch};"
            " free one of them"
        )
    search = Search("hours", request.limits)
    batches = sorted({batch for pairs in (*grid.splits.values(), *wider.splits.values()) for batch, _ in pairs})
    bounded = []
    for start in starting_cases(Train, request, SEARCHED):
        try:
            bounded.append((start, _least_gpu_hours(start, batches, request.profile)))
        except SteptimeError as error:
            search.errors.setdefault(str(start.device), str(error))
    # The likely winners go first, since they rule out the most.
    bounded.sort(key=lambda pair: _least_cost(*pair))
    unmet = []
    for start, gpu_hours in bounded:
        if not _search_device(start, _promising(grid, start, gpu_hours, search), search, request):
            unmet.append((start, gpu_hours))
    for start, gpu_hours in unmet:
        _widen(start, wider, gpu_hours, search, request)
    plan = search.plan(notes)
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
        yield f"Each step gathers at least {DEFAULT_GLOBAL_BATCH} sequences; set your own with --global-batch."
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


def _least_gpu_hours(start: Train, batches: Sequence[int], profile: Profile) -> dict[int, float]:
    """For each micro-batch, the job's passes alone on one GPU. Updates, transfers and recomputation only add."""
    phase = "forward" if start.phase == "forward" else "forward-backward"
    device = device_of(start)
    jobs = [prepare(start.replace(batch=batch, phase=phase, offload="none"), device) for batch in batches]
    probes = dict(zip(batches, predict_jobs(jobs, profile), strict=True))
    # A fit may find that kernels run faster on several GPUs than on one.
    gain = min(profile.constants(device, start.host)["slowest_gpu_ratio"], 1)
    # Sharding changes QLoRA's kernels, so there only the datasheet's FLOPs are a sure bound.
    return {
        batch: probe.metrics["hours"] * (min(probe.metrics["mfu"], 1) if start.method == "qlora" else gain)
        for batch, probe in probes.items()
    }


def _least_cost(start: Train, gpu_hours: Mapping[int, float]) -> float:
    return min(gpu_hours.values()) * (start.price or 0)


def _widen(
    start: Train, wider: TrainingGrid, gpu_hours: Mapping[int, float], search: Search, request: PlanRequest
) -> None:
    """Try further GPU counts, fewest first, until one will do. More than that would only cost more."""
    for size, pairs in wider.splits.items():
        if _least_cost(start, gpu_hours) >= search.cost_to_beat:
            return
        one_size = _promising(replace(wider, splits={size: pairs}), start, gpu_hours, search)
        if _search_device(start, one_size, search, request):
            return


def _promising(grid: TrainingGrid, start: Train, gpu_hours: Mapping[int, float], search: Search) -> TrainingGrid:
    price = start.price or 0
    splits = {
        size: [pair for pair in pairs if not search.beats(gpu_hours[pair[0]] * price, gpu_hours[pair[0]] / size[0])]
        for size, pairs in grid.splits.items()
    }
    return replace(grid, splits=splits)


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
