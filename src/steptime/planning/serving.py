"""Searches device, tensor parallelism, batch, quantisation and replicas for generation."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import ceil, inf

from steptime.graph.workloads.generate import EARLIER_WAVES
from steptime.planning.frontier import Search
from steptime.planning.limits import Limits, excess
from steptime.planning.plan import Plan
from steptime.planning.queueing import Latency, Server, fewest_replicas, latency
from steptime.planning.request import PlanRequest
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
from steptime.spec.result import Cell, Result

TENSOR_PARALLEL_SIZES = (1, 2, 4, 8)
#: Tried on a device only while nothing smaller fits and meets the limits, since they span nodes.
MULTI_NODE_SIZES = (16, 32, 64, 128)
BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
#: Without a rate, hours and cost are for this many new tokens.
JOB_TOKENS = 10**6
# A set-up that breaks a limit even when idle is sized to within this of its idle speed, to show how near it comes.
_NEAR_IDLE = 1.1
# A request costs least in the fullest batch, but for the rounding of tiles and waves, which this allows for.
_ROUNDING_ALLOWANCE = 0.8
_SEARCHED = ("gpus", "batch", "quantization")
_SIZES = ("params", "peak_memory_bytes", "reserved_memory_bytes", "kv_tokens", "max_concurrency")
_LATENCIES = ("ttft_ms", "tpot_ms")


def plan_serving(request: PlanRequest) -> Plan:
    fields, rate = request.fields, request.rate
    sizes, batches = sizes_of(fields, TENSOR_PARALLEL_SIZES), sorted(axis(Generate, fields, "batch", BATCHES))
    formats = axis(Generate, fields, "quantization", ("none", "int8", "int4"))
    check_size(request, _SEARCHED, {"gpus": len(sizes), "batch": len(batches), "quantization": len(formats)})
    starts = sorted(starting_cases(Generate, request, _SEARCHED), key=lambda start: -_flops_per_dollar(start))
    if rate and (eager := next((start for start in starts if not start.is_server), None)):
        raise SteptimeError(f"a rate needs continuous batching, which {eager.engine} lacks; use engine vllm or sglang")
    search = Search("total_ms", request.limits)
    unmet = [start for start in starts if not _search_sizes(start, sizes, batches, request, search)]
    given_cap = given_size_cap(fields, sizes)
    for start in () if given_cap else unmet:
        for gpus in MULTI_NODE_SIZES:
            one_replica_costs_more = rate and gpus * (start.price or 0) >= search.cost_to_beat
            if one_replica_costs_more or _search_sizes(start, [(gpus, None)], batches, request, search):
                break
    plan = search.plan([_job_in_words(rate)])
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
    device, rate, seen = load_device(start.device), request.rate, len(search.fitting)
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
        costs = {batch: _least_cost(probe, device, batch, rate, least_busy_ms) for batch in candidates}
        return [batch for batch, cost in costs.items() if not search.beats(cost, probe.metrics["total_ms"])]

    hopeful = [(probe, left) for probe in probes if (left := unbeaten(probe, batches))]
    beaten = len(hopeful) < len(probes)
    for (probe, left), busy_ms in zip(hopeful, _least_busy_ms(hopeful, device, request.profile), strict=True):
        if left := unbeaten(probe, left, busy_ms):
            _search_batches(probe, device, left, rate, search, request.profile)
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


def _job_in_words(rate: float | None) -> str:
    if rate is None:
        return "Cost is for a million new tokens, in batches that start together; --rate plans for steady traffic."
    return (
        f"Cost is for an hour of {rate:g} requests a second on all replicas. Latencies are means, with queueing;"
        " batch is the most requests that a replica runs at once."
    )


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


def _least_cost(probe: Result, device: Device, batch: int, rate: float | None, least_busy_ms: float) -> float:
    """A request takes its FLOPs at the datasheet's best rate, and its place in the batch for as long as when alone."""
    case = _case(probe)
    peak = device.peak_flops(PRECISIONS[case.precision].matmul)
    share = min(1, probe.metrics["mfu"] * peak / max(peak, (device.fp8_tflops or 0) * 1e12))
    busy_s = max(probe.metrics["total_ms"] * max(share, 1 / batch), least_busy_ms) / 1e3
    hourly = case.gpus * (case.price or 0)
    return hourly * (ceil(rate * busy_s) if rate else JOB_TOKENS / case.new_tokens * busy_s / 3600)


def _search_batches(
    probe: Result, device: Device, batches: Sequence[int], rate: float | None, search: Search, profile: Profile
) -> None:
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
    if rate is None:
        search.add(map(_in_batches, results))
    else:
        search.add(_at_rate(result, probe.metrics["ttft_ms"], rate, search.limits) for result in results)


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


def _at_rate(result: Result, idle_ttft_ms: float, rate: float, limits: Limits) -> Result:
    """`result`, for a batch that starts together, becomes one for the fewest replicas that serve `rate`."""
    case, batch = _case(result), result.metrics
    server = Server(
        case.batch, idle_ttft_ms, batch["ttft_ms"] / case.batch, batch.get("tpot_ms", 0), case.new_tokens - 1
    )
    replicas, found = _provision(server, rate, limits)
    estimates = {name: value for name, value in found._asdict().items() if name in batch}
    estimates["cost"] = replicas * case.gpus * (case.price or 0)
    metrics = {"hours": 1.0, "tokens_per_s": rate * case.new_tokens}
    for name, value in estimates.items():
        # A server that is slower by some factor needs that many more replicas, and then takes that much longer.
        metrics |= {name + end: value * (batch[f"total_ms{end}"] / batch["total_ms"]) for end in ("", "_low", "_high")}
    metrics |= {name: batch[name] for name in _SIZES}
    tags: dict[str, Cell] = {"rate": rate, "replicas": replicas, "total_gpus": replicas * case.gpus}
    tags |= {"prefill_share": found.prefill_share, "batch_total_ms": batch["total_ms"]}
    return replace(result, metrics=metrics, tags=result.tags | tags)


def _provision(server: Server, rate: float, limits: Limits) -> tuple[int, Latency]:
    idle = latency(server, 0)
    assert idle is not None
    ttft_ms, tpot_ms = (
        limit if (limit := limits.get(metric, inf)) > 1.001 * least else _NEAR_IDLE * least
        for metric, least in zip(_LATENCIES, idle, strict=False)
    )
    replicas = fewest_replicas(server, rate, lambda found: found.ttft_ms <= ttft_ms and found.tpot_ms <= tpot_ms)
    found = latency(server, rate / replicas)
    assert found is not None
    return replicas, found


def _case(result: Result) -> Generate:
    assert isinstance(result.case, Generate)
    return result.case
