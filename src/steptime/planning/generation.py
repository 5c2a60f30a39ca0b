"""Searches device, tensor parallelism, batch and quantisation for batches that start together."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import inf

from steptime.graph.workloads.generate import EARLIER_WAVES
from steptime.planning.frontier import Search
from steptime.planning.limits import excess
from steptime.planning.plan import Plan
from steptime.planning.request import PlanRequest
from steptime.planning.serving.at_rate import plan_at_rate
from steptime.planning.space import (
    axis,
    can_be_built,
    check_size,
    given_size_cap,
    searched_fields,
    sizes_of,
    starting_cases,
)
from steptime.prediction.job import Job, prepare
from steptime.prediction.memory import verdict
from steptime.prediction.predictor import predict_jobs
from steptime.prediction.profile import Profile
from steptime.spec.case import Generate
from steptime.spec.device import Device, load_device
from steptime.spec.dtypes import PRECISIONS
from steptime.spec.errors import SteptimeError
from steptime.spec.models.load import load_architecture
from steptime.spec.result import Result

TENSOR_PARALLEL_SIZES = (1, 2, 4, 8)
#: Tried on a device only while nothing smaller fits and meets the limits, since they span nodes.
MULTI_NODE_SIZES = (16, 32, 64, 128)
BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
#: Hours and cost are for this many new tokens.
JOB_TOKENS = 10**6
# A request costs least in the fullest batch, but for the rounding of tiles and waves, which this allows for.
_ROUNDING_ALLOWANCE = 0.8
_SEARCHED = ("gpus", "batch", "quantization")
_JOB = "Cost is for a million new tokens, in batches that start together; --rate plans for steady traffic."
_LATENCIES = ("ttft_ms", "tpot_ms")


def plan_generation(request: PlanRequest) -> Plan:
    fields = request.fields
    sizes, batches = sizes_of(fields, TENSOR_PARALLEL_SIZES), sorted(axis(Generate, fields, "batch", BATCHES))
    formats = axis(Generate, fields, "quantization", ("none", "int8", "int4"))
    check_size(request, _SEARCHED, {"gpus": len(sizes), "batch": len(batches), "quantization": len(formats)})
    starts = sorted(starting_cases(Generate, request, _SEARCHED), key=lambda start: -_flops_per_dollar(start))
    if request.rate and (eager := next((start for start in starts if not start.is_server), None)):
        raise SteptimeError(f"a rate needs continuous batching, which {eager.engine} lacks; use engine vllm or sglang")
    if request.rate:
        return plan_at_rate(request, starts[0])
    search = Search("total_ms", request.limits)
    unmet = [start for start in starts if not _search_sizes(start, sizes, batches, request, search)]
    given_cap = given_size_cap(fields, sizes)
    for start in () if given_cap else unmet:
        for gpus in MULTI_NODE_SIZES:
            if _search_sizes(start, [(gpus, None)], batches, request, search):
                break
    plan = search.plan([_JOB])
    caps = [given_cap or f"Tensor parallelism over up to {search.most_gpus} GPUs was searched; --gpus sets others."]
    if "batch" not in fields and plan.best and _case(plan.best).batch == BATCHES[-1]:
        caps.append(f"The winner has the largest batch searched, {BATCHES[-1]}; a larger --batch may cost less.")
    return replace(plan, caps=tuple(caps), searched=searched_fields(request, _SEARCHED))


def _search_sizes(
    start: Generate,
    sizes: Sequence[tuple[int, int | None]],
    batches: Sequence[int],
    request: PlanRequest,
    search: Search,
) -> bool:
    """Returns whether there is no call for more GPUs: a set-up will do, or would but that it loses to another."""
    device, seen = load_device(start.device), len(search.fitting)
    formats = axis(Generate, request.fields, "quantization", _quantizations(start, device))
    sizes = [size for size in sizes if can_be_built(request.fields, device, *size)]
    layouts = [
        start.replace(gpus=gpus, nodes=nodes, quantization=each) for (gpus, nodes), each in product(sizes, formats)
    ]
    probes = []
    for probe in predict_jobs(list(_prepared(layouts, device, search)), request.profile):
        if probe.fits:
            search.note_judged(probe.case)
            probes.append(probe)
        else:
            search.miss(_with_headroom(probe, device))

    def unbeaten(probe: Result, candidates: Sequence[int], least_busy_ms: float = 0) -> list[int]:
        costs = {batch: _least_cost(probe, device, batch, least_busy_ms) for batch in candidates}
        return [batch for batch, cost in costs.items() if not search.beats(cost, probe.metrics["total_ms"])]

    hopeful = [(probe, left) for probe in probes if (left := unbeaten(probe, batches))]
    beaten = len(hopeful) < len(probes)
    for (probe, left), busy_ms in zip(hopeful, _least_busy_ms(hopeful, device, request.profile), strict=True):
        if left := unbeaten(probe, left, busy_ms):
            _search_batches(probe, device, left, search, request.profile)
        else:
            beaten = True
    return beaten or any(map(search.is_fast_enough, search.fitting[seen:]))


def _least_busy_ms(layouts: Sequence[tuple[Result, list[int]]], device: Device, profile: Profile) -> list[float]:
    """For each probe and its batches, the least of a replica's time that one request can take. 0 where unknown."""
    jobs = []
    for probe, batches in layouts:
        held = [batch for batch in batches if batch <= probe.metrics.get("max_concurrency", 0)]
        jobs.append(prepare(_case(probe).replace(batch=max(held, default=1)), device))
    return [
        _ROUNDING_ALLOWANCE * result.metrics["total_ms"] / batch if (batch := _case(result).batch) > 1 else 0
        for result in predict_jobs(jobs, profile)
    ]


