"""A lowered workload. It holds shapes and counts, and no fitted constant."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from steptime.graph.verdict import Verdict
from steptime.ops.operator import Operator

#: Units of host work, keyed by the host constant that prices one unit in microseconds.
HostWork = Mapping[str, float]
NO_WORK: HostWork = MappingProxyType({})
#: Routed experts are a kind of their own. Streams are the memory-bound kernels, such as norms and activations.
KERNEL_KINDS = ("matmul", "experts", "attention", "stream", "collective")
#: Pairs of a kind of kernel and a constant that multiplies its time.
Ratios = tuple[tuple[str, str], ...]


class Launch(NamedTuple):
    op: Operator
    #: Its place in the model: q_proj, attention, norm, lm_head, loss, optimizer, ...
    role: str
    #: Launches in one run of the stage, over all the layers that it stands for.
    calls: float = 1


class Ramp(NamedTuple):
    """A stage's blocking work grows from none to all as `level` climbs through a range that the profile holds."""

    level: float
    #: The constants that hold the range's start and its width.
    start: str
    width: str
    #: Shown when the stage takes any time.
    warning: str


class Stage(NamedTuple):
    """A stretch in which the host queues kernels while the device runs them, so the slower of the two sets the pace."""

    #: forward, loss, backward, communication, optimizer, allocator, prefill, decode or operator.
    name: str
    launches: Sequence[Launch]
    repeats: float = 1
    #: Host work that runs while the device does.
    queued: HostWork = NO_WORK
    #: Host work that the device waits for.
    blocking: HostWork = NO_WORK
    #: Transfers on another stream, which compute can hide.
    overlapped: Sequence[Launch] = ()
    #: The host constant that gives the share of `overlapped` that compute fails to hide.
    exposed_by: str = "exposed_share"
    #: A host constant that multiplies the kernels' time, where the work depends on the host's software.
    scaled_by: str | None = None
    #: The host can start on this stage while the device is still running the one before.
    queued_early: bool = False
    ramp: Ramp | None = None
    #: Where an engine's own kernels are faster or slower than those that were benchmarked.
    ratios: Ratios = ()


class Memory(NamedTuple):
    #: Bytes on one GPU at the peak, by part: weights, gradients, optimizer, activations, kv_cache, ...
    parts: Mapping[str, float]
    #: When the peak falls, in words.
    moment: str
    #: Host memory that offloading needs on each node.
    host_bytes: float = 0
    #: On the GPU, but outside torch's allocator.
    unmanaged_bytes: float = 0
    #: Host memory on each node while the checkpoint loads, where whole copies of the model pass through it.
    loading_host_bytes: float = 0

    @property
    def peak_bytes(self) -> float:
        return sum(self.parts.values())


class Graph(NamedTuple):
    stages: Sequence[Stage]
    memory: Memory
    #: Over all GPUs and stages, as MFU counts them: causal attention at half, no recompute.
    model_flops: float
    #: Real tokens in a training step, or tokens decoded after the first, over all GPUs.
    tokens: float = 0
    #: What was assumed about the engine, beyond the case's fields. One sentence each.
    assumptions: tuple[str, ...] = ()
    #: Assumptions that can make the answer badly wrong, so they are shown unasked.
    warnings: tuple[str, ...] = ()
    #: Set by an engine that manages the device's memory itself. Otherwise torch's allocator decides.
    verdict: Verdict | None = None
    #: The fastest format that its matmuls use, where that is not the precision's. MFU is against its peak.
    fastest_matmul: str | None = None
