"""One rank of one request, from the fork to its reply."""

import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple, NoReturn

from steptime.measurement.environment import Hardware, hardware_at_hand, synchronize, torch_device
from steptime.measurement.processes.messages import Request, Response
from steptime.spec.errors import SteptimeError

# How torch, the CUDA driver, cuBLAS, cuDNN, NCCL and C++ word it.
_OUT_OF_MEMORY = re.compile(
    r"out.of.memory|can(no|')t allocate memory|alloc(ation)?_failed|failed to cuda (host |c|m)?alloc|bad_alloc",
    re.IGNORECASE,
)
_MAX_MESSAGE = 300


class Seat(NamedTuple):
    rank: int
    local_rank: int
    #: Opens the store through which the ranks meet.
    store: Callable[[], Any]
    #: Ranks that share this server, and so its processor cores.
    siblings: int


def run(request: Request, seat: Seat, replies: Connection, lifeline: int, log: int) -> NoReturn:
    try:
        # A group of its own, so that compiler processes end with it.
        os.setpgid(0, 0)
        watchdog = threading.Thread(target=_die_with_server, args=(lifeline,), daemon=True)
        watchdog.start()
        os.dup2(log, 1)
        os.dup2(log, 2)
        with suppress(OSError):
            # Should memory run out after all, the kernel takes this process and not the user's own.
            Path("/proc/self/oom_score_adj").write_text("1000")
        replies.send(_answer(request, seat))
        # Leaving now would give the other ranks a broken connection to report, instead of the cause.
        watchdog.join()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _die_with_server(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def _answer(request: Request, seat: Seat) -> Response:
    try:
        if request.ranks > 1 or request.grouped:
            _join(request.ranks, seat)
        value = resolve_name(request.function)(*request.arguments)
        if request.ranks > 1:
            resolve_name("steptime.measurement.ranks:barrier")()
        return Response("ok", value)
    except Exception as error:
        traceback.print_exc()
        sys.stderr.flush()
        return explain(error)


def is_out_of_memory(text: str) -> bool:
    return bool(_OUT_OF_MEMORY.search(text))


def explain(error: BaseException) -> Response:
    text = " ".join(str(error).split())
    if isinstance(error, SteptimeError):
        return Response("error", text)
    cause: BaseException | None = error
    # torch.compile wraps what a kernel raised.
    while cause:
        said = " ".join(str(cause).split())
        if isinstance(cause, MemoryError) or is_out_of_memory(said):
            return Response("oom", said[:_MAX_MESSAGE] or "out of memory")
        cause = cause.__cause__ or cause.__context__
    return Response("error", f"{type(error).__name__}: {text[:_MAX_MESSAGE]} (STEPTIME_DEBUG=1 shows the traceback)")


def _join(ranks: int, seat: Seat) -> None:
    import torch
    import torch.distributed as dist

    backend = "gloo"
    if torch_device() == "cuda":
        torch.cuda.set_device(seat.local_rank)
        backend = "cpu:gloo,cuda:nccl"
    else:
        torch.set_num_threads(max(1, torch.get_num_threads() // seat.siblings))
    if seat.siblings == ranks:
        # Left to itself, gloo listens on whatever address the hostname has, or fails when it has none.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group(backend, store=seat.store(), rank=seat.rank, world_size=ranks)


def probe() -> Hardware:
    """The device at hand, once it has been shown to work after a fork."""
    import torch

    if torch_device() == "cuda":
        # Under torchrun, every rank would otherwise open the first GPU.
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    torch.ones(1, device=torch_device())
    synchronize()
    return hardware_at_hand()
