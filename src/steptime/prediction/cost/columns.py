"""Matmuls, streams and collectives as named columns.

They are most of every graph, so they are sized and priced as arrays. A table is an array of [column, operator],
whose rows `GemmColumns(*table)` and the like name.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steptime.ops.collective import Collective
from steptime.ops.gemm import Gemm
from steptime.ops.stream import Stream
from steptime.prediction.cost.common import Array
from steptime.spec.device import Device
from steptime.spec.dtypes import DTYPE_BYTES

ACCESS_CODES = {"contiguous": 0, "strided": 1, "reduction": 2}
#: The values of `Collective.exposed_by`.
EXPOSED_BY = (None, "tp_exposed_share", "cp_exposed_share", "pp_exposed_share")
_DTYPES = list(DTYPE_BYTES)


class GemmColumns(NamedTuple):
    """As in `Gemm`. Flags are 0 or 1."""

    m: Array
    n: Array
    k: Array
    batch: Array
    dtype_code: Array
    #: Bytes in an activation, and in a weight.
    size: Array
    weight_size: Array
    #: The layout is tn.
    transposed: Array
    uneven: Array

    def multiplies_in(self, dtype: str) -> NDArray[np.bool_]:
        chosen: NDArray[np.bool_] = self.dtype_code == _DTYPES.index(dtype)
        return chosen

    def peak_flops(self, device: Device) -> Array:
        codes, peaks = self.dtype_code.astype(np.intp), np.zeros(len(_DTYPES))
        for code in np.bincount(codes).nonzero()[0].tolist():
            peaks[code] = device.peak_flops(_DTYPES[code])
        return peaks[codes]


class StreamColumns(NamedTuple):
    """As in `Stream`."""

    bytes: Array
    access_code: Array
    flops: Array
    new_share: Array


class CollectiveColumns(NamedTuple):
    """As in `Collective`. Flags are 0 or 1."""

    bytes: Array
    gpus: Array
    nodes: Array
    spanned_nodes: Array
    fanout: Array
    is_all_reduce: Array
    is_all_to_all: Array
    is_send: Array
    is_custom: Array
    exposed_by_code: Array


def gemm_table(gemms: Sequence[Gemm]) -> Array:
    columns = {
        "m": [op.m for op in gemms],
        "n": [op.n for op in gemms],
        "k": [op.k for op in gemms],
        "batch": [op.batch for op in gemms],
        "dtype_code": [_DTYPES.index(op.dtype) for op in gemms],
        "size": [DTYPE_BYTES[op.dtype] for op in gemms],
        "weight_size": [op.weight_size for op in gemms],
        "transposed": [op.layout == "tn" for op in gemms],
        "uneven": [op.uneven for op in gemms],
    }
    return np.array([columns[name] for name in GemmColumns._fields], dtype=float)


def stream_table(streams: Sequence[Stream]) -> Array:
    columns = {
        "bytes": [op.bytes for op in streams],
        "access_code": [ACCESS_CODES[op.access] for op in streams],
        "flops": [op.flops for op in streams],
        "new_share": [op.new_share for op in streams],
    }
    return np.array([columns[name] for name in StreamColumns._fields], dtype=float)


def collective_table(collectives: Sequence[Collective]) -> Array:
    columns = {
        "bytes": [op.bytes for op in collectives],
        "gpus": [op.gpus for op in collectives],
        "nodes": [op.nodes for op in collectives],
        "spanned_nodes": [op.spanned_nodes or op.nodes for op in collectives],
        "fanout": [op.fanout for op in collectives],
        "is_all_reduce": [op.op == "all_reduce" for op in collectives],
        "is_all_to_all": [op.op == "all_to_all" for op in collectives],
        "is_send": [op.op == "send" for op in collectives],
        "is_custom": [op.library == "custom" for op in collectives],
        "exposed_by_code": [EXPOSED_BY.index(op.exposed_by) for op in collectives],
    }
    return np.array([columns[name] for name in CollectiveColumns._fields], dtype=float)


#: The kinds of operator whose cost models take a table, and what makes it.
TABLE_OF: dict[type, Callable[[Sequence[Any]], Array]] = {
    Gemm: gemm_table,
    Stream: stream_table,
    Collective: collective_table,
}
