"""Prices many lists of launches at once. Whatever several of them share is priced once."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steptime.graph.graph import KERNEL_KINDS, Launch
from steptime.graph.launches import Launches, Program
from steptime.ops.attention import FusedAttention
from steptime.ops.gemm import Gemm
from steptime.ops.stream import Stream
from steptime.prediction.cost.columns import GemmColumns, StreamColumns, gemm_table, stream_table
from steptime.prediction.cost.common import Array, Timer
from steptime.prediction.cost.table import KernelTable
from steptime.spec.constant import Constants
from steptime.spec.device import Device

_MATMUL, _EXPERTS, _ATTENTION, _STREAM, _COLLECTIVE = range(len(KERNEL_KINDS))
_KINDS: dict[type, int] = {Gemm: _MATMUL, FusedAttention: _ATTENTION, Stream: _STREAM}


class _ProgramArrays(NamedTuple):
    """A program's kernels for one token."""

    gemms: Array
    gemm_calls: Array
    #: Their bytes are the fixed part.
    streams: Array
    stream_token_bytes: Array
    stream_calls: Array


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
        self._timers = list(self._lists | self._programs)
        self._tables = [self._table(device, timer) for timer in self._timers]

    def inputs(self, constants: Constants) -> list[object]:
        """The values that `time_us` and `kind_us` depend on."""
        return [table.inputs(constants) for table, _, _ in self._tables]

    def time_us(self, constants: Constants) -> Array:
        parts = np.zeros(len(self._parts))
        for table, owners, calls in self._tables:
            parts += np.bincount(owners, table.time_us(constants) * calls, len(parts))
        return self._summed(parts)

    def kind_us(self, constants: Constants) -> Array:
        """The same as [kind of kernel, queue]."""
        parts = np.zeros(len(KERNEL_KINDS) * len(self._parts))
        for (table, owners, calls), kinds in zip(self._tables, self._kinds, strict=True):
            parts += np.bincount(kinds * len(self._parts) + owners, table.time_us(constants) * calls, len(parts))
        terms = parts.reshape(len(KERNEL_KINDS), -1)[:, self._term_part] * self._times
        slots = self._term_queue + len(self._queues) * np.arange(len(KERNEL_KINDS))[:, None]
        sums = np.bincount(slots.ravel(), terms.ravel(), len(KERNEL_KINDS) * len(self._queues))
        return sums.reshape(len(KERNEL_KINDS), -1).astype(float, copy=False)

    def _summed(self, parts: Array) -> Array:
        return np.bincount(self._term_queue, parts[self._term_part] * self._times, len(self._queues)).astype(float)

    @cached_property
    def _kinds(self) -> list[NDArray[np.intp]]:
        """For each table, its kernels' places in `KERNEL_KINDS`."""
        found = []
        for timer in self._timers:
            kinds = [_kind(launch) for _, listed in self._lists.get(timer, []) for launch in listed]
            programs = [program for _, program, _ in self._programs.get(timer, [])]
            kinds += [_MATMUL] * sum(len(program.gemms) for program in programs)
            kinds += [_STREAM] * sum(len(program.streams) for program in programs)
            found.append(np.array(kinds, dtype=np.intp))
        return found

    def _table(self, device: Device, timer: Timer) -> tuple[KernelTable, NDArray[np.intp], Array]:
        """With the part that owns each of the table's kernels, and its calls there."""
        lists = self._lists.get(timer, [])
        launches = [launch for _, listed in lists for launch in listed]
        operators = [launch.op for launch in launches]
        owners = np.array([part for part, listed in lists for _ in listed], dtype=np.intp)
        calls = np.array([launch.calls for launch in launches], dtype=float)
        if timer not in self._programs:
            return KernelTable(operators, device, timer), owners, calls
        parts, programs, tokens = zip(*self._programs[timer], strict=True)
        arrays = [_arrays(program) for program in programs]
        gemms, gemm_calls, streams, token_bytes, stream_calls = (
            np.concatenate(pieces, axis=-1) for pieces in zip(*arrays, strict=True)
        )
        gemm_counts = [len(program.gemms) for program in programs]
        stream_counts = [len(program.streams) for program in programs]
        part_numbers, token_counts = np.array(parts), np.array(tokens, dtype=float)
        _size_gemms(GemmColumns(*gemms), np.ceil(token_counts).repeat(gemm_counts))
        StreamColumns(*streams).bytes[:] += token_bytes * token_counts.repeat(stream_counts)
        return (
            KernelTable(operators, device, timer, gemms, streams),
            np.concatenate([owners, part_numbers.repeat(gemm_counts), part_numbers.repeat(stream_counts)]),
            np.concatenate([calls, gemm_calls, stream_calls]),
        )


def _kind(launch: Launch) -> int:
    op = launch.op
    return _EXPERTS if isinstance(op, Gemm) and launch.role == "experts" else _KINDS.get(type(op), _COLLECTIVE)


def _size_gemms(gemms: GemmColumns, tokens: Array) -> None:
    """A weight's gradient sums over the tokens. Every other matmul has a row for each."""
    np.copyto(gemms.k, tokens, where=gemms.transposed > 0)
    np.copyto(gemms.m, tokens, where=gemms.transposed == 0)


@lru_cache(maxsize=8192)
def _arrays(program: Program) -> _ProgramArrays:
    streams = [stream for stream, _, _ in program.streams]
    return _ProgramArrays(
        gemms=gemm_table([gemm for gemm, _, _ in program.gemms]),
        gemm_calls=np.array([calls for _, _, calls in program.gemms], dtype=float),
        streams=stream_table([Stream(one.fixed_bytes, one.access, new_share=one.new_share) for one in streams]),
        stream_token_bytes=np.array([stream.token_bytes for stream in streams], dtype=float),
        stream_calls=np.array([calls for _, _, calls in program.streams], dtype=float),
    )
