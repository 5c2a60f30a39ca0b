"""Sends a load through a deployment's replicas, one event at a time."""

from collections.abc import Sequence
from heapq import heappop, heappush
from itertools import repeat
from math import gcd, inf
from typing import NamedTuple

import numpy as np

from steptime.serving.load import Counts, Load, Times
from steptime.serving.request import LiveRequest
from steptime.serving.scheduler import Pool, Scheduler


class Deployment(NamedTuple):
    main: Pool
    #: Replicas that only prefill, in which case the main ones only decode.
    prefill: Pool | None = None

    @property
    def pools(self) -> tuple[Pool, ...]:
        return (self.main, self.prefill) if self.prefill else (self.main,)

    def equal_parts(self, clients: int = 0) -> int:
        """How many copies of a smaller deployment this is, each with as many of the clients."""
        return gcd(clients, *(pool.replicas for pool in self.pools))

    def part(self, parts: int) -> "Deployment":
        return Deployment(*(pool._replace(replicas=pool.replicas // parts) for pool in self.pools))


class Simulation(NamedTuple):
    """Arrays have a value for each request."""

    arrival_us: Times
    first_token_us: Times
    finish_us: Times
    new_tokens: Counts
    #: With the hits that named blocks turned out to have.
    cached: Counts
    #: For each of the deployment's pools.
    schedulers: Sequence[Sequence[Scheduler]]


def simulate(deployment: Deployment, load: Load) -> Simulation:
    """Replicas take requests in turn, but a closed loop's client keeps to the replica that decodes for it."""
    requests = _requests(load)
    main, prefill = deployment
    decoders = [Scheduler(main, "decode" if prefill else "both") for _ in range(main.replicas)]
    prefillers = [Scheduler(prefill, "prefill") for _ in range(prefill.replicas)] if prefill else []
    schedulers = decoders + prefillers
    # An entry is stale once its scheduler's time has moved.
    events: list[tuple[float, int]] = []

    def submit(place: int, request: LiveRequest, now_us: float) -> None:
        scheduler = schedulers[place]
        before_us = scheduler.until_us
        scheduler.submit(request, now_us)
        if scheduler.until_us != before_us:
            heappush(events, (scheduler.until_us, place))

    def send(request: LiveRequest, client: int, now_us: float) -> None:
        request.client, request.arrival_us = client, now_us
        place = len(decoders) + request.number % len(prefillers) if prefillers else client % len(decoders)
        submit(place, request, now_us)

    arrivals = [0.0] * min(load.clients, len(requests)) if load.arrival_us is None else load.arrival_us.tolist()
    later = iter(requests[len(arrivals) :])
    arrivals.append(inf)
    sent = 0
    while events or arrivals[sent] < inf:
        if not events or arrivals[sent] <= events[0][0]:
            send(requests[sent], sent, arrivals[sent])
            sent += 1
            continue
        now_us, place = heappop(events)
        scheduler = schedulers[place]
        if scheduler.until_us != now_us:
            continue
        done = scheduler.advance()
        if scheduler.until_us < inf:
            heappush(events, (scheduler.until_us, place))
        for request in done:
            if place >= len(decoders):
                # The client gets its first token from the replica that decodes, once that has taken it in.
                request.generated = 0
                submit(request.client % len(decoders), request, now_us)
            elif following := next(later, None):
                send(following, request.client, now_us)

    times = np.array([(one.arrival_us, one.first_token_us, one.finish_us) for one in requests], dtype=float).T
    cached = np.array([request.cached for request in requests]) if load.blocks else load.cached
    return Simulation(
        times[0], times[1], times[2], load.new_tokens, cached, [decoders, prefillers][: len(deployment.pools)]
    )


def _requests(load: Load) -> list[LiveRequest]:
    sizes = (load.prompt.tolist(), load.new_tokens.tolist(), load.cached.tolist())
    return list(map(LiveRequest, range(len(load.prompt)), *sizes, load.blocks or repeat(())))
