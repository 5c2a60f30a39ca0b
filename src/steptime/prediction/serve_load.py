"""The load that a serve case describes."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from steptime.serving import benchmark
from steptime.serving.cluster import Deployment
from steptime.serving.load import Load, RequestLengths
from steptime.serving.outcome import Outcome
from steptime.spec.errors import SteptimeError
from steptime.spec.paths import user_path
from steptime.spec.serve import Serve

_LEAST_RATE = 1e-6
_NEAR_LIMIT, _NOTABLE_PREEMPTIONS = 0.8, 0.05
_NOTABLE_CUT, _SAMPLED_LENGTHS = 0.02, 2000


class SentTrace(NamedTuple):
    load: Load
    #: On the rows that were left out.
    warnings: tuple[str, ...]


def trace_of(case: Serve) -> SentTrace:
    assert case.trace
    path = user_path(case.trace)
    try:
        status = path.stat()
    except (OSError, ValueError) as error:
        raise SteptimeError(f"cannot read the trace {path}: {getattr(error, 'strerror', error)}") from None
    return _read(path.resolve(), (status.st_ino, status.st_mtime_ns, status.st_size), case.requests, case.max_len)


@lru_cache(maxsize=4)
def _read(path: Path, _edition: tuple[int, ...], requests: int | None, max_len: int | None) -> SentTrace:
    from steptime.formats.request_traces import read_trace

    most = benchmark.MOST_REQUESTS
    load, empty_rows = read_trace(path, min(requests or most + 1, most + 1))
    if (count := len(load.prompt)) > most:
        raise SteptimeError(f"{path} has over {most:,} requests; give requests to take only its first ones")
    warnings = (
        [f"{empty_rows:,} rows of the trace have no prompt or no answer, and are left out."] if empty_rows else []
    )
    if requests and count < requests:
        warnings.append(f"The trace has only {count:,} of the {requests:,} requests asked for.")
    if max_len and len(held := np.flatnonzero(load.prompt + load.new_tokens <= max_len)) < count:
        if not len(held):
            raise SteptimeError(f"every request of {path} is longer than max_len {max_len}; raise it")
        warnings.append(f"The server refuses {count - len(held):,} of the {count:,} requests, which exceed max_len.")
        load = load.take(held)
    return SentTrace(load, tuple(warnings))


def longest_request(case: Serve) -> int:
    """The tokens that the server must be able to hold for one request."""
    if case.trace:
        load = trace_of(case).load
        return case.max_len or int((load.prompt + load.new_tokens).max())
    return case.max_len or case.prompt + case.new_tokens


def offered_rate(case: Serve) -> float:
    """Requests a second. A closed loop sends as many as the server takes, and so does a burst."""
    if not case.trace:
        return case.rate or np.inf
    arrival_us = trace_of(case).load.arrival_us
    assert arrival_us is not None
    return 1e6 * len(arrival_us) / span_us if (span_us := float(np.ptp(arrival_us))) else np.inf


def run_load(case: Serve, deployment: Deployment, context: int | None, speedup: float = 1) -> Outcome:
    """`speedup` sends an open loop's requests that many times as fast."""
    if case.trace:
        load = trace_of(case).load
        assert load.arrival_us is not None
        return benchmark.replay(deployment, load._replace(arrival_us=load.arrival_us / speedup))
    lengths = lengths_of(case, context)
    if not case.rate:
        return benchmark.closed_loop(deployment, lengths, case.concurrency or 1, case.requests)
    if case.rate < _LEAST_RATE:
        raise SteptimeError(f"rate {case.rate:g} is below the limit of {_LEAST_RATE:g} requests a second")
    poisson = case.arrivals == "poisson"
    return benchmark.open_loop(deployment, lengths, case.rate * speedup, case.requests, poisson=poisson)


def lengths_of(case: Serve, context: int | None) -> RequestLengths:
    longest = case.max_len or (context if context and context >= case.prompt + case.new_tokens else None)
    return RequestLengths(
        case.prompt, case.new_tokens, case.prompt_std, case.new_tokens_std, case.prefix_tokens, longest
    )


def load_assumptions(case: Serve, outcome: Outcome) -> Iterator[str]:
    if case.trace:
        yield (
            f"The trace has {outcome.requests:,} requests, with {outcome.mean_prompt:,.0f} prompt and"
            f" {outcome.mean_new_tokens:,.0f} new tokens on average."
        )
    elif case.rate and not case.requests and not outcome.overloaded:
        yield "Figures are for the steady state."
    elif not case.rate:
        clients = (
            f"{case.concurrency:,} clients start at once and send"
            if (case.concurrency or 1) > 1
            else "One client sends"
        )
        yield f"{clients} {outcome.requests:,} requests in all."


def load_warnings(case: Serve, outcome: Outcome, context: int | None) -> Iterator[str]:
    if case.trace:
        yield from trace_of(case).warnings
    elif case.prompt_std or case.new_tokens_std:
        yield from _cut_warning(lengths_of(case, context), min(outcome.requests, _SAMPLED_LENGTHS))
    if outcome.overloaded:
        offered = "the trace's mean rate" if case.trace else f"the {case.rate:g} offered"
        yield (
            f"Overloaded: the server can hold {outcome.metrics['max_requests_per_s']:.3g} requests a second, less than"
            f" {offered}. Its queue grows for as long as the load lasts; these times are for"
            f" {outcome.requests:,} requests."
        )
    elif case.rate and case.rate > _NEAR_LIMIT * outcome.metrics.get("max_requests_per_s", np.inf):
        yield (
            f"This is close to the {outcome.metrics['max_requests_per_s']:.3g} requests a second that the server can"
            " hold. If it is a little slower than predicted, waits will be far longer than their intervals."
        )
    if outcome.preempted_share > _NOTABLE_PREEMPTIONS:
        yield (
            f"The KV cache fills, and requests are preempted {100 * outcome.preempted_share:.0f} times for each 100"
            " sent. A lower max_batch, or kv_dtype fp8, avoids that."
        )


def _cut_warning(lengths: RequestLengths, requests: int) -> Iterator[str]:
    sent, asked = lengths.draw(requests), lengths._replace(longest=None).draw(requests)
    prompt, new_tokens = sent.prompt.mean(), sent.new_tokens.mean()
    if min(prompt / asked.prompt.mean(), new_tokens / asked.new_tokens.mean()) < 1 - _NOTABLE_CUT:
        cut_share = np.mean(asked.prompt + asked.new_tokens > sent.prompt + sent.new_tokens)
        yield (
            f"The spread takes {cut_share:.0%} of the requests past {lengths.longest:,} tokens, where they are cut. So"
            f" these figures are for about {prompt:,.0f} tokens in and {new_tokens:,.0f} out, which is less than asked."
        )
