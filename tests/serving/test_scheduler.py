"""The scheduler against a plain version of itself, and against timelines worked out by hand."""

import random

import numpy as np
import pytest
from toy_server import LinearTimes, load_of, pool, server, step_by_step

from steptime.serving.cluster import Deployment, simulate
from steptime.serving.kv_cache import BLOCK_TOKENS, KvPool
from steptime.serving.load import RequestLengths, arrivals_us
from steptime.serving.steps import Intake


def random_setting(seed):
    pick = random.Random(seed).choice
    fed, gained = pick([(1, 1), (1, 1), (3, 2.25)])
    replica = pool(
        LinearTimes(1000.1, 13.7, 0.0713, 3.31, 0.00123),
        KvPool(size_bytes=pick([900, 2500, 10**6])),
        pick([Intake(1), Intake(2500.3, 170.7, 0.37)]),
        max_requests=pick([3, 16, 100]),
        max_tokens=pick([64, 300, 4096]),
        lanes=pick([1, 1, 3]),
        mixes=pick([True, False]),
        cuts_prompts=pick([True, False]),
        overlaps=pick([True, False]),
        reserved_share=pick([0, 0, 0.5, 1]),
        tokens_fed=fed,
        tokens_gained=gained,
    )
    load = RequestLengths(100, 60, pick([0, 60]), pick([0, 50])).draw(60)
    if pick([True, False]):
        return replica, load._replace(clients=pick([1, 7, 30]))
    return replica, load._replace(arrival_us=arrivals_us(pick([5, 50, 500]), 60, poisson=True))


@pytest.mark.parametrize("seed", range(80))
def test_skipping_steps_changes_no_request(seed):
    replica, load = random_setting(seed)
    run = simulate(Deployment(replica), load)
    np.testing.assert_allclose(run[:3], step_by_step(replica, load), rtol=1e-9)


def test_those_settings_preempt_and_skip():
    schedulers = [simulate(Deployment(one), load).schedulers[0][0] for one, load in map(random_setting, range(80))]
    assert sum(scheduler.preemptions > 0 for scheduler in schedulers) > 5
    assert all(max(work.steps for work in scheduler.log) > 1 for scheduler in schedulers)


def test_a_long_prompt_takes_a_step_for_each_chunk():
    run = simulate(server(LinearTimes(prompt_token_us=1), max_tokens=400), load_of([1000], [3], [0]))
    assert (run.first_token_us[0], run.finish_us[0]) == (3 * 1000 + 1000, 4000 + 2 * 1000)


@pytest.mark.parametrize(("overlaps", "first_token_us"), [(False, 4000), (True, 5000)])
def test_a_step_sees_only_what_arrived_before_it_was_scheduled(overlaps, first_token_us):
    run = simulate(server(overlaps=overlaps), load_of([10, 10], [50, 1], [0, 2500]))
    assert run.first_token_us[1] == first_token_us


@pytest.mark.parametrize(("mixes", "finish_us"), [(True, 10_000), (False, 11_000)])
def test_a_prompt_that_goes_first_costs_the_others_a_step(mixes, finish_us):
    assert simulate(server(mixes=mixes), load_of([10, 10], [10, 1], [0, 2500])).finish_us[0] == finish_us


def test_room_that_is_reserved_is_never_taken_back():
    load = load_of([100] * 4, [100] * 4, clients=4)
    cautious, eager = (simulate(server(kv=KvPool(500), reserved_share=share), load) for share in (1, 0))
    assert cautious.finish_us.tolist() == [100_000, 100_000, 200_000, 200_000]
    assert cautious.schedulers[0][0].preemptions == 0
    assert eager.first_token_us.tolist() == [1000] * 4
    assert eager.schedulers[0][0].preemptions > 0


def test_a_shared_prefix_is_not_prefilled_and_is_stored_once():
    kv = KvPool(4 * 120, page_tokens=1, shared_tokens=900)
    load = RequestLengths(1000, 10, prefix=900).draw(4)._replace(clients=4)
    assert simulate(server(LinearTimes(prompt_token_us=1), kv), load).first_token_us.tolist() == [1000 + 4 * 100] * 4


@pytest.mark.parametrize(("blocks_held", "hits"), [(100, [0, 0, 2]), (4, [0, 0, 1]), (3, [0, 0, 0])])
def test_named_blocks_hit_until_they_are_evicted_from_the_end(blocks_held, hits):
    blocks = [[1, 2, 3], [7, 8, 9], [1, 2, 4]]
    load = load_of([3 * BLOCK_TOKENS] * 3, [1] * 3, [0, 1e6, 2e6], blocks=blocks)
    run = simulate(server(kv=KvPool(blocks_held * BLOCK_TOKENS)), load)
    assert (run.cached // BLOCK_TOKENS).tolist() == hits


def test_a_disaggregated_request_waits_for_its_transfer_and_never_for_another_prompt():
    prefill = pool(LinearTimes(0, prompt_token_us=10))
    decode = pool(intake=Intake(latency_us=500, token_us=1), overlaps=False)
    run = simulate(Deployment(decode, prefill), load_of([1000, 1000], [101, 101], [0, 50_200]))
    assert run.first_token_us.tolist() == [10_000 + 1500, 62_500]
    assert (run.finish_us - run.first_token_us).tolist() == [100_000, 100_000]
