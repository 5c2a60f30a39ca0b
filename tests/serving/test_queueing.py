"""The simulator against queueing theory, where that is exact."""

import numpy as np
import pytest
from toy_server import LinearTimes, pool, server

from steptime import SteptimeError
from steptime.serving.benchmark import closed_loop, max_requests_per_s, open_loop, replay
from steptime.serving.cluster import Deployment, simulate
from steptime.serving.kv_cache import KvPool
from steptime.serving.load import RequestLengths, arrivals_us
from steptime.serving.outcome import latencies

BUSY = LinearTimes(5000, 20, 0.01, 30)
LENGTHS = RequestLengths(300, 80, 150, 40)


@pytest.mark.parametrize(
    "deployment",
    [server(BUSY), server(BUSY, KvPool(3000), mixes=False), Deployment(pool(BUSY, replicas=3), pool(BUSY, replicas=2))],
)
def test_littles_law(deployment):
    metrics = closed_loop(deployment, LENGTHS, clients=16, requests=20_000).metrics
    assert metrics["requests_per_s"] * metrics["total_ms"] / 1e3 == pytest.approx(16, rel=0.005)


def test_the_steps_hold_as_many_requests_as_littles_law_says():
    run = simulate(server(BUSY), LENGTHS.draw(500)._replace(arrival_us=arrivals_us(30, 500, poisson=True)))
    log = run.schedulers[0][0].log
    assert sum(work.time_us * work.step.decoding for work in log) == pytest.approx(
        (run.finish_us - run.first_token_us).sum()
    )
    assert sum(work.awaited_us for work in log) == pytest.approx((run.first_token_us - run.arrival_us).sum())


@pytest.mark.parametrize(("utilisation", "std"), [(0.3, 0), (0.7, 0), (0.5, 10)])
def test_one_request_at_a_time_waits_as_pollaczek_and_khinchine_say(utilisation, std):
    # Each token takes 1 ms, so this is M/G/1 with a mean service of 20 ms.
    outcome = open_loop(
        server(max_requests=1), RequestLengths(1, 20, new_tokens_std=std), 1e3 * utilisation / 20, 20_000
    )
    wait_ms = utilisation / (1 - utilisation) * 20 * (1 + (std / 20) ** 2) / 2
    assert outcome.metrics["total_ms"] - 20 == pytest.approx(wait_ms, rel=0.05)
    assert not outcome.overloaded


def test_evenly_spaced_requests_never_wait_below_the_limit():
    metrics = open_loop(server(max_requests=1), RequestLengths(1, 20), 49, poisson=False).metrics
    assert (metrics["total_p99_ms"], metrics["requests_per_s"]) == pytest.approx((20, 49))


@pytest.mark.parametrize("requests", [None, 1000])
@pytest.mark.parametrize(("max_requests", "replicas"), [(1, 1), (8, 3), (2000, 1)])
def test_an_overloaded_server_gives_the_rate_that_it_can_hold(max_requests, replicas, requests):
    deployment, limit = server(max_requests=max_requests, replicas=replicas), replicas * max_requests / 0.020
    above, below = (open_loop(deployment, RequestLengths(1, 20), share * limit, requests) for share in (1.03, 0.9))
    assert (above.overloaded, below.overloaded) == (True, False)
    assert above.metrics["max_requests_per_s"] == pytest.approx(limit, rel=0.03)


def test_prompts_alone_can_be_the_limit():
    deployment = server(LinearTimes(0, prompt_token_us=100), max_tokens=2048, max_requests=64)
    assert max_requests_per_s(deployment, RequestLengths(1000, 1, 300).draw) == pytest.approx(10, rel=0.03)


def test_a_trace_that_comes_too_fast_is_overloaded():
    trace = RequestLengths(1, 20).draw(200)._replace(arrival_us=np.arange(200) * 10_000.0)
    outcome = replay(server(max_requests=1), trace)
    assert outcome.overloaded
    assert (outcome.metrics["max_requests_per_s"], outcome.metrics["requests_per_s"]) == pytest.approx((50, 50))


def test_a_shortened_closed_loop_stands_for_the_whole():
    run = simulate(server(BUSY), LENGTHS.draw(5000)._replace(clients=50))
    whole, short = latencies(run, np.ones(5000)), closed_loop(server(BUSY), LENGTHS, 50, 5000).metrics
    assert short["requests_per_s"] == pytest.approx(5000 / run.finish_us.max() * 1e6, rel=0.01)
    for metric in ("ttft_ms", "tpot_ms", "ttft_p50_ms", "tpot_p99_ms"):
        assert short[metric] == pytest.approx(whole[metric], rel=0.05)
    assert whole["ttft_p99_ms"] == pytest.approx(np.percentile(run.first_token_us - run.arrival_us, 99) / 1e3)


def test_replicas_multiply_the_throughput_and_keep_the_latency():
    one, four = (closed_loop(server(BUSY, replicas=n), LENGTHS, 8 * n).metrics for n in (1, 4))
    assert (four["tokens_per_s"], four["tpot_ms"]) == pytest.approx((4 * one["tokens_per_s"], one["tpot_ms"]))


def test_lengths_have_the_mean_and_spread_asked_for():
    load = RequestLengths(1000, 200, 300, 150, prefix=400).draw(20_000)
    found = (load.prompt.mean(), load.prompt.std(), load.new_tokens.mean(), load.new_tokens.std())
    assert found == pytest.approx((1000, 300, 200, 150), rel=0.03)
    assert load.prompt.min() > 400


def test_too_much_work_is_refused():
    with pytest.raises(SteptimeError, match="the limit is 1,000,000"):
        closed_loop(server(), LENGTHS, 10**9)
    with pytest.raises(SteptimeError, match="raise max_batch_tokens"):
        closed_loop(server(max_tokens=1), RequestLengths(10**7, 1), 1)
