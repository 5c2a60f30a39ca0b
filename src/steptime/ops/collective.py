"""Communication between GPUs, and between a GPU and host memory."""

from typing import NamedTuple

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter")


class Collective(NamedTuple):
    #: One of `COLLECTIVES`; all_to_all; or send, a message from each of two GPUs to the other.
    op: str
    #: The whole buffer, as nccl-tests counts it: for all_to_all and send, what one GPU starts with.
    bytes: float
    gpus: int
    nodes: int = 1
    #: nccl, or custom for the one- and two-shot all-reduce that vLLM and SGLang use inside a node.
    library: str = "nccl"
    #: For all_to_all: the rows that are copies of one token, where the library sends it once to each place (DeepEP).
    fanout: int = 1
    #: Where compute runs beside it, the constant that gives the share of its time that is still exposed.
    exposed_by: str | None = None
    #: Where its GPUs lie far apart: the nodes that they are spread over, with those between.
    spanned_nodes: int = 0

    @property
    def flops(self) -> float:
        return 0.0

    @property
    def bus_bytes(self) -> float:
        """What each GPU sends in a ring (nccl-tests, doc/PERFORMANCE.md)."""
        if self.op == "send":
            return self.bytes
        return self.bytes * (self.gpus - 1) / self.gpus * (2 if self.op == "all_reduce" else 1)


class HostCopy(NamedTuple):
    """A transfer between pinned host memory and the device."""

    bytes: float

    @property
    def flops(self) -> float:
        return 0.0
