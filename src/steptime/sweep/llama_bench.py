"""Runs a sweep whose cases are all llama.cpp's. llama-bench says what the hardware is, so torch is not needed."""

import os
from collections.abc import Generator, Sequence

from steptime.measurement.engines.llama_cpp import default_threads, listed_gpus, measure
from steptime.measurement.environment import Hardware, cpu_device_name, cpu_name, host_label, resolved_name, versions
from steptime.measurement.processes.messages import Request, Response
from steptime.spec.device_names import normal_name
from steptime.spec.errors import SteptimeError

# Where the system does not say. It only decides which cases are too large to try.
_UNKNOWN_RAM_BYTES = 2**50


class LlamaBenchExecutor:
    node_size: int | None = None

    def __init__(self, device: str | None, backend: str | None) -> None:
        """`device` and `backend` are those that the cases ask for, if any."""
        self.hardware = _hardware(device, backend)

    def run(self, requests: Sequence[Request]) -> Generator[tuple[int, Response], None, None]:
        for position, request in enumerate(requests):
            case, rule, _ = request.arguments
            try:
                yield position, Response("ok", measure(case, rule, timeout_s=request.timeout_s))
            except SteptimeError as error:
                yield position, Response("error", str(error))

    def close(self) -> None:
        """Each test's process has already ended."""


def _hardware(asked: str | None, backend: str | None) -> Hardware:
    found, host = {"steptime": versions()["steptime"]}, host_label()
    gpus = [gpu for gpu in listed_gpus() if backend in (None, gpu.backend)]
    if not gpus:
        threads = default_threads()
        ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else _UNKNOWN_RAM_BYTES
        return Hardware("cpu", cpu_device_name(threads), cpu_name(), 1, ram, threads, host, found)
    gpu = gpus[0]
    # Vulkan adds the driver's name in brackets.
    name = resolved_name(gpu.driver_name.partition(" (")[0])
    # Metal names the chip but not its cores, which the user's device does.
    if asked and resolved_name(asked).rpartition("-")[0] == normal_name(name):
        name = resolved_name(asked)
    kind = "mps" if gpu.backend == "metal" else "cuda"
    return Hardware(kind, name, gpu.driver_name, len(gpus), gpu.memory_mib * 2**20, 1, host, found)  # type: ignore[arg-type]
