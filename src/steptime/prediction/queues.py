"""Prices many lists of launches at once. Whatever several of them share is priced once."""

from collections.abc import Iterator, Sequence
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steptime.graph.graph import KERNEL_KINDS, Launch
from steptime.graph.launches import Launches, Program
from steptime.ops.attention import FusedAttention
from steptime.ops.collective import Collective
from steptime.ops.gemm import Gemm
from steptime.ops.operator import Operator
from steptime.ops.stream import Stream
from steptime.prediction.cost.columns import TABLE_OF, CollectiveColumns, GemmColumns, StreamColumns
from steptime.prediction.cost.common import Array, Timer
from steptime.prediction.cost.table import KernelTable
from steptime.spec.constant import Constants
from steptime.spec.device import Device

_MATMUL, _EXPERTS, _ATTENTION, _STREAM, _COLLECTIVE = range(len(KERNEL_KINDS))
_KINDS: dict[type, int] = {Gemm: _MATMUL, FusedAttention: _ATTENTION, Stream: _STREAM}
# A program's table has two columns before those of its kind of operator. Its bytes column holds only the fixed part.
_CALLS, _TOKEN_BYTES, _SHAPE = 0, 1, slice(2, None)


class _Kernels(NamedTuple):
    """The kernels of one timer. Each array has an item for each."""

    table: KernelTable
    #: The part that it belongs to, and its calls there.
    part: NDArray[np.intp]
    calls: Array
    #: Its place in `KERNEL_KINDS`.
    kind: NDArray[np.intp]


class Queues:
    """A queue is a sum of parts: plain lists of launches, and programs at some number of tokens."""

    def __init__(self) -> None:
        #: The first is the empty one.
        self._queues: dict[tuple[int, Timer] | None, int] = {None: 0}
        self._parts: dict[object, int] = {}
        self._lists: dict[Timer, list[tuple[int, Sequence[Launch]]]] = {}
        self._programs: dict[Timer, list[tuple[int, Program, float]]] = {}
        #: Flat triples of a queue, one of its parts, and the times that it runs that part.
        self._terms: list[float] = []

    def add(self, launches: Sequence[Launch], timer: Timer) -> int:
        """Returns the queue's place in `time_us`. The caller keeps `launches` alive until `build`."""
        if launches == ():
            return 0
        queues, parts = self._queues, self._parts
        count = len(queues)
        queue = queues.setdefault((id(launches), timer), count)
        if queue < count:
            return queue
        lists: Sequence[Sequence[Launch]] = (launches,)
        if type(launches) is Launches:
            lists = launches.lists
            for program, tokens, passes in launches.scaled:
                count = len(parts)
                if (part := parts.setdefault((program, tokens, timer), count)) == count:
                    self._programs.setdefault(timer, []).append((part, program, tokens))
                self._terms += (queue, part, passes)
        for listed in lists:
            count = len(parts)
            if (part := parts.setdefault((id(listed), timer), count)) == count:
                self._lists.setdefault(timer, []).append((part, listed))
            self._terms += (queue, part, 1)
        return queue

    def build(self, device: Device) -> None:
        queues, parts, self._times = np.array(self._terms, dtype=float).reshape(-1, 3).T
        self._term_queue, self._term_part = queues.astype(np.intp), parts.astype(np.intp)
        self._kernels = [self._kernels_of(device, timer) for timer in self._lists | self._programs]

    def inputs(self, constants: Constants) -> list[object]:
        """The values that `time_us` and `kind_us` depend on."""
        return [kernels.table.inputs(constants) for kernels in self._kernels]

    def time_us(self, constants: Constants) -> Array:
        parts = np.zeros(len(self._parts))
        for table, part, calls, _ in self._kernels:
            parts += np.bincount(part, table.time_us(constants) * calls, len(parts))
        return np.bincount(self._term_queue, parts[self._term_part] * self._times, len(self._queues)).astype(float)

    def kind_us(self, constants: Constants) -> Array:
        """The same as [kind of kernel, queue]."""
        parts = np.zeros(len(KERNEL_KINDS) * len(self._parts))
        for table, part, calls, kind in self._kernels:
            parts += np.bincount(kind * len(self._parts) + part, table.time_us(constants) * calls, len(parts))
        terms = parts.reshape(len(KERNEL_KINDS), -1)[:, self._term_part] * self._times
        sums = np.bincount(self._kind_slots, terms.ravel(), len(KERNEL_KINDS) * len(self._queues))
        return sums.reshape(len(KERNEL_KINDS), -1).astype(float, copy=False)

    @cached_property
    def _kind_slots(self) -> NDArray[np.intp]:
        return np.ravel(np.add.outer(len(self._queues) * np.arange(len(KERNEL_KINDS)), self._term_queue))

    def _kernels_of(self, device: Device, timer: Timer) -> _Kernels:
        lists = self._lists.get(timer, [])
        launches = [launch for _, listed in lists for launch in listed]
        operators = [op for op, _, _ in launches]
        parts = [np.array([part for part, listed in lists for _ in listed], dtype=np.intp)]
        calls = [np.array([calls for _, _, calls in launches], dtype=float)]
        kinds = [np.array([_kind(type(op), role) for op, role, _ in launches], dtype=np.intp)]
        tables = {}
        for operator, table, part in _sized_programs(self._programs.get(timer, [])):
            tables[operator] = table[_SHAPE]
            parts.append(part)
            calls.append(table[_CALLS])
            kinds.append(np.full(len(part), _kind(operator)))
        kernels = KernelTable(operators, device, timer, tables)
        return _Kernels(kernels, np.concatenate(parts), np.concatenate(calls), np.concatenate(kinds))


