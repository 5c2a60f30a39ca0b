"""Calls the compiled kernels: at once, or recorded on a tape, the CPU's counterpart of a CUDA graph."""

import ctypes
import struct
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from steptime.runtime.cpp.build import BuildError, build

#: In the order of DType in simd.h.
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
#: The size of Call in replay.cpp.
CALL_BYTES = 24 * 8

Argument = Tensor | torch.dtype | int | float | None

_recording: ContextVar["CallTape | None"] = ContextVar("recording", default=None)


@cache
def _library() -> ctypes.CDLL | str:
    try:
        library = build()
    except BuildError as error:
        return str(error)
    library.replay.argtypes = (ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
    library.replay.restype = None
    return library


def why_unavailable() -> str | None:
    """Builds the kernels if need be."""
    library = _library()
    return library if isinstance(library, str) else None


def _loaded() -> ctypes.CDLL:
    library = _library()
    if isinstance(library, str):
        raise BuildError(library)
    return library


@cache
def _address(kernel: str) -> int:
    return ctypes.cast(getattr(_loaded(), kernel), ctypes.c_void_p).value or 0


def _word(argument: Argument) -> int:
    if isinstance(argument, Tensor):
        return argument.data_ptr()
    if isinstance(argument, float):
        return int.from_bytes(struct.pack("<d", argument), "little", signed=True)
    return DTYPES.index(argument) if isinstance(argument, torch.dtype) else argument or 0


def _run(calls: bytes) -> None:
    _loaded().replay(calls, len(calls) // CALL_BYTES, torch.get_num_threads())


def launch(kernel: str, *arguments: Argument) -> None:
    """Run `kernel`. The arguments are the fields of its struct, in order; a tensor stands for its address."""
    words = [argument if type(argument) is int else _word(argument) for argument in arguments]
    call = array("q", [_address(kernel), *words]).tobytes().ljust(CALL_BYTES, b"\0")
    if tape := _recording.get():
        tape.calls += call
        tape.storages += (argument.untyped_storage() for argument in arguments if isinstance(argument, Tensor))
    _run(call)


class CallTape:
    """Kernel calls over fixed buffers. One C call replays them all, with no Python or dispatch in between."""

    def __init__(self) -> None:
        self.calls = b""
        #: Keeps alive the memory that the calls point to.
        self.storages: list[torch.UntypedStorage] = []
        #: torch operators that ran during the recording. A replay would leave them out, and be wrong.
        self.missed: set[str] = set()

    @contextmanager
    def record(self) -> Iterator[None]:
        """Note the calls made inside, which also run."""
        token = _recording.set(self)
        try:
            with _Watch(self.missed.add):
                yield
        finally:
            _recording.reset(token)

    def replay(self) -> None:
        self._require_whole()
        _run(self.calls)

    def replay_moved(self, moves: list[dict[int, int]]) -> None:
        """Replay once for each mapping, from the addresses of recorded tensors to those of others with their layout."""
        self._require_whole()
        words = array("q", self.calls).tolist()
        _run(b"".join(array("q", map(moved.get, words, words)).tobytes() for moved in moves))

    def _require_whole(self) -> None:
        if self.missed:
            raise RuntimeError(f"the tape lacks {', '.join(sorted(self.missed))}")


class _Watch(TorchDispatchMode):
    """Reports each torch operator that reads or writes a tensor's values."""

    def __init__(self, report: Callable[[str], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.report = report

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Or the first operator imports torch._dynamo, which leaves its callers' frames, and their weights, in a cycle.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        outputs = result if isinstance(result, list | tuple) else [result]
        # reshape and contiguous are declared as views, but may copy.
        viewed = func.is_view and all(_storage(output) == _storage(args[0]) for output in outputs)
        if not viewed and "empty" not in func.__name__:
            self.report(func.__name__)
        return result


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
