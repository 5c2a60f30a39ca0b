"""Copies between pinned host memory and the device."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from steptime.ops.collective import HostCopy
from steptime.prediction.cost.common import Cost, Timer
from steptime.spec.constant import Constant, Constants
from steptime.spec.device import Device


class HostCopyCost:
    reads: ClassVar[tuple[Constant, ...]] = (
        Constant("host_copy_floor_us", "us", 8, 0.4, "host", "The shortest copy to or from the host."),
        Constant("host_copy_efficiency", "of peak", 0.72, 0.3, "host", "Of the host link's rate.", 1),
    )

    def __init__(self, operators: Sequence[HostCopy], device: Device, timer: Timer) -> None:
        self.least_us = np.array([op.bytes for op in operators], dtype=float) / (device.host_link_gbps * 1e3)

    def cost(self, c: Constants) -> Cost:
        link = self.least_us / c["host_copy_efficiency"]
        return Cost(c["host_copy_floor_us"] + link, {"latency": c["host_copy_floor_us"], "link": link})