def _kind(operator: type, role: str = "") -> int:
    return _EXPERTS if role == "experts" and operator is Gemm else _KINDS.get(operator, _COLLECTIVE)


def _sized_programs(programs: list[tuple[int, Program, float]]) -> Iterator[tuple[type, Array, NDArray[np.intp]]]:
    """For each kind of operator, one table of all the programs at their tokens, and the part that each kernel is in."""
    if not programs:
        return
    parts, distinct, tokens = zip(*programs, strict=True)
    part_numbers, token_counts = np.array(parts), np.array(tokens, dtype=float)
    by_operator = zip(*map(_tables_of, distinct), strict=True)
    for operator, pieces in zip((Gemm, Stream, Collective), by_operator, strict=True):
        counts = [piece.shape[1] for piece in pieces]
        if any(counts):
            table, counts_array = np.concatenate(pieces, axis=1), np.array(counts)
            _size(operator, table, token_counts.repeat(counts_array))
            yield operator, table, part_numbers.repeat(counts_array)


def _size(operator: type, table: Array, tokens: Array) -> None:
    if operator is Gemm:
        # A weight's gradient sums over the tokens. Every other matmul has a row for each.
        gemms, rows = GemmColumns(*table[_SHAPE]), np.ceil(tokens)
        np.copyto(gemms.k, rows, where=gemms.transposed > 0)
        np.copyto(gemms.m, rows, where=gemms.transposed == 0)
    else:
        columns = StreamColumns if operator is Stream else CollectiveColumns
        table[_SHAPE][columns._fields.index("bytes")] += table[_TOKEN_BYTES] * tokens


@lru_cache(maxsize=8192)
def _tables_of(program: Program) -> tuple[Array, Array, Array]:
    """Its matmuls, streams and collectives."""
    return (
        _table(Gemm, [(calls, 0, gemm) for gemm, _, calls in program.gemms]),
        _table(
            Stream,
            [
                (calls, one.token_bytes, Stream(one.fixed_bytes, one.access, new_share=one.new_share))
                for one, _, calls in program.streams
            ],
        ),
        _table(Collective, [(calls, one.bytes, one._replace(bytes=0)) for one, _, calls in program.collectives]),
    )


def _table(operator: type, kernels: list[tuple[float, float, Operator]]) -> Array:
    if not kernels:
        return _empty_table(operator)
    calls, token_bytes, operators = zip(*kernels, strict=True)
    return np.concatenate([(calls, token_bytes), TABLE_OF[operator](operators)])


@cache
def _empty_table(operator: type) -> Array:
    return np.concatenate([((), ()), TABLE_OF[operator](())])
