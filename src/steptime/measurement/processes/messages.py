"""What a worker and its server say to each other."""

from typing import Any, Literal, NamedTuple


class Request(NamedTuple):
    #: module:function, called on every rank with `arguments`.
    function: str
    arguments: tuple[Any, ...] = ()
    ranks: int = 1
    #: Start torch.distributed even for one rank.
    grouped: bool = False
    timeout_s: float | None = None
    #: The most that the children may add to host memory; by default most of what is free.
    host_memory_bytes: int | None = None


class Response(NamedTuple):
    status: Literal["ok", "oom", "error"]
    #: The first rank's return value, or else one line on what went wrong.
    value: Any
    #: What the ranks printed, after a failure under STEPTIME_DEBUG.
    log: str = ""
