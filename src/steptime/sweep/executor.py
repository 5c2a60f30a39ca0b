"""Where a sweep's requests run."""

from collections.abc import Generator, Sequence
from typing import Protocol

from steptime.measurement.environment import Hardware
from steptime.measurement.processes.messages import Request, Response
from steptime.measurement.processes.torchrun import torchrun_place
from steptime.measurement.processes.worker import Worker
from steptime.spec.errors import SteptimeError


class Executor(Protocol):
    hardware: Hardware
    #: GPUs in each node, when one case may span several nodes.
    node_size: int | None

    def run(self, requests: Sequence[Request]) -> Generator[tuple[int, Response], None, None]:
        """Each request's position and reply, as it finishes."""

    def close(self) -> None: ...


class LocalExecutor:
    """One request at a time: on this machine, or across the nodes of the torchrun job that this process is part of."""

    def __init__(self) -> None:
        self._worker = Worker()
        self.hardware = self._worker.hardware
        place = torchrun_place()
        self.node_size = place.node_size if place else None
        #: A follower has no sweep of its own. By now it has served the first rank's.
        self.is_follower = bool(place and place.rank)
        if place and (reply := self._worker.call("follow" if self.is_follower else "lead")).status != "ok":
            raise SteptimeError(f"could not join the torchrun job: {reply.value}")

    def run(self, requests: Sequence[Request]) -> Generator[tuple[int, Response], None, None]:
        for position, request in enumerate(requests):
            yield position, self._worker.call(request)

    def close(self) -> None:
        self._worker.close()
