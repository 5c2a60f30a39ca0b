"""The requests that a case asks for. They have the lengths and arrivals that a prediction of it simulates."""

from math import ceil

import numpy as np

from steptime.formats.request_traces import read_trace
from steptime.serving.benchmark import MOST_REQUESTS, REQUESTS_PER_CLIENT
from steptime.serving.load import Load, RequestLengths, arrivals_us
from steptime.spec.errors import SteptimeError
from steptime.spec.paths import user_path
from steptime.spec.serve import Serve

_MAX_CLIENTS = 20_000
_MAX_PROMPT_TOKENS = 10**7
# A rate is kept up for this long, and for at least this many requests, unless the case counts them.
_RATE_SECONDS, _MIN_RATE_REQUESTS = 60, 20


def with_request_count(case: Serve) -> Serve:
    """A rate with no count means its steady state, which a real test cannot wait for."""
    if case.rate and not case.requests:
        return case.replace(requests=max(ceil(case.rate * _RATE_SECONDS), _MIN_RATE_REQUESTS))
    return case


def load_of(case: Serve) -> Load:
    """`case` has been through `with_request_count`."""
    clients = case.concurrency or 1
    requests = case.requests or REQUESTS_PER_CLIENT * clients
    _refuse_above("concurrency", clients, _MAX_CLIENTS)
    _refuse_above("requests", requests, MOST_REQUESTS)
    if case.trace:
        load = read_trace(user_path(case.trace), case.requests or MOST_REQUESTS).load
    else:
        load = RequestLengths(
            prompt=case.prompt,
            new_tokens=case.new_tokens,
            prompt_std=case.prompt_std,
            new_tokens_std=case.new_tokens_std,
            prefix=case.prefix_tokens,
            longest=case.max_len,
        ).draw(requests)
    _refuse_above("a prompt's tokens", int(np.max(load.prompt)), _MAX_PROMPT_TOKENS)
    if case.rate:
        return load._replace(arrival_us=arrivals_us(case.rate, requests, poisson=case.arrivals == "poisson"))
    return load if case.trace else load._replace(clients=min(clients, requests))


def _refuse_above(name: str, value: int, limit: int) -> None:
    if value > limit:
        raise SteptimeError(f"{name} would be {value:,}, and a load test's limit is {limit:,}")
