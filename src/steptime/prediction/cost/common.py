"""What every cost model shares: the result type, clocks, and the memory system."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from steptime.spec.constant import Constant, Constants
from steptime.spec.device import Device

Array = NDArray[np.float64]
#: graph: replayed in a short burst. cold: the same with L2 flushed, as `steptime measure` does it.
#: ncu: base clocks and a flushed cache. step: sustained clocks and cold weights.
Timer = Literal["graph", "cold", "ncu", "step"]

# Typical of the data-centre cards whose base clock is known.
_BASE_CLOCK_SHARE = 0.8


SHARED = (
    Constant("dram_efficiency", "of peak", 0.89, 0.06, "device", "Of datasheet bandwidth, in a long stream.", 1),
    Constant("dram_ramp_us", "us", 0.3, 0.9, "device", "A stream this long gets half of that bandwidth."),
    Constant("l2_gbps_per_sm", "GB/s", 27, 0.35, "device", "L2 bandwidth for each SM, with all of them busy."),
    Constant("l2_resident_share", "share", 0.85, 0.2, "device", "Of L2, the working set that half survives.", 1.1),
    Constant("sustained_share", "of peak", 0.74, 0.15, "device", "Of peak FLOP/s, what the power limit allows.", 1),
    Constant("burst_us", "us", 400, 0.5, "device", "Work in a replayed kernel that escapes the power limit."),
    Constant("step_clock", "speedup", 1, 0.08, "host", "Matmul speed in a long job against a kernel benchmark."),
)


class Cost(NamedTuple):
    time_us: Array
    #: The limits that compete for the time, by name: compute, memory, launch, latency or link.
    limits: Mapping[str, Array | float]


class CostModel(Protocol):
    """Operators of one kind on one device, as arrays that hold no fitted constant."""

    #: The constants that `cost` reads.
    reads: ClassVar[tuple[Constant, ...]]
    #: The datasheet's limit, which no constants can beat.
    least_us: Array

    def __init__(self, shapes: Any, device: Device, timer: Timer, /) -> None:
        """`shapes` is a table of columns for the kinds in `TABLE_OF`, and otherwise a list of operators."""

    def cost(self, c: Constants) -> Cost: ...


def smooth_max(a: Array, b: Array, sharpness: float) -> Array:
    """The p-norm: the sum at sharpness 1, and the maximum as it grows. Two limits never overlap perfectly."""
    larger = np.maximum(a, b)
    result: Array = larger * (1 + (np.minimum(a, b) / (larger + 1e-300)) ** sharpness) ** (1 / sharpness)
    return result


def clock_share(device: Device, timer: Timer, c: Constants) -> float:
    """The SM clock against the one that the datasheet assumes. Nsight Compute locks it to the base clock."""
    if timer != "ncu":
        return c["step_clock"] if timer == "step" else 1.0
    if device.base_clock_mhz and device.boost_clock_mhz:
        return device.base_clock_mhz / device.boost_clock_mhz
    return _BASE_CLOCK_SHARE


def power_limited_us(peak_us: Array, timer: Timer, c: Constants) -> Array:
    """The time that the power limit allows for work that takes `peak_us` at the datasheet rate."""
    if timer == "step":
        return peak_us / (c["sustained_share"] * c["step_clock"])
    # The power controller reacts after a delay, so the rate falls from one plateau to another.
    throttled = 1 / (1 + np.square(c["burst_us"] / (peak_us + 1e-9)))
    time: Array = peak_us * (1 + (1 / c["sustained_share"] - 1) * throttled)
    return time


def memory_us(
    device: Device, c: Constants, moved_bytes: Array, working_set: Array, warm_bytes: Array | float | None = None
) -> Array:
    """The warm bytes, by default all, come from L2 for as long as the working set stays there; the rest from DRAM."""
    dram_rate = device.memory_gbps * 1e3 * c["dram_efficiency"]
    l2_rate = max(device.sms * c["l2_gbps_per_sm"] * 1e3, dram_rate)
    crowding = np.minimum(working_set * (1 / (device.l2_mb * 2**20 * c["l2_resident_share"])), 1e3) ** 8
    hits = (moved_bytes if warm_bytes is None else warm_bytes) / (1 + crowding)
    dram = np.maximum(moved_bytes - hits, 0) / dram_rate
    time: Array = dram + np.sqrt(dram * c["dram_ramp_us"]) + hits / l2_rate
    return time


def datasheet_us(device: Device, peak_us: Array, moved_bytes: Array) -> Array:
    """The roofline, where only data that fits in L2 may beat DRAM."""
    return np.maximum(peak_us, moved_bytes * (moved_bytes > device.l2_mb * 2**20) / (device.memory_gbps * 1e3))
