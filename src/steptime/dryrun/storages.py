"""Tensors with no data, and a ledger of the bytes that the device would hold.

A fake tensor here is a plain CPU tensor whose storage points into address space that is never touched. Unlike torch's
FakeTensor subclass it passes every check that a library makes, and torch's own code makes its views.
"""

import ctypes
import mmap
import sys
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from steptime.dryrun.recording import LiveBytes, Site
from steptime.spec.errors import SteptimeError

_ADDRESS_SPACE_BYTES = 2**40
# Python names Linux's flag only from 3.13. Other systems reserve nothing in any case.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
_ADDRESS_STEP = 64
# CUDA's caching allocator rounds every block up to this.
_CUDA_BLOCK_BYTES = 512
_CPU = torch.device("cpu")
_empty = torch.empty
NOWHERE = Site("", "")


class TensorShape(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorShape":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def span_bytes(self) -> int:
        if 0 in self.size:
            return 0
        last = sum((size - 1) * stride for size, stride in zip(self.size, self.stride, strict=True))
        return (last + 1) * self.dtype.itemsize


class Allocation:
    __slots__ = ("allocated_at", "freed_at", "part", "site", "size")

    def __init__(self, size: int, part: str, site: Site, allocated_at: int) -> None:
        self.size, self.part, self.site, self.allocated_at, self.freed_at = size, part, site, allocated_at, sys.maxsize


class Ledger:
    """When each allocation was made and freed, on a clock that counts allocations."""

    def __init__(self, is_gpu: bool) -> None:
        self._block_bytes = _CUDA_BLOCK_BYTES if is_gpu else 1
        self._allocations: list[Allocation] = []
        self.live_bytes = self.peak_bytes = self._peak_tick = 0
        self.peak_phase = "setup"

    def allocate(self, size: int, part: str, site: Site, phase: str) -> Allocation:
        size = -(-size // self._block_bytes) * self._block_bytes
        allocation = Allocation(size, part, site, len(self._allocations))
        self._allocations.append(allocation)
        self.live_bytes += size
        if self.live_bytes > self.peak_bytes:
            self.peak_bytes, self._peak_tick, self.peak_phase = self.live_bytes, allocation.allocated_at, phase
        return allocation

    def free(self, allocation: Allocation) -> None:
        allocation.freed_at = len(self._allocations)
        self.live_bytes -= allocation.size

    def at_peak(self) -> list[LiveBytes]:
        sizes: Counter[tuple[str, Site]] = Counter()
        for allocation in self._allocations[: self._peak_tick + 1]:
            if allocation.freed_at > self._peak_tick:
                sizes[allocation.part, allocation.site] += allocation.size
        return [LiveBytes(part, site, size) for (part, site), size in sizes.items() if size]


class StorageState:
    """What is known of a storage. It is kept on the storage, and so dies with it."""

    __slots__ = ("allocation", "from_weights", "guessed", "is_fake", "ledger")

    def __init__(self, *, is_fake: bool = False) -> None:
        self.is_fake = is_fake
        #: Its values depend on weights or on a fake tensor, so they are stand-ins.
        self.guessed = is_fake
        #: It holds floats that stand in for weights or activations, as opposed to a table made from chosen indices.
        self.from_weights = is_fake
        #: Set if it is on the device.
        self.allocation: Allocation | None = None
        self.ledger: Ledger | None = None

    def __del__(self) -> None:
        if self.ledger and self.allocation:
            self.ledger.free(self.allocation)


def state_of(tensor: Tensor) -> StorageState:
    if tensor.layout is not torch.strided:
        return StorageState()
    attributes = tensor.untyped_storage().__dict__
    state: StorageState | None = attributes.get("dry_run")
    if state is None:
        state = attributes["dry_run"] = StorageState()
    return state


def on_device(tensor: Tensor) -> bool:
    return state_of(tensor).allocation is not None


def label(tensors: Sequence[Tensor | None], part: str, module: str | None = None) -> None:
    for tensor in tensors:
        if isinstance(tensor, Tensor) and (allocation := state_of(tensor).allocation):
            allocation.part = part
            if module:
                allocation.site = Site(module, allocation.site.line)


class FakeTensors:
    def __init__(self) -> None:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE
        try:
            self._space = mmap.mmap(-1, _ADDRESS_SPACE_BYTES, flags=flags)
        except OSError:
            raise SteptimeError(
                f"a dry run needs {_ADDRESS_SPACE_BYTES // 2**40} TiB of address space, which takes no memory, and this"
                " machine refused it; run it where `ulimit -v` is unlimited and vm.overcommit_memory is not 2"
            ) from None
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._space))

    def make(self, shape: TensorShape, size_bytes: int) -> Tensor:
        # Libraries find tied weights by their addresses, so each storage starts at its own.
        self._address += _ADDRESS_STEP
        storage = torch._C._construct_storage_from_data_pointer(self._address, _CPU, size_bytes)
        storage.__dict__["dry_run"] = StorageState(is_fake=True)
        return _empty(0, dtype=shape.dtype, device=_CPU).set_(storage, 0, shape.size, shape.stride)
