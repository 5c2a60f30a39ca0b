"""What a fleet is asked to serve, in the few figures that estimates need, and as short samples for one replica."""

from dataclasses import dataclass

import numpy as np

from steptime.prediction.serve_load import lengths_of, trace_of
from steptime.serving.kv_cache import BLOCK_TOKENS
from steptime.serving.load import Counts, Load, RequestLengths, arrivals_us
from steptime.spec.errors import SteptimeError
from steptime.spec.serve import Serve

_DRAWN_REQUESTS = 1000
# A sample is this many stretches of this many requests, spread over a trace.
_STRETCHES, _STRETCH_REQUESTS = 4, 75


@dataclass(frozen=True)
class Demand:
    #: A trace, or lengths drawn as the case describes them.
    load: Load
    #: What those lengths were drawn from. None for a trace.
    lengths: RequestLengths | None
    #: Requests a second on average. None for a closed loop, or a trace whose requests all come at once.
    rate: float | None
    #: Requests that are open at once, where there is no rate.
    clients: int
    is_poisson: bool
    #: Means. A prompt's own tokens are those that a cache with no limit would not hold.
    prompt: float
    own_tokens: float
    new_tokens: float
    own_tokens_p99: float

    def sample(self, replicas: int) -> Load | None:
        """A little of what one of `replicas` is sent. It starts idle, so it flatters the replica. None with no rate."""
        if not self.rate:
            return None
        count = _STRETCHES * _STRETCH_REQUESTS
        if self.load.arrival_us is None:
            times_us = arrivals_us(self.rate, count, poisson=self.is_poisson, every=replicas)
            return self.load.take(np.arange(count))._replace(arrival_us=times_us)
        own = np.arange(0, len(self.load.prompt), replicas)
        if len(own) <= count:
            return self.load.take(own)
        starts = np.linspace(0, len(own) - _STRETCH_REQUESTS, _STRETCHES).astype(int)
        places = (starts[:, None] + np.arange(_STRETCH_REQUESTS)).ravel()
        gaps_us = np.diff(self.load.arrival_us[own], prepend=0)[places]
        return self.load.take(own[places])._replace(arrival_us=np.cumsum(gaps_us))


def demand_of(case: Serve) -> Demand:
    if case.trace:
        load, lengths = trace_of(case).load, None
        assert load.arrival_us is not None
        clients, span_us = len(load.prompt), float(np.ptp(load.arrival_us))
        rate = 1e6 * (clients - 1) / span_us if span_us else None
    elif case.rate or case.concurrency:
        lengths = lengths_of(case, context=None)
        load, rate, clients = lengths.draw(_DRAWN_REQUESTS), case.rate, case.concurrency or 0
    else:
        raise SteptimeError("a server is planned for a load; give --rate, --concurrency or --trace")
    own = np.maximum(load.prompt - _best_hits(load), 1)
    return Demand(
        load=load,
        lengths=lengths,
        rate=rate,
        clients=clients,
        is_poisson=case.arrivals == "poisson",
        prompt=float(load.prompt.mean()),
        own_tokens=float(own.mean()),
        new_tokens=float(load.new_tokens.mean()),
        own_tokens_p99=float(np.percentile(own, 99)),
    )


def _best_hits(load: Load) -> Counts:
    if not load.blocks:
        return load.cached
    seen: set[int] = set()
    hits = []
    for names in load.blocks:
        hits.append(BLOCK_TOKENS * sum(1 for name in names if name in seen))
        seen.update(names)
    most: Counts = np.maximum(hits, load.cached)
    return most
