"""Prices many operators on one device at once."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import count
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steptime.ops.attention import FusedAttention
from steptime.ops.collective import Collective, HostCopy
from steptime.ops.gemm import Gemm
from steptime.ops.operator import Operator
from steptime.ops.stream import Stream
from steptime.prediction.cost.attention import AttentionCost
from steptime.prediction.cost.collective import CollectiveCost
from steptime.prediction.cost.columns import gemm_table, stream_table
from steptime.prediction.cost.common import Array, Cost, CostModel, Timer
from steptime.prediction.cost.cpu import CpuAttentionCost, CpuGemmCost, CpuStreamCost
from steptime.prediction.cost.gemm import GemmCost
from steptime.prediction.cost.ggml import GGML_MODELS
from steptime.prediction.cost.host_copy import HostCopyCost
from steptime.prediction.cost.stream import StreamCost
from steptime.spec.constant import Constant, Constants
from steptime.spec.device import Device
from steptime.spec.errors import SteptimeError

SLOWDOWN = "kernel_slowdown"

_GPU_MODELS: dict[type, type[CostModel]] = {
    Gemm: GemmCost,
    FusedAttention: AttentionCost,
    Stream: StreamCost,
    Collective: CollectiveCost,
    HostCopy: HostCopyCost,
    **GGML_MODELS,
}
_CPU_MODELS: dict[type, type[CostModel]] = {
    **_GPU_MODELS,
    Gemm: CpuGemmCost,
    FusedAttention: CpuAttentionCost,
    Stream: CpuStreamCost,
}
CONSTANTS = (
    Constant(SLOWDOWN, "ratio", 1, 0.04, "host", "Every kernel's time here against the same device elsewhere."),
    *(constant for model in (*_GPU_MODELS.values(), *_CPU_MODELS.values()) for constant in model.reads),
)
_NO_GEMMS, _NO_STREAMS = gemm_table([]), stream_table([])


class KernelTable:
    """Shapes become arrays once, with equal operators merged. Time is then a pure function of the constants."""

    def __init__(
        self,
        operators: Sequence[Operator],
        device: Device,
        timer: Timer = "graph",
        gemms: Array = _NO_GEMMS,
        streams: Array = _NO_STREAMS,
    ) -> None:
        """`gemms` and `streams` are further operators, already as tables of columns. They count as given last."""
        builders = _CPU_MODELS if device.type == "cpu" else _GPU_MODELS
        by_kind: dict[type, list[Any]] = {Gemm: [], Stream: []}
        for op in dict.fromkeys(operators):
            by_kind.setdefault(type(op), []).append(op)
        if unknown := [kind.__name__ for kind in by_kind if kind not in builders]:
            raise SteptimeError(f"the operator {unknown[0]} has no cost model")
        self._parts = []
        places: dict[Operator, int] = {}
        further, start = [], 0
        for kind, ops in by_kind.items():
            places.update(zip(ops, count(start)))
            shapes: Any = ops
            end = start + len(ops)
            if kind in (Gemm, Stream):
                listed, table = (gemm_table(ops), gemms) if kind is Gemm else (stream_table(ops), streams)
                shapes = np.concatenate([listed, table], axis=1)
                further.append(np.arange(end, end + table.shape[1]))
                end += table.shape[1]
            if end > start:
                self._parts.append(_Part(builders[kind](shapes, device, timer)))
            start = end
        given = np.fromiter(map(places.__getitem__, operators), np.intp, len(operators))
        self._order: NDArray[np.intp] = np.concatenate([given, *further])
        # Only a GPU's figures come from a datasheet. The others were measured, and can be beaten.
        self._least_us = np.concatenate([np.empty(0), *(part.model.least_us for part in self._parts)])
        self._least_us *= device.type == "gpu"

    def time_us(self, constants: Constants) -> Array:
        """One call of each operator, in the order given."""
        times = np.concatenate([np.empty(0), *(part.cost(constants).time_us for part in self._parts)])
        bounded: Array = np.maximum(times * constants[SLOWDOWN], self._least_us)
        return bounded[self._order]

    def inputs(self, constants: Constants) -> list[tuple[float, ...]]:
        """The values that `time_us` depends on."""
        return [(constants[SLOWDOWN],), *(part.read(constants) for part in self._parts)]

    def bounds(self, constants: Constants) -> list[str]:
        """What limits each operator: compute, memory, launch, latency or link."""
        names: list[str] = []
        for part in self._parts:
            limits = part.cost(constants).limits
            names.extend(np.array(list(limits))[np.argmax(np.broadcast_arrays(*limits.values()), axis=0)].tolist())
        return [names[place] for place in self._order]


@cache
def _reader(model: type[CostModel]) -> Callable[[Constants], tuple[float, ...]]:
    """Picks out the constants that a cost model reads."""
    names = [constant.name for constant in model.reads]
    return itemgetter(*names) if len(names) > 1 else lambda constants: tuple(map(constants.__getitem__, names))


class _Part:
    """Remembers its last costs, since a fit or an interval changes few constants at a time."""

    def __init__(self, model: CostModel) -> None:
        self.model = model
        self.read = _reader(type(model))
        self._recent: dict[tuple[float, ...], Cost] = {}

    def cost(self, constants: Constants) -> Cost:
        key = self.read(constants)
        cost = self._recent.pop(key, None) or self.model.cost(constants)
        if len(self._recent) > 1:
            del self._recent[next(iter(self._recent))]
        self._recent[key] = cost
        return cost
