import shlex
from itertools import product

import pytest

import steptime
from steptime import Generate, Serve
from steptime.api.predict import predict_cases

PRICES = {"l4": 0.8, "l40s": 0.9, "h100-sxm": 2.5}
CHAT = Generate(model="llama-3.1-8b", prompt=2000, new_tokens=200)
GRID = {"gpus": [1, 2], "batch": [1, 8, 32, 256], "quantization": ["none", "int4"], "price": PRICES}


def test_without_a_rate_the_frontier_is_that_of_exhaustive_prediction():
    grid = product(PRICES, GRID["gpus"], GRID["batch"], GRID["quantization"])
    cases = [CHAT.replace(device=d, price=PRICES[d], gpus=g, batch=b, quantization=q) for d, g, b, q in grid]
    allowed = {
        (result.cost * 1e6 / (result.case.batch * CHAT.new_tokens), result.total_ms)
        for result in predict_cases(cases)
        if result.fits and result.max_concurrency >= result.case.batch and result.ttft_ms <= 1500
    }
    expected = sorted(a for a in allowed if not any(b != a and b[0] <= a[0] and b[1] <= a[1] for b in allowed))
    choices = steptime.plan(CHAT, max_ttft="1.5s", **GRID).choices
    assert len(expected) > 2
    assert [(pytest.approx(choice.cost), pytest.approx(choice.total_ms)) for choice in choices] == expected


def test_replicas_cover_prefill_and_decode_within_the_limits(cli):
    flags = "--prompt 2000 --new-tokens 500 --rate 20 --max-ttft 1s --max-tpot 40ms --price l40s:0.9+h100-sxm:2.5"
    rows = cli(f"plan generate qwen3-32b {flags} --format json").json
    assert [row["cost"] for row in rows] == sorted(row["cost"] for row in rows) != []
    for row in rows:
        case = Generate(**{name: row[name] for name in Generate.model_fields if name in row})
        batch = steptime.predict(case)
        fleet = {name: row[name] for name in Serve.model_fields if name in row and name != "kind"}
        assert steptime.predict(Serve(**fleet)).tpot_ms == pytest.approx(row["tpot_ms"], rel=0.02)
        assert row["tpot_ms"] <= 40
        assert steptime.predict(case.replace(batch=1)).ttft_ms < row["ttft_ms"] <= 1000
        assert row["cost"] == pytest.approx(row["replicas"] * case.gpus * case.price)
        assert case.batch <= batch.max_concurrency


def test_a_latency_that_no_set_up_reaches_is_named(cli):
    found = steptime.plan(CHAT, rate=5, max_ttft="10s", max_tpot="0.1ms", **GRID)
    assert (found.binding, found.closest.case.device) == (("tpot_ms",), "h100-sxm")
    outcome = cli("plan generate llama-3.1-8b --device l4 --rate 5 --max-ttft 1ms")
    assert "Nothing meets the TTFT limit of 1 ms" in outcome.out


def test_a_batch_that_no_cache_holds_does_not_fit():
    found = steptime.plan(CHAT, batch=512, gpus=1, device="l4", quantization="none")
    assert found.binding == ("memory",)
    assert "of the 512 requests" in found.closest.message


def test_one_new_token_is_all_prefill():
    best = steptime.plan(CHAT.replace(new_tokens=1), rate=100, max_tpot="1ms", **GRID).best
    assert best.tpot_ms is None
    assert best.tags["prefill_share"] > 0.5


def test_a_server_is_confirmed_by_its_own_benchmark():
    found = steptime.plan(CHAT, rate=1, device="l40s", gpus=1, quantization="none")
    vllm, measure = map(shlex.split, found.commands)
    assert vllm[:5] == ["vllm", "bench", "latency", "--model", "meta-llama/Llama-3.1-8B"]
    assert vllm[vllm.index("--batch-size") + 1] == measure[measure.index("--batch") + 1] == str(found.best.case.batch)
    assert measure[measure.index("--engine") + 1] == "transformers"


def test_a_rate_needs_a_server(cli):
    outcome = cli("plan generate llama-3.1-8b --engine transformers --rate 5")
    assert outcome.status == 2
    assert "continuous batching" in outcome.err
