"""Load tests of a simulated deployment. Each simulates as few requests as its answer needs."""

from collections.abc import Callable
from math import ceil

import numpy as np

from steptime.serving.cluster import Deployment, Simulation, simulate
from steptime.serving.load import Load, RequestLengths, Times, arrivals_us, resample
from steptime.serving.outcome import Outcome, latencies, typical_steps
from steptime.spec.collector import collector_paused
from steptime.spec.errors import SteptimeError

REQUESTS_PER_CLIENT = 10
MOST_REQUESTS = 1_000_000
_MAX_REPLICAS = 10_000
_MAX_PROMPT_STEPS = 5_000_000
# A closed loop is simulated for this many requests or this many rounds of its clients, whichever is more.
_CLOSED_REQUESTS, _CLOSED_ROUNDS = 1000, 4
# An open loop is simulated for this many requests.
_OPEN_REQUESTS = 1000
# Near the server's limit it is simulated again, for ten times the running batch, within these bounds.
_MIN_BUSY_REQUESTS, _MAX_BUSY_REQUESTS = 4000, 40_000
# The steady state leaves out this share of the requests at each end.
_RAMP_SHARE = 0.1
# A single queue leaves someone waiting for the square of its utilisation, so this means about 70% of the limit.
_BUSY_BACKLOG_SHARE = 0.5

Draw = Callable[[int], Load]


def closed_loop(deployment: Deployment, lengths: RequestLengths, clients: int, requests: int | None = None) -> Outcome:
    """All clients start at once, and the run ends when the last request does."""
    requests = requests or REQUESTS_PER_CLIENT * clients
    clients = min(clients, requests)
    parts = deployment.equal_parts(clients)
    clients, own_requests = clients // parts, ceil(requests / parts)
    simulated = min(own_requests, max(_CLOSED_REQUESTS, _CLOSED_ROUNDS * clients))
    load = lengths.draw(_checked(simulated))._replace(clients=clients)
    run = _simulate(deployment.part(parts), load)
    weights, duration_us = np.ones(simulated), float(run.finish_us.max())
    if skipped := own_requests - simulated:
        # The requests that were skipped are like those between the first round and the last.
        weights[clients:-clients] += skipped / (simulated - 2 * clients)
        duration_us += 1e6 * skipped / _steady_rate(run, clients)
    return _outcome(run, load, weights, 1e6 * parts * own_requests / duration_us)._replace(requests=requests)


def open_loop(
    deployment: Deployment, lengths: RequestLengths, rate: float, requests: int | None = None, *, poisson: bool = True
) -> Outcome:
    """With no count of requests, the answer is the steady state, if there is one."""
    if requests:
        load = lengths.draw(_checked(requests))._replace(arrival_us=arrivals_us(rate, requests, poisson=poisson))
        return _replay(deployment, load, rate, lambda run: lengths.draw)
    parts = deployment.equal_parts()
    part = deployment.part(parts)

    def send(count: int) -> tuple[Simulation, Load]:
        load = lengths.draw(count)._replace(arrival_us=arrivals_us(rate, count, poisson=poisson, every=parts))
        return _simulate(part, load), load

    run, load = send(_OPEN_REQUESTS)
    limit = None
    if _may_be_overloaded(run):
        limit = max_requests_per_s(deployment, lengths.draw)
        # A batch that held half the run may have been growing still.
        batch = _peak_in_flight(run)
        count = 10 * (_max_running(part, load) if rate <= limit and 2 * batch > _OPEN_REQUESTS else batch)
        run, load = send(min(max(count, _MIN_BUSY_REQUESTS), _MAX_BUSY_REQUESTS))
    count = len(load.prompt)
    weights = np.ones(count)
    if limit is None or rate <= limit:
        ramp = round(_RAMP_SHARE * count)
        weights[:ramp] = weights[-ramp:] = 0
    outcome = _outcome(run, load, weights, min(rate, limit or rate))._replace(requests=count * parts)
    return _with_limit(outcome, rate, limit)


def replay(deployment: Deployment, trace: Load) -> Outcome:
    assert trace.arrival_us is not None
    span_us = float(trace.arrival_us[-1] - trace.arrival_us[0])
    rate = 1e6 * (_checked(len(trace.prompt)) - 1) / span_us if span_us else None
    return _replay(
        deployment, trace, rate, lambda run: lambda count: resample(trace._replace(cached=run.cached), count)
    )


