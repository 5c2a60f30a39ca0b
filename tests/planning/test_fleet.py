import shlex
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

import steptime
from steptime import Serve, SteptimeError
from steptime.planning.serving.trials import _first_true

CHAT = Serve(model="llama-3.1-8b", prompt=2000, new_tokens=100)
PRICES = {"l40s": 0.9, "h100-sxm": 2.5}
PLAIN = {"quantization": "none", "prefill_replicas": 0}


@pytest.fixture(scope="module")
def found():
    return steptime.plan(CHAT, rate=30, max_ttft_p99="600ms", max_tpot="25ms", price=PRICES, gpus=[1, 2])


def meets_limits(result):
    return result.ttft_p99_ms <= 600 and result.tpot_ms <= 25


@given(st.integers(1, 40), st.integers(0, 40), st.integers(0, 45))
def test_the_first_count_that_passes_is_found_from_any_guess(size, first, guess):
    assert _first_true(lambda place: place >= first, size, guess) == min(first, size)


def test_every_choice_is_its_own_prediction_and_meets_the_limits(found):
    for choice in found.choices:
        again = steptime.predict(choice.case)
        assert (choice.ttft_p99_ms, choice.tpot_ms) == (again.ttft_p99_ms, again.tpot_ms)
        assert meets_limits(choice)
        assert choice.cost == pytest.approx(choice.case.total_gpus * PRICES[choice.case.device])
        assert choice.cost_per_million_tokens == pytest.approx(1e6 * choice.cost / (3600 * 30 * 100))


def test_no_cheaper_plain_fleet_at_the_checkpoints_precision_meets_the_limits(found):
    own = found.own_precision
    assert own.case.quantization == "none" != found.best.case.quantization
    assert own in found.choices
    for (device, price), gpus in product(PRICES.items(), (1, 2)):
        if replicas := int((own.cost - 1e-6) / (gpus * price)):
            assert not meets_limits(
                steptime.predict(CHAT.replace(device=device, gpus=gpus, replicas=replicas, rate=30))
            )


def test_the_commands_start_the_winner_and_send_its_load(found):
    launch, measure = map(shlex.split, found.commands)
    assert launch[:3] == ["vllm", "serve", "meta-llama/Llama-3.1-8B"]
    assert measure[:4] == ["steptime", "measure", "serve", "llama-3.1-8b"]
    flags = {name[2:].replace("-", "_"): value for name, value in zip(measure[6::2], measure[7::2], strict=True)}
    assert Serve(model=measure[3], **flags).effective() == found.best.case.effective()


def test_a_trace_and_its_launch_line_on_a_small_card(cli, tmp_path):
    rows = "".join(f"{number / 20},{500 + 37 * (number % 9)},40\n" for number in range(200))
    (tmp_path / "day.csv").write_text(f"arrival_s,prompt,new_tokens\n{rows}")
    command = "plan serve llama-3.1-8b --device l4 --gpus 1 --quantization none --max-tpot-p99 150ms"
    outcome = cli(command, "--trace", str(tmp_path / "day.csv"))
    assert outcome.status == 0
    for words in ("replicas of 1 x l4", "an hour", "A million new tokens", "p99 TPOT", "--max-model-len", "--trace"):
        assert words in " ".join(outcome.out.split())


def test_closed_loops_get_a_plan_each():
    plan = steptime.plan(CHAT, concurrency=[4, 200], max_tpot="20ms", device="h100-sxm", gpus=1, **PLAIN)
    few, many = (each.best for each in plan.workloads)
    assert few.case.replicas == 1 < many.case.replicas
    assert many.tpot_ms <= 20


def test_a_tight_tpot_under_long_prompts_is_met_by_disaggregation():
    load = {"rate": 20, "prompt": 8000, "max_tpot_p99": "9ms", "device": "h100-sxm", "gpus": 1, "quantization": "none"}
    plan = steptime.plan(CHAT, **load)
    assert plan.best.case.prefill_replicas
    assert plan.best.cost < steptime.plan(CHAT, prefill_replicas=0, **load).best.cost
    assert len(plan.commands) == 3


def test_a_layout_that_is_given_is_kept():
    fields = {"tensor_parallel": 2, "pipeline_parallel": 2, "replicas": [3, 5], "max_batch": 16}
    case = steptime.plan(CHAT, rate=2, device="l40s", **fields, **PLAIN).best.case
    assert (case.gpus, case.tensor_parallel, case.replicas, case.max_batch) == (4, 2, 3, 16)


def test_what_cannot_be_met_is_named(cli):
    small = "plan serve llama-3.1-8b --device l4 --gpus 1 --quantization none --rate 5"
    assert "Nothing meets the p99 TTFT limit of 1 ms" in cli(f"{small} --max-ttft-p99 1ms").out
    assert "Nothing meets the budget" in cli(f"{small} --budget 0.1").out
    assert "Nothing fits in memory" in cli(small.replace("8b", "70b")).out
    assert "keeps up" in cli(f"{small}00 --replicas 1").err
    with pytest.raises(SteptimeError, match="give --rate, --concurrency or --trace"):
        steptime.plan(CHAT)
    with pytest.raises(SteptimeError, match="max_ttft_p99 does not apply"):
        steptime.plan(steptime.Generate(model="llama-3.1-8b"), max_ttft_p99="1s")


def test_a_fleet_keeps_a_tenth_spare_even_where_no_queue_would_form():
    load = {"model": "qwen3-32b", "new_tokens": 500, "device": "h100-sxm", "gpus": 1, "quantization": "fp8"}
    one_replica = steptime.predict(CHAT.replace(**load, rate=100)).metrics["max_requests_per_s"]
    busy = CHAT.replace(**load, rate=0.94 * 8 * one_replica, prefill_replicas=0)
    assert steptime.plan(busy).best.case.replicas == 9
    with pytest.raises(SteptimeError, match="no fleet of 8 replicas keeps up"):
        steptime.plan(busy, replicas=8)


def test_of_equally_dear_fleets_the_closest_is_one_that_is_fast_enough():
    load = Serve(model="mistral-small-24b", rate=10)
    free, capped = (steptime.plan(load, max_tpot="50ms", price="l40s:1", budget=budget) for budget in (None, 1))
    assert capped.closest.cost == free.best.cost
    assert capped.closest.tpot_ms <= 50


def test_a_fleets_headroom_is_called_its_caches(cli):
    table = cli("plan serve llama-3.1-8b --device l40s --gpus 1 --rate 1 --format markdown").out
    assert "cache free" in table
    assert "memory free" not in table
