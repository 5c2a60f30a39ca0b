"""The parallel layouts that a plan for a large run chooses among."""

from collections.abc import Iterator, Mapping
from itertools import product
from math import ceil
from typing import NamedTuple

from steptime.graph.shard import splits_over
from steptime.planning.space import size_axis
from steptime.spec.architecture import Architecture
from steptime.spec.blocks import Experts
from steptime.spec.case import Train
from steptime.spec.device import Device

_MOST_TENSOR_PARALLEL, _MOST_STAGES, _MOST_EXPERT_PARALLEL = 8, 64, 64
# Below this many tokens a GPU, splitting a sequence only adds transfers.
_LEAST_CONTEXT_TOKENS = 4096
# Interleaving is tried with about this many layers in a chunk.
_CHUNK_LAYERS = (4, 2, 1)


class ParallelLayout(NamedTuple):
    """Named as the case's fields are."""

    tensor_parallel: int
    pipeline_parallel: int
    virtual_stages: int
    context_parallel: int
    expert_parallel: int

    @property
    def replica_gpus(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel * self.context_parallel


def layouts_of(
    fields: Mapping[str, object], start: Train, model: Architecture, device: Device, gpus: int
) -> Iterator[ParallelLayout]:
    """Those that divide `gpus`. An axis that `fields` gives keeps its values."""
    linked = min(device.nvlink_domain or device.gpus_per_node, _MOST_TENSOR_PARALLEL)
    tensor = [size for size in _divisors(gpus, linked) if splits_over(model, size)]
    context = [size for size in _divisors(gpus, start.seq // _LEAST_CONTEXT_TOKENS) if start.seq % (2 * size) == 0]
    experts = next(
        (layer.feed_forward.count for layer, _ in model.layers if isinstance(layer.feed_forward, Experts)), 1
    )
    for tp, pp, cp, ep in product(
        size_axis(fields, "tensor_parallel", tensor),
        size_axis(fields, "pipeline_parallel", _divisors(gpus, min(model.depth, _MOST_STAGES))),
        size_axis(fields, "context_parallel", context or [1]),
        size_axis(fields, "expert_parallel", _expert_groups(experts, gpus, device)),
    ):
        if gpus % (tp * pp * cp) == 0 and gpus // pp % ep == 0:
            for chunks in size_axis(fields, "virtual_stages", _interleavings(model.depth, pp)):
                yield ParallelLayout(tp, pp, chunks, cp, ep)


def _divisors(number: int, most: int) -> list[int]:
    return [size for size in range(1, max(most, 1) + 1) if number % size == 0]


def _expert_groups(experts: int, gpus: int, device: Device) -> list[int]:
    """A group smaller than a node has the same transfers as a whole node's, and more experts on each GPU."""
    sizes = [size for size in _divisors(experts, _MOST_EXPERT_PARALLEL) if gpus % size == 0]
    within_node = max(size for size in sizes if size <= device.gpus_per_node)
    return [size for size in sizes if size == 1 or size >= within_node]


def _interleavings(depth: int, stages: int) -> list[int]:
    """The embedding and the head may each take a layer's place."""
    if stages == 1:
        return [1]
    counts = {1, *(ceil(depth / stages / layers) for layers in _CHUNK_LAYERS)}
    return sorted(count for count in counts if stages * count <= depth + 2)