def max_requests_per_s(deployment: Deployment, draw: Draw) -> float:
    """The throughput with requests always waiting, which is the highest rate whose queue does not grow for ever."""
    parts = deployment.equal_parts()
    part = deployment.part(parts)
    clients = min(ceil(1.25 * _max_running(part, draw(_OPEN_REQUESTS))) + 4, _MAX_BUSY_REQUESTS)
    load = draw(max(_CLOSED_REQUESTS, _CLOSED_ROUNDS * clients))._replace(clients=clients)
    return parts * _steady_rate(_simulate(part, load), clients)


def _replay(deployment: Deployment, load: Load, rate: float | None, draw_like: Callable[[Simulation], Draw]) -> Outcome:
    run = _simulate(deployment, load)
    duration_us = float(run.finish_us.max() - run.arrival_us.min())
    outcome = _outcome(run, load, np.ones(len(load.prompt)), 1e6 * len(load.prompt) / duration_us)
    if rate is None or not _may_be_overloaded(run):
        return outcome
    return _with_limit(outcome, rate, max_requests_per_s(deployment, draw_like(run)))


def _with_limit(outcome: Outcome, rate: float, limit: float | None) -> Outcome:
    if limit is None:
        return outcome
    return outcome._replace(metrics=outcome.metrics | {"max_requests_per_s": limit}, overloaded=rate > limit)


def _steady_rate(run: Simulation, clients: int) -> float:
    """Little's law, on the requests between a closed loop's first round and its last."""
    return float(1e6 * clients / (run.finish_us - run.arrival_us)[clients:-clients].mean())


def _max_running(deployment: Deployment, load: Load) -> int:
    tokens = float(load.prompt.mean() + load.new_tokens.mean() / 2)
    return ceil(
        deployment.main.replicas * min(deployment.main.policy.max_requests, deployment.main.kv.requests(tokens))
    )


def _peak_in_flight(run: Simulation) -> int:
    finished = np.searchsorted(np.sort(run.finish_us), run.arrival_us, side="right")
    return int((np.arange(1, len(finished) + 1) - finished).max())


def _may_be_overloaded(run: Simulation) -> bool:
    """A queue was there much of the time, or the run was too short for one to form."""
    backlog_us = max(scheduler.backlog_us for pool in run.schedulers for scheduler in pool)
    is_short = _peak_in_flight(run) > _RAMP_SHARE * len(run.arrival_us)
    return is_short or backlog_us > _BUSY_BACKLOG_SHARE * float(run.finish_us.max())


def _outcome(run: Simulation, load: Load, weights: Times, requests_per_s: float) -> Outcome:
    new_tokens = float(load.new_tokens.mean())
    preemptions = sum(scheduler.preemptions for pool in run.schedulers for scheduler in pool)
    return Outcome(
        metrics={"tokens_per_s": requests_per_s * new_tokens, "requests_per_s": requests_per_s}
        | latencies(run, weights),
        requests=len(weights),
        mean_prompt=float(load.prompt.mean()),
        mean_new_tokens=new_tokens,
        steps=typical_steps(run),
        preempted_share=preemptions / len(weights),
    )


def _checked(requests: int) -> int:
    if requests > MOST_REQUESTS:
        raise SteptimeError(
            f"that needs {requests:,} simulated requests, and the limit is {MOST_REQUESTS:,}; ask for fewer"
        )
    return requests


def _simulate(deployment: Deployment, load: Load) -> Simulation:
    if (replicas := sum(pool.replicas for pool in deployment.pools)) > _MAX_REPLICAS:
        raise SteptimeError(f"that needs {replicas:,} simulated replicas, and the limit is {_MAX_REPLICAS:,}")
    step_tokens = deployment.pools[-1].policy.max_tokens
    if (steps := float(load.prompt.sum(dtype=float)) / step_tokens) > _MAX_PROMPT_STEPS:
        raise SteptimeError(
            f"the prompts need {steps:,.0f} simulated steps of {step_tokens:,} tokens, and the limit is"
            f" {_MAX_PROMPT_STEPS:,}; raise max_batch_tokens or ask for fewer requests"
        )
    # Its many small records hold no cycles, and searching them for garbage would make long runs slower than linear.
    with collector_paused():
        return simulate(deployment, load)
