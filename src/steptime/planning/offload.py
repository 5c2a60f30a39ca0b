"""How much of a model llama.cpp must leave with the CPU, and how long a context then fits."""

from bisect import bisect_left

from steptime.graph.engines import generate_engine
from steptime.graph.engines.llama_cpp.loaded import LoadedModel
from steptime.graph.engines.llama_cpp.memory import CELL_PADDING
from steptime.graph.workloads.generate import replica_of
from steptime.spec.architecture import Architecture
from steptime.spec.blocks import Experts
from steptime.spec.case import Generate
from steptime.spec.device import Device

# For a model whose config gives no limit.
_LONGEST_CONTEXT = 2**20


def fits_with_room(case: Generate, model: Architecture, device: Device) -> bool:
    verdict = generate_engine(case.engine).room(case, replica_of(case, model, device)).verdict
    assert verdict
    return verdict.fits and not verdict.narrow


def least_offload(case: Generate, model: Architecture, device: Device) -> Generate:
    """A field that is given stays. Where nothing fits, this is the most that can be offloaded."""
    experts_first = _offloaded(case, model, device)
    if case.gpus == 1 or experts_first.cpu_experts == case.cpu_experts:
        return experts_first
    # Experts leave from the first layer on, and each GPU has as many layers as the next. So the last GPU gets
    # no relief until the others are nearly empty, whereas moving whole layers relieves them all.
    layers_only = _offloaded(case.replace(cpu_experts=0), model, device)
    return min(
        experts_first,
        layers_only,
        key=lambda placed: (not fits_with_room(placed, model, device), _cpu_read_bytes(placed, model, device)),
    )


def _cpu_read_bytes(case: Generate, model: Architecture, device: Device) -> float:
    """The weights that one token reads from RAM, which set the speed of an offloaded model."""
    loaded = replica_of(case, model, device)
    assert isinstance(loaded, LoadedModel)
    total = 0.0
    for group in loaded.groups:
        if not group.on_gpu:
            total += group.dense.bytes
        if isinstance(block := group.layer.feed_forward, Experts) and not group.experts_on_gpu:
            total += group.experts.bytes * block.active / block.count
    return total


def _offloaded(case: Generate, model: Architecture, device: Device) -> Generate:
    """Experts leave the GPU before whole layers do, since a token reads few of them."""

    def gpu_holds(**changes: int) -> bool:
        # Offloading cannot cure a want of RAM, so it is left out of the search.
        return fits_with_room(case.model_copy(update={"ram_gb": None, **changes}), model, device)

    if case.backend == "cpu" or device.type == "cpu" or gpu_holds():
        return case
    moved: dict[str, int] = {}
    if model.has_experts and case.cpu_experts is None:
        count = bisect_left(range(model.depth), True, key=lambda count: gpu_holds(cpu_experts=count))
        moved["cpu_experts"] = count
    if case.gpu_layers is None and not gpu_holds(**moved):
        too_many = bisect_left(range(model.depth + 1), True, key=lambda count: not gpu_holds(gpu_layers=count, **moved))
        moved["gpu_layers"] = max(too_many - 1, 0)
        if "cpu_experts" in moved:
            moved["cpu_experts"] = max(too_many - 2, 0)
    return case.replace(**moved)


def longest_context(case: Generate, model: Architecture, device: Device) -> int:
    """For a case that fits, with nothing else changed, up to the model's own limit."""
    limit = model.context or _LONGEST_CONTEXT
    lengths = range(case.longest_request, limit + CELL_PADDING, CELL_PADDING)
    too_long = bisect_left(
        lengths, True, key=lambda length: not fits_with_room(case.model_copy(update={"max_len": length}), model, device)
    )
    return min(lengths[too_long - 1], limit) if too_long else case.longest_request
