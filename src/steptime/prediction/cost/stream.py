"""Memory-bound kernels: a floor, plus one pass over the tensors."""

from typing import ClassVar

import numpy as np

from steptime.prediction.cost import common
from steptime.prediction.cost.columns import ACCESS_CODES, StreamColumns
from steptime.prediction.cost.common import Array, Cost, Timer
from steptime.spec.constant import Constant, Constants
from steptime.spec.device import Device

_READS = (
    *common.SHARED,
    Constant("stream_floor_us", "us", 2.2, 0.3, "device", "The shortest elementwise kernel."),
    Constant(
        "stream_efficiency", "speedup", 0.97, 0.08, "device", "Elementwise bandwidth against a plain read's.", 1.05
    ),
    Constant("strided_clock_bytes", "B", 7.5, 0.3, "device", "What an SM moves a clock in an unvectorised kernel."),
    Constant("reduction_efficiency", "speedup", 0.75, 0.25, "device", "The same for norms, softmax and sums.", 1.05),
)
# 128 fp32 lanes, as in every NVIDIA SM since Hopper. It gives the clock of a device whose file has none.
_SM_FLOPS_PER_CLOCK = 256


class StreamCost:
    reads: ClassVar[tuple[Constant, ...]] = _READS

    def __init__(self, table: Array, device: Device, timer: Timer) -> None:
        self.device, self.timer = device, timer
        streams = StreamColumns(*table)
        self.bytes, self.access = streams.bytes, streams.access_code.astype(np.intp)
        self.peak_us = streams.flops / (device.fp32_tflops * 1e6)
        self.least_us = common.datasheet_us(device, self.peak_us, self.bytes)
        clock_mhz = device.boost_clock_mhz or device.fp32_tflops * 1e6 / (_SM_FLOPS_PER_CLOCK * device.sms)
        self.sm_clocks_per_us = device.sms * clock_mhz
        # Inside a step the inputs were written a moment ago, but share the cache with everything else.
        self.working_set = self.bytes * {"graph": 1, "step": 2}.get(timer, 1e9)

    def cost(self, c: Constants) -> Cost:
        efficiency = np.array([c["stream_efficiency"], c["stream_efficiency"], c["reduction_efficiency"]])
        memory = common.memory_us(self.device, c, self.bytes, self.working_set) / efficiency[self.access]
        # Index arithmetic, not DRAM, limits a strided kernel on a GPU with fast memory.
        indexing = (
            self.bytes
            * (self.access == ACCESS_CODES["strided"])
            * (1 / (c["strided_clock_bytes"] * self.sm_clocks_per_us))
        )
        memory = np.maximum(memory, indexing)
        compute = self.peak_us / common.clock_share(self.device, self.timer, c)
        floor = c["stream_floor_us"]
        return Cost(floor + np.maximum(compute, memory), {"compute": compute, "memory": memory, "launch": floor})
