"""What a dry run is told, and what it hands back. Plain data, which needs no torch."""

from typing import NamedTuple

from steptime.ops.operator import Operator
from steptime.spec.device import Device
from steptime.spec.device_names import COMPUTE_CAPABILITIES

#: Set in the process that runs the script, which can use it to skip a download or an upload.
DRY_RUN_VARIABLE = "STEPTIME_DRY_RUN"
#: The call that runs on its own stream, beside the backward pass.
GRADIENT_REDUCTION = "DDP's all_reduce"


class Target(NamedTuple):
    """All that a script can learn about the device."""

    is_gpu: bool
    has_bf16: bool
    capability: tuple[int, int]
    name: str
    memory_bytes: int
    memory_gbps: float
    sms: int

    @classmethod
    def of(cls, device: Device) -> "Target":
        has_bf16 = device.supports("bf16")
        # Other makers' devices are presented as the NVIDIA generation with the same formats.
        capability = COMPUTE_CAPABILITIES.get(device.generation, (8, 0) if has_bf16 else (7, 0))
        name = next(iter(device.driver_names), device.name)
        return cls(
            device.type != "cpu", has_bf16, capability, name, device.memory_bytes, device.memory_gbps, device.sms
        )


class Site(NamedTuple):
    #: Such as model.layers.*.mlp, where * stands for any index. Empty outside every module.
    module: str
    #: The innermost line outside torch, as file:number. A backward kernel has its forward kernel's.
    line: str


class OperatorCall(NamedTuple):
    """The device's work for one call of one of torch's operators."""

    name: str
    kernels: tuple[Operator, ...]
    #: False if it has no cost model, and is priced by its bytes alone.
    modelled: bool = True
    #: The tensors that a foreach operator walks on the host.
    tensors: int = 0


class QueuedCall(NamedTuple):
    call: OperatorCall
    site: Site
    #: A checkpoint runs it again, in the backward pass.
    recomputed: bool


class Segment(NamedTuple):
    """Calls that the host queues without waiting for the device."""

    #: forward, backward or optimizer.
    phase: str
    calls: list[QueuedCall]
    #: The host waited for the device just before.
    after_sync: bool


class RecordedStep(NamedTuple):
    segments: list[Segment]
    backward_passes: int
    #: Rows and columns of the token ids that the model was given, over all forward passes.
    token_shapes: list[tuple[int, int]]
    #: Where the host waits for the device, and how often.
    syncs: dict[str, int]
    optimizer_tensors: int
    #: The modules that Trainer walks in each micro-step, or 0 without Trainer.
    walked_modules: int


class LiveBytes(NamedTuple):
    #: weights, gradients, optimizer, activations or buffers.
    part: str
    site: Site
    size: int


class Recording(NamedTuple):
    #: Without the first, which also creates the optimizer's state, unless it is the only one.
    steps: list[RecordedStep]
    at_peak: list[LiveBytes]
    peak_phase: str
    params: int
    #: The fields of `Target` that the run depended on. It stands for any device that agrees on them.
    asked: frozenset[str]
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]

    def serves(self, recorded_for: Target, other: Target) -> bool:
        return all(getattr(recorded_for, name) == getattr(other, name) for name in self.asked)
