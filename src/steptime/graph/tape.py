"""What blocks write to: the kernels that they launch, forward and backward, and what autograd keeps for them.

A tape describes one token. `launches.py` and `footprint.py` then size it for a batch.
"""

from collections.abc import Callable, Iterable
from copy import copy
from functools import lru_cache
from typing import NamedTuple, TypeVarTuple

from steptime.graph.batch import Batch
from steptime.graph.footprint import NO_BYTES, Bytes, Footprint
from steptime.graph.graph import Launch
from steptime.graph.launches import Deferred, Recorded, TokenStream, Work
from steptime.graph.setup import PassSetup
from steptime.ops.stream import Access, Stream

Arguments = TypeVarTuple("Arguments")
# A kernel on a few values, which costs only its launch.
_TINY_BYTES = 1024.0


class KernelRow(NamedTuple):
    """A memory-bound kernel, with the bytes that it reads and writes for each element."""

    name: str
    reads: float = 0
    writes: float = 0
    access: Access = "contiguous"
    calls: int = 1


def stream_launches(role: str, elements: float, *rows: KernelRow) -> list[Launch]:
    """For a tensor of known size."""
    return [Launch(Stream(moved * elements, access), role, calls) for moved, access, calls in _by_access(rows)]


@lru_cache(maxsize=4096)
def _by_access(rows: tuple[KernelRow, ...]) -> list[tuple[float, Access, int]]:
    """Kernels on one tensor with one access pattern are priced at their mean size, which saves pricing each."""
    totals: dict[Access, tuple[float, int]] = {}
    for row in rows:
        moved, calls = totals.get(row.access, (0, 0))
        totals[row.access] = moved + (row.reads + row.writes) * row.calls, calls + row.calls
    return [(moved / calls, access, calls) for access, (moved, calls) in totals.items() if calls]


class Recorder:
    """One direction of a tape."""

    def __init__(self, *, runs: bool = True) -> None:
        self.runs = runs
        self.records: list[Recorded] = []

    def record(self, role: str, work: Work, calls: float = 1) -> None:
        if calls and self.runs:
            self.records.append(Recorded(work, role, calls))

    def repeated(self, times: float) -> "Recorder":
        longer = Recorder(runs=self.runs)
        longer.records = [Recorded(work, role, calls * times) for work, role, calls in self.records]
        return longer

    def streams(self, role: str, token_elements: float, *rows: KernelRow, fixed_elements: float = 0) -> None:
        for moved, access, calls in _by_access(rows) if self.runs else ():
            self.records.append(
                Recorded(TokenStream(moved * token_elements, moved * fixed_elements, access), role, calls)
            )

    def on_weights(self, role: str, elements: float, *rows: KernelRow) -> None:
        self.streams(role, 0, *rows, fixed_elements=elements)

    def tiny(self, role: str, calls: float) -> None:
        self.record(role, TokenStream(0, _TINY_BYTES), calls)

    def by_tokens(
        self, role: str, function: Callable[[float, *Arguments], Iterable[Launch]], *arguments: *Arguments
    ) -> None:
        """For launches that depend on the number of tokens, but not in proportion. Arguments must be hashable."""
        self.record(role, Deferred(function, arguments, by_tokens=True))

    def by_batch(self, function: Callable[[Batch, *Arguments], Iterable[Launch]], *arguments: *Arguments) -> None:
        """For launches that depend on the sequences' lengths."""
        self.record("", Deferred(function, arguments, by_tokens=False))


class Tape:
    """Blocks write to it in forward order. It stands for `layers` equal layers; its footprint is that of one."""

    def __init__(self, setup: PassSetup) -> None:
        self.setup, self.kernels, self.layers = setup, setup.kernels, 1
        self.size, self.weight_size = setup.size, setup.weight_size
        self.forward, self.backward = Recorder(), Recorder(runs=setup.training)
        self.footprint = Footprint()
        #: `forward.records[:replayed]` reproduces every saved tensor, so a checkpoint can stop there.
        self.replayed = 0
        #: Quantised matmuls in one layer, for engines that wrap each in Python.
        self.quantized_matmuls = 0
        #: Of the next linear layer's input, the share that it saves.
        self.saved_input_share = 1.0

    def repeated(self, layers: int) -> "Tape":
        """This finished tape, standing for that many equal layers."""
        longer = copy(self)
        longer.layers, longer.forward, longer.backward = (
            layers,
            self.forward.repeated(layers),
            self.backward.repeated(layers),
        )
        return longer

    def both(self, role: str, token_elements: float, *rows: KernelRow) -> None:
        """Kernels whose backward pass moves the same bytes."""
        self.forward.streams(role, token_elements, *rows)
        self.backward.streams(role, token_elements, *rows)

    def hold(
        self, *, saved: float | Bytes = 0, live: float | Bytes = 0, scratch: float | Bytes = 0, gradient: float = 0
    ) -> None:
        """Account for one step's memory. A bare size is for each token, except `gradient`, which is in bytes.

        `saved` is newly kept for the backward pass, `live` is all that the step touches without autograd, `scratch`
        is what its backward needs beside saved tensors, and `gradient` is the weight gradient that it produces.
        """
        saved = _as_bytes(saved)
        if saved != NO_BYTES:
            self.needed_for_backward()
        self.footprint.add(saved, _as_bytes(live), _as_bytes(scratch), gradient)

    def needed_for_backward(self) -> None:
        """A checkpoint must replay everything recorded so far."""
        self.replayed = len(self.forward.records)


def _as_bytes(size: float | Bytes) -> Bytes:
    return size if isinstance(size, Bytes) else Bytes(size)
