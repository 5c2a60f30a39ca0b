"""Prices many operators on one device at once."""

from collections.abc import Callable, Mapping, Sequence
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
from steptime.prediction.cost.columns import TABLE_OF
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


class KernelTable:
    """Shapes become arrays once, with equal operators merged. Time is then a pure function of the constants."""

    def __init__(
        self,
        operators: Sequence[Operator],
        device: Device,
        timer: Timer = "graph",
        tables: Mapping[type, Array] | None = None,
    ) -> None:
        """`tables` has further operators by kind, already as columns. They count as given last."""
        models, tables = _CPU_MODELS if device.type == "cpu" else _GPU_MODELS, tables or {}
        by_kind: dict[type, list[Any]] = {kind: [] for kind in tables}
        for op in dict.fromkeys(operators):
            by_kind.setdefault(type(op), []).append(op)
        self._parts = []
        places: dict[Operator, int] = {}
        further, start = [], 0
        for kind, ops in by_kind.items():
            if kind not in models:
                raise SteptimeError(f"the operator {kind.__name__} has no cost model")
            places.update(zip(ops, count(start)))
            start += len(ops)
            shapes: Any = TABLE_OF[kind](ops) if ops and kind in TABLE_OF else ops
            if (table := tables.get(kind)) is not None:
                shapes = np.concatenate([shapes, table], axis=1) if ops else table
                further.append(np.arange(start, start + table.shape[1]))
                start += table.shape[1]
            self._parts.append(_Part(models[kind](shapes, device, timer)))
        given = np.fromiter(map(places.__getitem__, operators), np.intp, len(operators))
        self._order: NDArray[np.intp] = np.concatenate([given, *further])
        # Only a GPU's figures come from a datasheet. The others were measured, and can be beaten.
        self._least_us = _joined([part.model.least_us for part in self._parts]) if device.type == "gpu" else 0

    def time_us(self, constants: Constants) -> Array:
        """One call of each operator, in the order given."""
        times = _joined([part.cost(constants).time_us for part in self._parts])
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


def _joined(arrays: list[Array]) -> Array:
    return np.concatenate(arrays) if arrays else np.empty(0)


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
