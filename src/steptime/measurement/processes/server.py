"""Forks the ranks of each request and watches over them. Run as: server DESCRIPTOR MODULE..."""

import gc
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, NoReturn

from steptime.measurement.processes import child, host_memory, torchrun
from steptime.measurement.processes.messages import Request, Response
from steptime.spec.text import last_line

_POLL_S = 0.05


class _CallerGone(Exception):
    """How a server ends."""


class _Rank:
    def __init__(self, request: Request, seat: child.Seat, server: "ForkServer", log: Path) -> None:
        self.rank, self.log = seat.rank, log
        self.replies, theirs = Pipe(duplex=False)
        with theirs, log.open("wb") as output:
            self.pid = os.fork()
            if self.pid == 0:
                server.caller.close()
                os.close(server.lifeline[1])
                child.run(request, seat, theirs, server.lifeline[0], output.fileno())
        # The child does this too; whichever is first closes the race with `kill`.
        with suppress(OSError):
            os.setpgid(self.pid, self.pid)
        self._status: int | None = None

    def has_died(self) -> bool:
        """Its pipe may outlive it, in a process that it started."""
        if self._status is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self._status = ended[1]
        return self._status is not None

    def reply(self) -> Response:
        with suppress(EOFError, OSError):
            if self.replies.poll():
                reply: Response = self.replies.recv()
                return reply
        self.kill()
        code = self.reap()
        how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        if code == -signal.SIGKILL:
            return Response("error", "the case was killed, perhaps by the system for lack of memory")
        said = last_line(self.log.read_text(errors="replace"))[:200]
        # bitsandbytes prints a CUDA error and exits, instead of raising.
        if child.is_out_of_memory(said):
            return Response("oom", said)
        return Response("error", f"the case crashed ({how})" + (f": {said}" if said else ""))

    def kill(self) -> None:
        with suppress(OSError):
            os.killpg(self.pid, signal.SIGKILL)

    def reap(self) -> int:
        """Waiting also lets the driver free the GPU before the next case."""
        if self._status is None:
            self._status = os.waitpid(self.pid, 0)[1]
        self.replies.close()
        return os.waitstatus_to_exitcode(self._status)


class ForkServer:
    def __init__(self, caller: Connection, caller_pid: int) -> None:
        self.caller, self._caller_pid = caller, caller_pid
        #: Nothing is ever written; children see it close when this process ends.
        self.lifeline = os.pipe()
        self._place = torchrun.torchrun_place()
        self._channel: torchrun.Channel | None = None

    def serve(self) -> None:
        try:
            while True:
                while not self.caller.poll(1):
                    self._check_parent()
                request = self.caller.recv()
                self.caller.send(self._obey(request) if isinstance(request, str) else self._lead(request))
        except (_CallerGone, EOFError, ConnectionError):
            if self._channel and self._place and self._place.rank == 0:
                self._channel.close()

    def _obey(self, command: str) -> Response:
        """`lead` and `follow` join the other ranks of a torchrun job. Following lasts until the sweep ends."""
        assert self._place
        self._channel = channel = torchrun.Channel(self._place)
        # The store goes away if the first rank hosted it and has finished.
        with suppress(RuntimeError):
            while command == "follow":
                if not channel.has_request():
                    self._wait([])
                elif (request := channel.take_request()) is None:
                    break
                elif self._place.rank < request.ranks:
                    self._run(request)
        return Response("ok", None)

    def _lead(self, request: Request) -> Response:
        if self._channel:
            self._channel.announce(request)
        return self._run(request)

    def _run(self, request: Request) -> Response:
        limit = request.host_memory_bytes or int(host_memory.available_bytes() * host_memory.USABLE_SHARE)
        ranks: list[_Rank] = []
        with tempfile.TemporaryDirectory(prefix="steptime-") as folder:
            try:
                for seat in self._seats(request, folder):
                    ranks.append(_Rank(request, seat, self, Path(folder, f"{seat.rank}.log")))
                reply = self._watch(ranks, request.timeout_s, limit)
                if self._channel:
                    # Before the kill, or other ranks would report their broken connections instead.
                    self._channel.conclude(reply)
                    reply = reply if reply.status == "ok" else self._channel.outcome() or reply
            finally:
                for rank in ranks:
                    rank.kill()
                for rank in ranks:
                    rank.reap()
            if reply.status != "ok" and os.environ.get("STEPTIME_DEBUG"):
                return reply._replace(log="".join(rank.log.read_text(errors="replace") for rank in ranks))
            return reply

    def _seats(self, request: Request, folder: str) -> list[child.Seat]:
        if self._channel and self._place:
            store = partial(torchrun.connect, self._channel.group_prefix)
            return [child.Seat(self._place.rank, self._place.local_rank, store, 1)]
        store = partial(_file_store, f"{folder}/store", request.ranks)
        return [child.Seat(rank, rank, store, request.ranks) for rank in range(request.ranks)]

    def _watch(self, ranks: list[_Rank], timeout_s: float | None, limit_bytes: int) -> Response:
        """The first rank's value, or the first failure of any rank."""
        start, waiting = time.monotonic(), list(ranks)
        while True:
            ready = self._wait([rank.replies for rank in waiting])
            for rank in [rank for rank in waiting if rank.replies in ready or rank.has_died()]:
                if (reply := rank.reply()).status != "ok" or rank.rank == 0:
                    return reply
                waiting.remove(rank)
            if self._channel and (outcome := self._channel.outcome()):
                return outcome
            if host_memory.added_bytes(rank.pid for rank in ranks) > limit_bytes:
                return Response(
                    "oom", f"stopped on passing the {limit_bytes / 2**30:.1f} GiB of host memory it may use"
                )
            if timeout_s and time.monotonic() - start > timeout_s:
                return Response("error", f"timed out after {timeout_s:g} s; raise --timeout")

    def _wait(self, pipes: list[Connection]) -> list[Any]:
        """The caller sends nothing while a request runs, so its connection stirs only by closing."""
        ready = wait([self.caller, *pipes], _POLL_S)
        if self.caller in ready:
            raise _CallerGone
        self._check_parent()
        return ready

    def _check_parent(self) -> None:
        # A fork of the caller may hold its end of the connection open.
        if os.getppid() != self._caller_pid:
            raise _CallerGone


def _file_store(path: str, ranks: int) -> Any:
    return import_module("torch.distributed").FileStore(path, ranks)


def main() -> NoReturn:
    server = ForkServer(Connection(int(sys.argv[1])), os.getppid())
    # Collecting during imports frees nothing, and in a child it would copy every page that it looked at.
    gc.disable()
    for module in sys.argv[2:]:
        import_module(module)
    gc.freeze()
    gc.enable()
    server.serve()
    # Unloading torch would take a second.
    os._exit(0)


if __name__ == "__main__":
    main()
