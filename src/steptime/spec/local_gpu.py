"""This machine's GPU, as NVIDIA's driver names it. Needs no torch."""

import subprocess
from typing import NamedTuple

from steptime.spec.device import Device, load_device
from steptime.spec.errors import SteptimeError

_QUERY = ("nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits")
_TIMEOUT_S = 10


class LocalGpu(NamedTuple):
    driver_name: str
    #: In the size that this machine has.
    device: Device
    #: Given only where the device is sold in several sizes.
    memory_gb: float | None


def local_gpu() -> LocalGpu | None:
    """None where no NVIDIA driver answers. Raises where it does, but names no single device that we know."""
    try:
        listing = subprocess.run(_QUERY, capture_output=True, text=True, timeout=_TIMEOUT_S, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    cards = sorted({line.strip() for line in listing.splitlines() if "," in line})
    if not cards:
        return None
    if len(cards) > 1:
        raise SteptimeError(f"this machine has different GPUs ({'; '.join(cards)} MiB); choose one with --device")
    name, _, mib = cards[0].rpartition(", ")
    device = load_device(name)
    # With unified memory the driver reports "[N/A]".
    if not mib.isdigit():
        return LocalGpu(name, device, None)
    if size := device.size_reporting(int(mib)):
        return LocalGpu(name, size, size.nominal_gb if device.other_sizes else None)
    raise SteptimeError(
        f"this machine's {name} has {int(mib):,} MiB, but {device.name} has {device.memory_mib:,};"
        " give --device a name or a TOML file"
    )
