"""Under torchrun, each rank has a server of its own. The first rank's runs the sweep, and the others follow it."""

import os
import pickle
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

from steptime.measurement.processes.messages import Request, Response


class Place(NamedTuple):
    rank: int
    local_rank: int
    world_size: int
    node_size: int


def torchrun_place() -> Place | None:
    """Where torchrun put this process, if it started it."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    return Place(*(int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")))


def connect(prefix: str) -> Any:
    """A client of the job's key-value store. A child needs its own, since a socket cannot be shared."""
    dist = import_module("torch.distributed")
    return dist.PrefixStore(prefix, dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))


class Channel:
    """Numbered requests and their outcomes, in the job's store. Like torch.distributed, it trusts its peers."""

    def __init__(self, place: Place) -> None:
        # This also hosts the store on the first rank, when torchrun's agent does not.
        self._host, _, _ = next(import_module("torch.distributed").rendezvous("env://"))
        # One job may run several sweeps, and torchrun may restart it.
        restarts = f"steptime/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._sweep = f"{restarts}/{self._host.add(f'{restarts}/sweeps/{place.rank}', 1)}"
        self._store, self._number = connect(self._sweep), 0

    @property
    def group_prefix(self) -> str:
        return f"{self._sweep}/{self._number}/group"

    def announce(self, request: Request | None) -> None:
        """None ends the sweep."""
        self._number += 1
        self._store.set(f"{self._number}/request", pickle.dumps(request))

    def has_request(self) -> bool:
        return bool(self._store.check([f"{self._number + 1}/request"]))

    def take_request(self) -> Request | None:
        self._number += 1
        request: Request | None = pickle.loads(self._store.get(f"{self._number}/request"))
        return request

    def conclude(self, reply: Response) -> None:
        """End the request on every rank. The first outcome stands."""
        outcome = reply._replace(value=None) if reply.status == "ok" else reply
        self._store.compare_set(f"{self._number}/outcome", "", pickle.dumps(outcome))

    def outcome(self) -> Response | None:
        key = f"{self._number}/outcome"
        return pickle.loads(self._store.get(key)) if self._store.check([key]) else None

    def close(self) -> None:
        with suppress(RuntimeError):
            self.conclude(Response("error", "interrupted"))
            self.announce(None)