def _flops_per_dollar(case: Generate) -> float:
    return (load_device(case.device).fp16_tflops or 0) / case.price if case.price else inf


def _quantizations(case: Generate, device: Device) -> Sequence[str | None]:
    """A quantised checkpoint is served as it is. Of the 8-bit formats, fp8 is the faster where a device has it."""
    if load_architecture(case.model).quantization:
        return (None,)
    return ("none", "fp8" if case.is_server and device.supports("fp8") else "int8", "int4")


def _prepared(cases: Sequence[Generate], device: Device, search: Search) -> Iterator[Job]:
    for case in cases:
        try:
            yield prepare(case, device)
        except SteptimeError as error:
            search.errors.setdefault(str(case.device), str(error))


def _least_cost(probe: Result, device: Device, batch: int, least_busy_ms: float) -> float:
    """A request takes its FLOPs at the datasheet's best rate, and its place in the batch for as long as when alone."""
    case = _case(probe)
    peak = device.peak_flops(PRECISIONS[case.precision].matmul)
    share = min(1, probe.metrics["mfu"] * peak / max(peak, (device.fp8_tflops or 0) * 1e12))
    busy_s = max(probe.metrics["total_ms"] * max(share, 1 / batch), least_busy_ms) / 1e3
    hourly = case.gpus * (case.price or 0)
    return hourly * JOB_TOKENS / case.new_tokens * busy_s / 3600


def _search_batches(probe: Result, device: Device, batches: Sequence[int], search: Search, profile: Profile) -> None:
    """`probe` is a lone request. No batch is faster, and once one does not fit no larger one does."""
    too_slow = excess(probe, {metric: limit for metric, limit in search.limits.items() if metric in _LATENCIES}) > 1
    jobs: list[Job] = []
    for batch in batches[:1] if too_slow else batches:
        job = prepare(_case(probe).replace(batch=batch), device)
        if not verdict(job).fits or any(stage.name == EARLIER_WAVES for stage in job.graph.stages):
            if not jobs:
                search.miss(_not_held(predict_jobs([job], profile)[0], device))
            break
        jobs.append(job)
    results = [_with_headroom(result, device) for result in predict_jobs(jobs, profile)]
    search.add(map(_in_batches, results))


def _with_headroom(result: Result, device: Device) -> Result:
    """A server claims its whole share, so what counts is how much of that the batch needs."""
    case, metrics = _case(result), result.metrics
    used = (
        metrics["peak_memory_bytes"] / case.memory_utilization if case.is_server else metrics["reserved_memory_bytes"]
    )
    result.tags["headroom"] = 1 - used / device.with_memory(case.memory_gb).memory_bytes
    return result


def _not_held(result: Result, device: Device) -> Result:
    if not result.fits:
        return _with_headroom(result, device)
    held, batch = result.metrics["max_concurrency"], _case(result).batch
    message = f"the KV cache holds {held:,.0f} of the {batch:,} requests"
    return replace(result, fits=False, status="oom", message=message, warnings=(), tags={"headroom": held / batch - 1})


def _in_batches(result: Result) -> Result:
    case = _case(result)
    batches = JOB_TOKENS / (case.batch * case.new_tokens)
    result.metrics |= {
        name: value * batches for name, value in result.metrics.items() if name.startswith(("hours", "cost"))
    }
    return result


def _case(result: Result) -> Generate:
    assert isinstance(result.case, Generate)
    return result.case
