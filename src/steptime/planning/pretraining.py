"""Searches GPU count, parallel layout, micro-batch and recomputation, for the engines that run at scale.

Each count of GPUs gets its fastest layout. Layouts whose weights and optimizer state alone overflow a GPU are never
lowered. The rest are ranked with one choice of interleaving, and the best few are then tried with every other.
Recomputation is tried only where a layout does not fit without it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import ceil, inf, log2
from typing import Any

from steptime.graph.engines import train_engine
from steptime.graph.flops import matmul_params
from steptime.graph.storage import weights_in
from steptime.planning.frontier import Search
from steptime.planning.layouts import ParallelLayout, layouts_of
from steptime.planning.plan import Plan
from steptime.planning.request import PlanRequest
from steptime.planning.space import axis, check_size, given_size_cap, searched_fields, sizes_of, starting_cases
from steptime.planning.training import with_job_size, with_plan_tags
from steptime.planning.training_grid import MAX_GPUS
from steptime.prediction.job import Job, prepare
from steptime.prediction.memory import is_narrow_fit, verdict
from steptime.prediction.predictor import predict_jobs
from steptime.spec.architecture import Architecture
from steptime.spec.blocks import Experts
from steptime.spec.case import LAYOUT_FIELDS, Train
from steptime.spec.collector import collector_paused
from steptime.spec.device import Device, device_of
from steptime.spec.dtypes import PRECISIONS
from steptime.spec.errors import SteptimeError
from steptime.spec.models.load import load_architecture
from steptime.spec.result import Result

SEARCHED = ("gpus", *LAYOUT_FIELDS, "batch", "accumulation", "checkpointing")
# As Llama 2 was trained, and Llama 3 at first.
DEFAULT_STEP_TOKENS = 2**22
_MICRO_BATCHES = (1, 2, 4, 8)
_FINALISTS = 6
# Cost falls in steps, whenever more GPUs leave room for less recomputation or model parallelism. So the search ends
# only after this many doublings that cost this much more than the cheapest count so far.
_DEARER_COUNTS, _DEARER_RATIO = 2, 1.01
# 16-bit weights and gradients, and fp32 master weights with Adam's two states.
_LEAST_BYTES_A_PARAMETER = 16


@collector_paused()
def plan_pretraining(request: PlanRequest) -> Plan:
    request, notes = with_job_size(request)
    if request.global_batch is None and "accumulation" not in request.fields:
        notes.append(f"Each step gathers at least {DEFAULT_STEP_TOKENS:,} tokens; set your own with --global-batch.")
    check_size(request, SEARCHED, {name: len(axis(Train, request.fields, name, [1])) for name in ("gpus", "batch")})
    sizes = sizes_of(request.fields, [2**power for power in range(MAX_GPUS.bit_length())])
    given_cap = given_size_cap(request.fields, sizes)
    search = Search("hours", request.limits)
    starts = []
    for start in starting_cases(Train, request, SEARCHED):
        try:
            starts.append((start, _least_gpu_hours(start)))
        except SteptimeError as error:
            search.errors.setdefault(str(start.device), str(error))
    # The likely winners go first, since they rule out the most.
    for start, gpu_hours in sorted(starts, key=lambda pair: pair[1] * (pair[0].price or 0)):
        if given_cap:
            for gpus, nodes in sizes:
                if not search.beats(gpu_hours * (start.price or 0), gpu_hours / gpus):
                    _search_size(start, gpus, nodes, search, request)
        elif gpu_hours * (start.price or 0) < search.cost_to_beat:
            _search_growing(start, gpu_hours, search, request)
    if not (search.fitting or search.nearest_oom or search.errors):
        raise SteptimeError("no layout of the GPUs given divides the global batch; change --gpus or --global-batch")
    cap = given_cap or f"GPU counts up to {search.most_gpus:,} were searched; --gpus sets others."
    return replace(search.plan(notes), caps=(cap,), searched=searched_fields(request, SEARCHED))


def _least_gpu_hours(start: Train) -> float:
    """The job's matmuls at the datasheet's rate: forward, and backward to the inputs and to any weights that train."""
    products = 3 if start.method == "full" else 2
    flops = 2 * products * matmul_params(load_architecture(start.model)) * start.job_tokens
    return flops / device_of(start).peak_flops(PRECISIONS[start.precision].matmul) / 3600


def _search_growing(start: Train, gpu_hours: float, search: Search, request: PlanRequest) -> None:
    """Doubles the GPUs, from the fewest that could hold the model and meet the deadline."""
    device, model = device_of(start), load_architecture(start.model)
    state_bytes = model.params * (_LEAST_BYTES_A_PARAMETER if start.method == "full" else 2)
    fewest = max(state_bytes / device.memory_bytes, gpu_hours / request.limits.get("hours", inf), 1)
    gpus = min(2 ** ceil(log2(fewest)), MAX_GPUS)
    most = 1 if device.gpus_per_node == 1 and not device.data_centre else MAX_GPUS
    least_cost, dearer_counts = inf, 0
    while gpus <= most and dearer_counts < _DEARER_COUNTS:
        if (cost := _search_size(start, gpus, None, search, request)) < least_cost:
            least_cost, dearer_counts = cost, 0
        elif cost > _DEARER_RATIO * least_cost:
            dearer_counts += 1
        gpus *= 2


def _search_size(start: Train, gpus: int, nodes: int | None, search: Search, request: PlanRequest) -> float:
    """Returns the least cost of a layout that fits and meets the deadline, which is infinite if none does."""
    device, model = device_of(start), load_architecture(start.model)
    layouts = list(layouts_of(request.fields, start, model, device, gpus))
    if not layouts:
        search.errors.setdefault(str(start.device), f"the parallel sizes given do not divide {gpus:,} GPUs")
    least_bytes = partial(_least_bytes, start, model, device, gpus)
    possible = [layout for layout in layouts if least_bytes(layout) < device.memory_bytes]
    # Of each split of the GPUs, the most interleaved that the step's micro-batches allow.
    splits = {
        layout._replace(virtual_stages=1): layout
        for layout in possible or sorted(layouts, key=least_bytes)[:_FINALISTS]
        if any(_splits(start, layout, gpus // layout.replica_gpus, request))
    }
    trial = partial(_try_layouts, start, gpus, nodes, search, request)
    results = trial(splits.values())
    ranked = (_layout_of(result) for result in sorted(results, key=lambda result: result.metrics["hours"]))
    finalists = list(dict.fromkeys(layout._replace(virtual_stages=1) for layout in ranked))[:_FINALISTS]
    variants = (layout for layout in possible if layout._replace(virtual_stages=1) in finalists)
    results += trial(layout for layout in variants if layout not in splits.values())
    # One that barely fits is no advice while another has room.
    offered = [result for result in results if not is_narrow_fit(result)] or results
    search.add(offered)
    return min((result.metrics["cost"] for result in offered if search.is_fast_enough(result)), default=inf)


def _try_layouts(
    start: Train, gpus: int, nodes: int | None, search: Search, request: PlanRequest, layouts: Iterable[ParallelLayout]
) -> list[Result]:
    """Returns those that fit."""
    device = device_of(start)
    fitting: list[Job] = []
    too_large: list[Job] = []
    for layout in layouts:
        try:
            for job, fits in _jobs_of(start, layout, gpus, nodes, device, request):
                (fitting if fits else too_large).append(job)
        except SteptimeError as error:
            search.errors.setdefault(str(start.device), str(error))
    if too_large and not (fitting or search.fitting):
        nearest = min(too_large, key=lambda job: job.graph.memory.peak_bytes)
        search.miss(with_plan_tags(predict_jobs([nearest], request.profile)[0], device.memory_bytes))
    return [with_plan_tags(result, device.memory_bytes) for result in predict_jobs(fitting, request.profile)]


def _layout_of(result: Result) -> ParallelLayout:
    return ParallelLayout(*(getattr(result.case, name) for name in ParallelLayout._fields))


def _least_bytes(start: Train, model: Architecture, device: Device, gpus: int, layout: ParallelLayout) -> float:
    """A lower bound on one GPU's weights, gradients and optimizer state."""
    engine = train_engine(start.engine)
    case = start.model_copy(update=layout._asdict() | {"gpus": gpus})
    case = case.model_copy(update=engine.defaults(case, model, device) | case.given())
    if case.offload != "none":
        return 0
    blocks = ((layer.feed_forward, count) for layer, count in model.layers)
    routed = sum(
        count * one.count * weights_in(one.expert.linears) for one, count in blocks if isinstance(one, Experts)
    )
    expert_shards = layout.expert_parallel if layout.expert_parallel > 1 else layout.tensor_parallel
    held = ((model.params - routed) / layout.tensor_parallel + routed / expert_shards) / layout.pipeline_parallel
    if engine.scheme(case, 2).gathers:
        held = model.params / gpus
    if case.method != "full":
        return 2 * held
    # 16-bit weights and fp32 gradients. Every GPU has at least its share of the master weights and Adam's states.
    states = 12 if PRECISIONS[case.precision].master_copy and case.optimizer != "sgd" else 0
    return (4 if engine.scheme(case, 2).casts_weights else 6) * held + states * model.params / gpus


