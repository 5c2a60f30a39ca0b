"""Answers torch.cuda's functions as the target GPU would."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Self

import torch

from steptime.dryrun.patching import returning
from steptime.dryrun.recorder import StepRecorder

_IDLE = (
    *("init", "set_device", "empty_cache", "ipc_collect", "manual_seed", "manual_seed_all", "seed", "seed_all"),
    *("set_rng_state", "set_rng_state_all", "reset_peak_memory_stats", "reset_max_memory_allocated", "set_stream"),
    *("reset_accumulated_memory_stats", "set_per_process_memory_fraction", "set_sync_debug_mode"),
)


class _Properties:
    """Notes each fact that is read, since the run then holds only for devices that share it."""

    def __init__(self, ask: Callable[[str], Any]) -> None:
        self._ask = ask

    name = property(lambda self: self._ask("name"))
    major = property(lambda self: self._ask("capability")[0])
    minor = property(lambda self: self._ask("capability")[1])
    total_memory = property(lambda self: self._ask("memory_bytes"))
    multi_processor_count = property(lambda self: self._ask("sms"))
    # Any width serves, since a bandwidth is worked out from it and the clock: in kHz, at double data rate.
    memory_bus_width = 8
    memory_clock_rate = property(lambda self: self._ask("memory_gbps") * 1e6 / 2)
    is_integrated = False


class _CudaStream:
    cuda_stream = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    __exit__ = wait_stream = wait_event = record_event = returning()
    query, is_capturing = returning(True), returning(False)

    def synchronize(self) -> None:
        torch.cuda.synchronize()


class _CudaEvent(_CudaStream):
    wait = returning()

    def record(self, stream: Any = None) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end: "_CudaEvent") -> float:
        return (end.seconds - self.seconds) * 1e3


class _HostGenerator(torch.Generator):
    def __new__(cls, device: Any = "cpu") -> Self:
        return super().__new__(cls, "cpu")  # type: ignore[call-arg]


def pretend_cuda(recorder: StepRecorder, gpus: int) -> None:
    ask, ledger = recorder.ask, recorder.ledger

    def side_stream(stream: Any) -> nullcontext[None]:
        recorder.warn("The code uses several CUDA streams. They are priced one after another, so time errs high.")
        return nullcontext()

    def live(*args: Any, **kwargs: Any) -> int:
        return ledger.live_bytes

    def peak(*args: Any, **kwargs: Any) -> int:
        return ledger.peak_bytes

    replacements = dict.fromkeys(_IDLE, returning()) | {
        "is_available": returning(True),
        "device_count": returning(gpus),
        "current_device": returning(0),
        "is_current_stream_capturing": returning(False),
        "is_bf16_supported": lambda *args, **kwargs: ask("has_bf16"),
        "is_tf32_supported": lambda: ask("has_bf16"),
        "get_device_name": lambda device=None: ask("name"),
        "get_device_capability": lambda device=None: ask("capability"),
        "get_device_properties": returning(_Properties(ask)),
        "mem_get_info": lambda device=None: (max(ask("memory_bytes") - live(), 0), ask("memory_bytes")),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), live),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), peak),
        "memory_summary": returning(""),
        "synchronize": lambda device=None: recorder.sync(),
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "get_rng_state_all": lambda: [torch.get_rng_state()],
        **dict.fromkeys(("device", "Stream", "current_stream", "default_stream"), _CudaStream),
        "stream": side_stream,
        "Event": _CudaEvent,
    }
    replacements |= {"current_accelerator": returning(torch.device("cuda")), "set_device_index": returning()}
    replacements |= {"current_device_index": returning(0), "device_index": _CudaStream}
    for module in (torch.cuda, torch.cuda.random, torch.cuda.memory, torch.accelerator):
        for name in replacements.keys() & (vars(module).keys() | _IDLE):
            setattr(module, name, replacements[name])
    for name in ("range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, name, returning())
    torch._C._cuda_getCurrentRawStream = returning(0)
    torch.Generator = _HostGenerator  # type: ignore[misc]
    # Libraries take a build with no CUDA version for one that cannot use a GPU's formats.
    torch.version.cuda = torch.version.cuda or "12.8"
