"""The replicas that a plan may be built from: each device, weight format, size and way to split the model."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from steptime.planning.frontier import Search
from steptime.planning.request import PlanRequest
from steptime.planning.serving.demand import Demand
from steptime.planning.serving.estimate import ReplicaEstimate, estimate_replicas
from steptime.planning.space import axis, can_be_built, given_size_cap, sizes_of
from steptime.prediction.job import Job, prepare
from steptime.spec.architecture import Architecture
from steptime.spec.device import Device, load_device
from steptime.spec.errors import SteptimeError
from steptime.spec.models.load import load_architecture
from steptime.spec.result import Result
from steptime.spec.serve import Serve

NODE_SIZES = (1, 2, 4, 8)
#: Tried only until this many sizes fit: the first has little room for a cache, and later ones gain little.
MULTI_NODE_SIZES, _FITTING_SIZES = (16, 32, 64, 128), 2
_AXES = ("tensor_parallel", "data_parallel", "pipeline_parallel")


class ReplicaLayout(NamedTuple):
    case: Serve
    device: Device
    #: Its place among the weight formats that are searched, which is the same on every device.
    format_rank: int
    estimate: ReplicaEstimate

    @property
    def hourly(self) -> float:
        return self.case.gpus * (self.case.price or 0)


def weight_formats(architecture: Architecture, device: Device) -> Sequence[str | None]:
    """The checkpoint's own, and then smaller ones. Of the 8-bit formats, fp8 is the faster where a device has it."""
    if not architecture.quantization:
        return ("none", "fp8" if device.supports("fp8") else "int8", "int4")
    return (None, "int4") if architecture.quantization in ("fp8", "int8") else (None,)


def layouts_of(start: Serve, request: PlanRequest, demand: Demand, search: Search) -> list[ReplicaLayout]:
    """Those that fit. `search` hears of the others."""
    device = load_device(start.device)
    formats = axis(Serve, request.fields, "quantization", weight_formats(load_architecture(start.model), device))
    ranked = [
        (rank, job)
        for rank, quantization in enumerate(formats)
        for job in _fitting_jobs(start.replace(quantization=quantization), device, request.fields, search)
    ]
    constants = request.profile.constants(device.as_in(start), start.host)
    estimates = estimate_replicas([job for _, job in ranked], demand, request.limits, constants)
    return [
        ReplicaLayout(job.case, device, rank, estimate)
        for (rank, job), estimate in zip(ranked, estimates, strict=True)
        if isinstance(job.case, Serve)
    ]


def _fitting_jobs(start: Serve, device: Device, fields: Mapping[str, object], search: Search) -> Iterator[Job]:
    sizes = sizes_of(fields, NODE_SIZES)
    if "tensor_parallel" in fields and "gpus" not in fields:
        sizes = [(start.gpus, None)]
    wider = () if given_size_cap(fields, sizes) or "tensor_parallel" in fields else MULTI_NODE_SIZES
    fitting: set[int] = set()
    for gpus, nodes in (*sizes, *((gpus, None) for gpus in wider)):
        if gpus in wider and len(fitting) >= _FITTING_SIZES:
            return
        splits = _splits(gpus, load_architecture(start.model), device, fields)
        for split in splits if can_be_built(fields, device, gpus, nodes) else ():
            try:
                job = prepare(start.replace(gpus=gpus, nodes=nodes, **split), device)
            except SteptimeError as error:
                search.errors.setdefault(str(start.device), str(error))
                continue
            if missed := _out_of_memory(job):
                search.miss(missed)
            else:
                search.note_judged(job.case)
                fitting.add(gpus)
                yield job


def _splits(
    gpus: int, architecture: Architecture, device: Device, fields: Mapping[str, object]
) -> Iterator[dict[str, Any]]:
    """Tensor parallelism; across nodes, a pipeline of them; and with experts, data-parallel attention."""
    yield {}
    if any(name in fields for name in _AXES):
        return
    if gpus > device.gpus_per_node and not gpus % device.gpus_per_node:
        yield {"pipeline_parallel": gpus // device.gpus_per_node}
    if architecture.has_experts and gpus > 1:
        yield {"data_parallel": gpus} | ({} if "expert_parallel" in fields else {"expert_parallel": gpus})


def _out_of_memory(job: Job) -> Result | None:
    verdict, peak_bytes = job.graph.verdict, job.graph.memory.peak_bytes
    assert verdict
    if verdict.fits:
        return None
    metrics = {"peak_memory_bytes": peak_bytes, "reserved_memory_bytes": peak_bytes} | verdict.metrics
    headroom = 1 - peak_bytes / job.device.memory_bytes
    return Result(job.case, "predicted", "oom", metrics, False, verdict.message, tags={"headroom": headroom})
