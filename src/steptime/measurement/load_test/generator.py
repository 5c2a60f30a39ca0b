"""Sends a load to a server, and watches whether this process keeps up."""

import asyncio
import gc
import sys
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from time import perf_counter, thread_time
from typing import Any, NamedTuple, TypeVar

from steptime.measurement.load_test.endpoint import Endpoint
from steptime.measurement.load_test.prompts import PromptWriter, Tokenizing
from steptime.measurement.load_test.stream import TimedRequest, open_session
from steptime.serving.load import Load

Value = TypeVar("Value")

_TICK_S = 0.01
# The event loop's timers round up to a whole millisecond.
_TIMER_S = 1e-3
_OPEN_FILES = 2**16


class LoadRun(NamedTuple):
    #: In the load's order.
    requests: list[TimedRequest]
    duration_s: float
    #: How late each tick of a timer woke, beyond its rounding. An event from the server waits as long to be timed.
    lags_s: list[float]
    #: Of one core.
    cpu_share: float
    #: How long after its time each request of an open loop was started.
    late_s: list[float]


def run_to_end(work: Coroutine[Any, Any, Value]) -> Value:
    """Also in a notebook, whose thread already runs an event loop."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return asyncio.run(work)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, work).result()


async def generate(endpoint: Endpoint, load: Load, timeout_s: float) -> LoadRun:
    writer = PromptWriter(endpoint.tokenizing or Tokenizing())
    requests: dict[int, TimedRequest] = {}
    numbers = iter(range(len(load.prompt)))
    lags_s: list[float] = []
    late_s: list[float] = []
    _allow_many_sockets()

    async def request(number: int) -> None:
        blocks = load.blocks[number] if load.blocks else ()
        prompt = writer.write(int(load.prompt[number]), int(load.cached[number]), blocks)
        requests[number] = await endpoint.complete(session, prompt, int(load.new_tokens[number]))

    async def client() -> None:
        for number in numbers:
            await request(number)

    async with open_session(endpoint.address, timeout_s) as session:
        if prefix := int(load.cached.max()):
            await endpoint.complete(session, writer.write(prefix + 1, prefix), 1)
        with _old_objects_frozen():
            watch = asyncio.create_task(_watch_lag(lags_s))
            start_s, start_cpu_s = perf_counter(), thread_time()
            async with asyncio.TaskGroup() as tasks:
                for _ in range(load.clients):
                    tasks.create_task(client())
                    # The first clients' answers are timed while the later ones connect.
                    await asyncio.sleep(0)
                for number, arrival_us in enumerate(() if load.arrival_us is None else load.arrival_us.tolist()):
                    due_s = start_s + arrival_us / 1e6
                    await asyncio.sleep(due_s - perf_counter())
                    late_s.append(perf_counter() - due_s)
                    tasks.create_task(request(number))
            duration_s = perf_counter() - start_s
            watch.cancel()
    ordered = [requests[number] for number in sorted(requests)]
    return LoadRun(ordered, duration_s, lags_s, (thread_time() - start_cpu_s) / duration_s, late_s)


async def _watch_lag(lags_s: list[float]) -> None:
    while True:
        due_s = perf_counter() + _TICK_S
        await asyncio.sleep(_TICK_S)
        lags_s.append(max(perf_counter() - due_s - _TIMER_S, 0))


@contextmanager
def _old_objects_frozen() -> Iterator[None]:
    """A full garbage collection walks every object of every library, which stops all streams for tens of ms."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _allow_many_sockets() -> None:
    """The usual soft limit is 1,024 open files, and 256 on macOS."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        if soft != resource.RLIM_INFINITY and soft < wanted:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
