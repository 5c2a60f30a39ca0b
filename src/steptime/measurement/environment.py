"""The device at hand, and its host and libraries. Importing this loads no torch."""

import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from steptime.measurement.engines.registry import DEFAULT_ENGINE
from steptime.spec.case import Generate, Op, Train
from steptime.spec.device import LOCAL, Device, load_device
from steptime.spec.errors import SteptimeError
from steptime.spec.version import __version__

TorchDevice = Literal["cuda", "mps", "cpu"]
Runnable = TypeVar("Runnable", bound=Train | Generate | Op)
_LIBRARIES = ("torch", "transformers", "peft", "trl", "triton", "bitsandbytes")


class Hardware(NamedTuple):
    type: TorchDevice
    #: The catalogue's name where the driver's resolves. A CPU's holds its thread count, on which its speed depends.
    name: str
    driver_name: str
    #: GPUs, or on a CPU the processes that may stand in for them.
    devices: int
    memory_bytes: int
    #: Streaming multiprocessors, or threads.
    cores: int
    host: str
    #: Of the driver and libraries.
    versions: dict[str, str]

    def device(self) -> Device | None:
        """Its peak rates, from the catalogue or from `steptime calibrate`; None when they are unknown."""
        try:
            return load_device(self.name)
        except SteptimeError:
            return None


def torch_device() -> TorchDevice:
    """CUDA, else MPS, else the CPU. A tensor sent to "cuda" lands on this rank's own GPU."""
    import torch

    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def synchronize() -> None:
    """Wait until the device at hand has finished its queue."""
    import torch

    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
    elif sys.platform == "darwin" and torch.backends.mps.is_available():
        torch.mps.synchronize()


def hardware_at_hand() -> Hardware:
    """Imports torch and starts CUDA, after which this process can no longer fork workers."""
    import psutil
    import torch

    kind, found = torch_device(), versions() | {"torch": str(torch.__version__)}
    if kind == "cuda":
        from steptime.measurement.nvml import driver_version

        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        system = {"cuda": torch.version.cuda, "hip": torch.version.hip, "driver": driver_version()}
        found |= {name: version for name, version in system.items() if version}
        name, count = resolved_name(gpu.name), torch.cuda.device_count()
        return Hardware(kind, name, gpu.name, count, gpu.total_memory, gpu.multi_processor_count, host_label(), found)
    threads, chip = torch.get_num_threads(), cpu_name()
    if kind == "mps":
        memory = torch.mps.recommended_max_memory()
        return Hardware(kind, f"{_slug(chip)}-mps", chip, 1, memory, threads, host_label(), found)
    name, memory = cpu_device_name(threads), psutil.virtual_memory().total
    return Hardware(kind, name, chip, max(2, os.cpu_count() or 1), memory, threads, host_label(), found)


def cpu_device_name(threads: int) -> str:
    return f"{_slug(cpu_name())}-{threads}t"


def resolved_name(device: str) -> str:
    """The name of the device that `device` stands for, even as a file or `local`. An unknown one keeps its own."""
    try:
        return load_device(device).name
    except SteptimeError:
        return device


def localise(case: Runnable, hardware: Hardware) -> Runnable:
    """`case` as it runs on `hardware`: with the real device, a host label, and the defaults of measuring."""
    defaults = {"host": hardware.host}
    if hardware.type == "cpu":
        defaults["precision"] = "fp32"
    if isinstance(case, Generate):
        defaults["engine"] = DEFAULT_ENGINE
    fields: dict[str, Any] = defaults | {name: value for name, value in case.given().items() if value is not None}
    fields["device"] = _device_name(case.device, hardware)
    if memory_gb := _memory_gb(case.memory_gb, hardware):
        fields["memory_gb"] = memory_gb
    engine = "" if isinstance(case, Op) else fields.get("engine", case.engine)
    # Whichever release was asked for, the installed one is what runs.
    if version := hardware.versions.get(engine, case.engine_version):
        fields["engine_version"] = version
    return type(case)(**fields)


def _memory_gb(asked: float | None, hardware: Hardware) -> float | None:
    """The size at hand, where the device is sold in several. Asking for another is an error."""
    device = hardware.device()
    size = device and device.size_reporting(hardware.memory_bytes / 2**20)
    at_hand = size.nominal_gb if size else round(hardware.memory_bytes / 2**30)
    if asked not in (None, at_hand):
        raise SteptimeError(f"the device at hand has {at_hand:g} GB, not {asked:g}; leave memory_gb out")
    return at_hand if device and size and device.other_sizes else None


def _device_name(asked: str | None, hardware: Hardware) -> str:
    if asked in (None, LOCAL, hardware.type, hardware.name, hardware.driver_name):
        return hardware.name
    assert asked is not None
    if asked.lower().endswith(".toml"):
        device = load_device(asked)
        if {hardware.name, hardware.driver_name} & {device.name, *device.driver_names}:
            return asked
        fix = f'if the file describes it, add driver_names = ["{hardware.driver_name}"]'
    elif resolved_name(asked) == hardware.name:
        return hardware.name
    elif asked == "cpu" and hardware.type == "cuda":
        fix = "to measure the CPU, hide the GPUs with CUDA_VISIBLE_DEVICES=''"
    else:
        fix = "leave the device out, or use `steptime predict` for other hardware"
    raise SteptimeError(f"the device at hand is {hardware.name}, not {asked}; {fix}")


@cache
def cpu_name() -> str:
    if sys.platform == "darwin":
        return program_output("sysctl", "-n", "machdep.cpu.brand_string") or platform.machine()
    with suppress(OSError):
        if match := re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return match[1].strip()
    return platform.processor() or platform.machine() or "cpu"


def host_label() -> str:
    """`STEPTIME_HOST`, else the processor and its core count. Unlike a hostname, that outlives a container."""
    return os.environ.get("STEPTIME_HOST") or f"{_slug(cpu_name())}-{os.cpu_count()}c"


def versions() -> dict[str, str]:
    """Of steptime, Python and those measuring libraries that are installed. Imports none of them."""
    found = {"steptime": __version__, "python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[library] = metadata.version(library)
    return found


def _slug(name: str) -> str:
    name = re.sub(r"\((r|tm)\)|@.*|\b(\d+-core|cpu|processor)\b", " ", name.lower())
    return re.sub(r"[^a-z0-9]+", "-", name).strip("-") or "cpu"


def program_output(*command: str) -> str | None:
    """None if the program is missing, fails or prints nothing."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip() or None