def _jobs_of(
    start: Train, layout: ParallelLayout, gpus: int, nodes: int | None, device: Device, request: PlanRequest
) -> Iterator[tuple[Job, bool]]:
    """With whether each fits. Micro-batches grow until one overflows, and then again with recomputation."""
    splits = list(_splits(start, layout, gpus // layout.replica_gpus, request))
    given: dict[str, Any] = start.given() | layout._asdict() | {"gpus": gpus, "nodes": nodes}
    for checkpointing in axis(Train, request.fields, "checkpointing", (False, True)):
        has_room = False
        for batch, accumulation in splits:
            job = prepare(Train(**given, batch=batch, accumulation=accumulation, checkpointing=checkpointing), device)
            memory = verdict(job)
            yield job, memory.fits
            if not memory.fits:
                break
            has_room = has_room or not memory.narrow
        if has_room and "checkpointing" not in request.fields:
            return


def _splits(start: Train, layout: ParallelLayout, replicas: int, request: PlanRequest) -> Iterator[tuple[int, int]]:
    """Pairs of micro-batch and accumulation, smallest micro-batch first."""
    # An interleaved schedule takes its micro-batches in rounds of one for each stage.
    round_size = layout.pipeline_parallel if layout.virtual_stages > 1 else 1
    given: Sequence[int] = axis(Train, request.fields, "accumulation", ())
    for batch in sorted(axis(Train, request.fields, "batch", _MICRO_BATCHES)):
        if request.global_batch:
            needed, rest = divmod(request.global_batch, replicas * batch)
            counts = [needed] if not rest and (not given or needed in given) else []
        else:
            needed = ceil(DEFAULT_STEP_TOKENS / (replicas * batch * start.seq))
            counts = list(given) or ([needed] if needed > 1 or batch == 1 else [])
        yield from ((batch, count) for count in counts if count % round_size == 0)
