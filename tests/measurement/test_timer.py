import itertools
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from steptime import Generate, SteptimeError
from steptime.measurement.summary import generation_result
from steptime.measurement.timer import Rule, collect, time_calls, time_generation
from steptime.spec.samples import summarise


class Machine:
    """A clock, and a device whose queued work takes time only when it is waited for."""

    def __init__(self):
        self.now = self.queued = 0.0

    def clock(self):
        return self.now

    def spend(self, seconds):
        self.now += seconds

    def queue(self, seconds):
        self.queued += seconds

    def sync(self):
        self.now, self.queued = self.now + self.queued, 0.0

    def time(self, durations, rule=Rule(), **options):  # noqa: B008
        durations = iter(durations)
        return time_calls(lambda: self.queue(next(durations)), rule, sync=self.sync, clock=self.clock, **options)


@pytest.fixture
def machine():
    return Machine()


@pytest.mark.parametrize("settling_s", [0.05, 0.3, 1.0])
def test_warms_up_until_a_cold_device_settles(machine, settling_s):
    cooling = (8.79e-3 + 2.44e-3 * math.exp(-machine.now / settling_s) for _ in itertools.count())
    assert machine.time(cooling).median == pytest.approx(8.79e-3, rel=0.05)


def test_a_step_down_after_warm_up_is_not_sampled(machine):
    timing = machine.time(0.012 if machine.now < 0.45 else 0.009 for _ in itertools.count())
    assert max(timing.seconds) == pytest.approx(0.009)


def test_work_between_samples_is_not_timed(machine):
    timing = machine.time(itertools.repeat(0.001), before=lambda: machine.queue(0.05), watch=lambda: machine.spend(0.1))
    assert timing.seconds == pytest.approx([0.001] * len(timing.seconds))


def test_waits_for_the_device(machine):
    def launch():
        machine.spend(1e-5)
        machine.queue(0.02)

    assert time_calls(launch, sync=machine.sync, clock=machine.clock).median == pytest.approx(0.02001)


def test_compile_time_is_kept_apart_and_uses_no_budget(machine):
    timing = machine.time(itertools.chain([60.01, 1.01], itertools.repeat(0.01)))
    assert max(timing.seconds) == pytest.approx(0.01)
    assert timing.startup_s == pytest.approx(61)
    assert len(timing.seconds) >= 50


def test_samples_longer_when_noisy_and_stops_at_the_budget():
    def run(noise):
        machine, draw = Machine(), random.Random(0)
        return machine.time(0.05 * draw.lognormvariate(0, noise) for _ in itertools.count()), machine.now

    (quiet, quiet_s), (noisy, noisy_s) = run(0.002), run(0.5)
    assert len(quiet.seconds) < 20 < len(noisy.seconds)
    assert quiet_s < 1.5
    assert 8 <= noisy_s < 10.5
    assert not quiet.warnings
    assert "Noisy" in noisy.warnings[0]


def test_a_slow_step_still_gets_three_samples(machine):
    timing = machine.time(itertools.repeat(30.0))
    assert (len(timing.warmup), len(timing.seconds)) == (2, 3)


def test_endless_drift_ends_with_a_warning(machine):
    timing = machine.time(0.01 * (1 + machine.now) for _ in itertools.count())
    assert machine.now < 11
    assert "drifting" in timing.warnings[0]


def test_rare_stalls_do_not_move_the_median(machine):
    assert machine.time(itertools.cycle([0.01] * 9 + [0.2])).median == pytest.approx(0.01)


def test_ranks_stop_together():
    decisions = []
    first, second = Machine(), Machine()
    lead = first.time(itertools.repeat(0.01), agree=lambda stop: decisions.append(stop) or stop)
    other = second.time(itertools.repeat(3.0), agree=lambda _: decisions.pop(0))
    assert (len(other.warmup), len(other.laps), decisions) == (len(lead.warmup), len(lead.laps), [])


@pytest.mark.parametrize("sample", [0.0, -1.0, math.nan, math.inf, (2.0, -0.5), (1.0, math.nan)])
def test_refuses_an_impossible_time(sample):
    with pytest.raises(SteptimeError, match="impossible time"):
        collect(lambda: sample)


def test_deviation_of_long_samples_is_exact():
    assert summarise("time_us", [12e9 - 1, 12e9, 12e9 + 1])["time_us_std"] == 1


@given(st.lists(st.floats(1e-9, 1e12), min_size=1, max_size=30))
def test_a_summary_lies_within_its_samples(values):
    summary = summarise("step_ms", values)
    assert summary["step_ms_min"] <= summary["step_ms"] <= summary["step_ms_max"]
    assert summary.get("step_ms_std", 0) <= max(values) - min(values)


def generate(machine, case, announcements=1):
    def run(first_token):
        machine.queue(0.1)
        for _ in range(announcements):
            first_token()
        machine.queue(0.02 * (case.new_tokens - 1))

    return generation_result(case, time_generation(run, sync=machine.sync, clock=machine.clock))


@pytest.mark.parametrize("new_tokens", [2, 3, 50])
def test_the_first_token_belongs_to_prefill_and_rates_count_tokens_not_steps(machine, new_tokens):
    result = generate(machine, Generate(model="gpt2", batch=64, new_tokens=new_tokens))
    assert (result.ttft_ms, result.tpot_ms, result.tokens_per_s) == pytest.approx((100, 20, 64 / 0.02))
    assert result.total_ms == pytest.approx(100 + 20 * (new_tokens - 1))


def test_one_token_has_no_decode_rate(machine):
    result = generate(machine, Generate(model="gpt2", new_tokens=1))
    assert (result.ttft_ms, result.tpot_ms, result.tokens_per_s) == (pytest.approx(100), None, None)


@pytest.mark.parametrize("announcements", [0, 2])
def test_a_missing_or_repeated_first_token_is_refused(machine, announcements):
    with pytest.raises(SteptimeError, match="first token"):
        generate(machine, Generate(model="gpt2"), announcements)
