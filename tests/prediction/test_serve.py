"""`predict serve`, against `predict generate`, against arithmetic, and in how it moves with each field."""

import json
import re
import shlex
from math import log

import pytest

from steptime import Generate, Serve, SteptimeError, explain, predict, predict_cases, remedies
from steptime.graph.engines import server_engine
from steptime.prediction.job import prepare
from steptime.prediction.profile import load_profile
from steptime.prediction.serve import simulate_job
from steptime.prediction.serve_timeline import ServeTimeline, prepare_serve
from steptime.prediction.serve_times import stage_times_us
from steptime.serving.steps import StepShape
from steptime.spec.device import load_device

ENGINES = ("vllm", "sglang", "trtllm")
GIB = 2**30


def case(model="llama-3.1-8b", device="h100-sxm", **fields):
    return Serve(model=model, device=device, **{"prompt": 1000, "new_tokens": 100} | fields)


def serve(*model, **fields):
    return predict(case(*model, **fields))


def replay(tmp_path, rows, **fields):
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return predict(Serve(model="llama-3.1-8b", device="h100-sxm", trace=str(tmp_path / "trace.jsonl"), **fields))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("model", "gpus"), [("llama-3.1-8b", 1), ("deepseek-v3", 8), ("qwen3-next-80b-a3b", 2)])
def test_one_client_gets_what_a_batch_of_one_does(engine, model, gpus):
    fields = {"model": model, "device": "h200-sxm", "engine": engine, "gpus": gpus, "prompt": 3000, "new_tokens": 100}
    alone, batch = predict(Serve(**fields)), predict(Generate(**fields))
    assert alone.tpot_ms == pytest.approx(batch.tpot_ms, rel=0.02)
    # A served prompt must be tokenised too.
    assert batch.ttft_ms * 0.97 < alone.ttft_ms < batch.ttft_ms * 1.05 + 5
    assert (alone.kv_tokens, alone.fits) == (batch.kv_tokens, True)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"model": "gpt-oss-120b", "gpus": 2, "engine": "trtllm"},
        {"model": "deepseek-v3", "device": "b200", "data_parallel": 8, "expert_parallel": 8, "engine": "sglang"},
        {"gpus": 4, "pipeline_parallel": 2, "speculative_tokens": 2, "acceptance": 0.5, "engine_version": "0.11"},
    ],
)
def test_the_grids_give_each_step_its_own_time(fields):
    job = prepare(case(**fields, prompt=6000, requests=1))
    constants = load_profile().constants(job.device, None)
    simulated = simulate_job(job, constants)
    steps = [
        StepShape(1, 700),
        StepShape(77, 5000),
        StepShape(21, 1500, 1, 300, 300, 150),
        StepShape(0, 0, 2, 1900, 950, 3000),
    ]
    exact = stage_times_us(job, [simulated.groups[0].passes.stage(step) for step in steps], constants)
    # Between nodes, the grid smooths over the steps in a matmul's time that whole tiles make.
    assert list(map(simulated.deployment.main.times.mixed_us, steps)) == pytest.approx(exact, rel=0.08)


def test_the_metrics_agree_with_each_other():
    loaded = case(concurrency=32, replicas=2, price=3, prompt_std=200)
    result = predict(loaded)
    assert result.total_ms == pytest.approx(result.ttft_ms + 99 * result.tpot_ms)
    assert result.tokens_per_s == pytest.approx(100 * result.requests_per_s)
    assert result.requests_per_s * result.total_ms / 1e3 == pytest.approx(32, rel=0.05)
    assert result.cost_per_million_tokens == pytest.approx(2 * 3 / 3600 * 1e6 / result.tokens_per_s)
    assert result.ttft_p50_ms < result.ttft_p99_ms
    for metric in ("ttft_p99_ms", "tpot_ms", "requests_per_s", "cost_per_million_tokens"):
        low, high = result.interval(metric)
        assert low < result.metrics[metric] < high
    assert sum(part.time_us for part in explain(loaded).time) == pytest.approx(1e3 * result.total_ms)
    assert predict(loaded).metrics == result.metrics


@pytest.mark.parametrize("engine", ENGINES)
def test_more_clients_get_more_tokens_more_slowly(engine):
    results = predict_cases(case(engine=engine, concurrency=n, new_tokens_std=30) for n in (1, 8, 64))
    for metric in ("tokens_per_s", "tpot_ms", "ttft_p99_ms"):
        assert [result.metrics[metric] for result in results] == sorted(result.metrics[metric] for result in results)


def test_an_overloaded_server_says_so_and_gives_a_rate_that_it_holds():
    flooded = serve(rate=500, max_batch=64)
    limit = flooded.metrics["max_requests_per_s"]
    assert (flooded.status, flooded.requests_per_s) == ("ok", limit)
    assert flooded.warnings[0].startswith(f"Overloaded: the server can hold {limit:.3g} requests a second")
    assert limit == pytest.approx(serve(concurrency=200, max_batch=64).requests_per_s, rel=0.05)
    held = serve(rate=0.7 * limit, max_batch=64)
    assert not held.warnings
    assert held.ttft_p99_ms < flooded.ttft_p50_ms / 20


def test_a_prefix_saves_its_prefill_and_not_its_reading():
    cold, warm, short = serve(prompt=16_000), serve(prompt=16_000, prefix_tokens=15_000), serve(prompt=1000)
    assert short.ttft_ms < warm.ttft_ms < cold.ttft_ms / 4
    assert warm.tpot_ms == pytest.approx(cold.tpot_ms)


@pytest.mark.parametrize("engine", ["vllm", "transformers", "native"])
def test_a_batch_with_a_prefix_prefills_only_the_rest(engine):
    cold = Generate(model="llama-3.1-8b", device="h100-sxm", engine=engine, prompt=16_000)
    whole, half, none = predict_cases(cold.replace(prefix_tokens=size) for size in (0, 8000, 16_000))
    # The second half of a prompt has half the matmuls and three quarters of the attention.
    assert 0.5 < half.ttft_ms / whole.ttft_ms < 0.75
    assert none.ttft_ms < 3 * whole.tpot_ms + 30
    assert half.tpot_ms == whole.tpot_ms


def test_speculation_gains_the_expected_tokens_a_step():
    never, often = (serve(new_tokens=2000, speculative_tokens=3, acceptance=chance) for chance in (0, 0.8))
    assert never.tpot_ms / often.tpot_ms == pytest.approx((1 - 0.8**4) / (1 - 0.8), rel=0.01)
    assert 1.1 < never.tpot_ms / serve(new_tokens=2000).tpot_ms < 1.5


def test_a_pipeline_adds_room_and_throughput_but_no_speed():
    one, two = (serve(pipeline_parallel=stages, concurrency=256, prompt_std=100) for stages in (1, 2))
    assert two.kv_tokens > 2 * one.kv_tokens
    assert 1.3 < two.tokens_per_s / one.tokens_per_s < 2
    assert serve(pipeline_parallel=2).tpot_ms > serve().tpot_ms


def test_data_parallel_attention_stores_each_latent_once():
    copied, split = (case("deepseek-v3", "b200", gpus=8, data_parallel=ranks, expert_parallel=8) for ranks in (1, 8))
    long = {"prompt": 30_000, "concurrency": 128, "requests": 128, "new_tokens": 2000}
    assert predict(split.replace(**long)).tokens_per_s > 1.5 * predict(copied.replace(**long)).tokens_per_s
    assert "all_to_all" in {part.role for part in explain(split).time} - {part.role for part in explain(copied).time}


def test_a_dense_models_data_parallel_ranks_are_replicas():
    assert serve(data_parallel=2, concurrency=16).tpot_ms == serve(replicas=2, concurrency=16).tpot_ms


def test_disaggregation_shields_decoding_and_pays_for_the_transfer():
    load = {"prompt": 8000, "rate": 2, "requests": 200}
    together, apart = serve(**load), serve(**load, prefill_replicas=1)
    assert apart.tpot_p99_ms < 0.6 * together.tpot_p99_ms
    near, far = (explain(case(prompt=8000, replicas=n, prefill_replicas=n)) for n in (1, 8))
    near_us, far_us = (sum(part.time_us for part in one.time if part.role == "kv_transfer") for one in (near, far))
    # 128 KiB a token, over NVLink at up to 450 GB/s, or one 400 Gbit/s adapter.
    assert 1 < near_us / (8000 * 2**17 / 450e3) < 2
    assert 1 < far_us / (8000 * 2**17 / 50e3) < 1.5


def test_a_traces_shared_blocks_are_prefilled_once(tmp_path):
    def rows(shared):
        names = ([*range(shared), *range(100 * n + 100, 100 * n + 116 - shared)] for n in range(20))
        return [
            {"timestamp": 5000 * n, "input_length": 8192, "output_length": 5, "hash_ids": blocks}
            for n, blocks in enumerate(names)
        ]

    assert replay(tmp_path, rows(15)).ttft_p50_ms == pytest.approx(serve(prompt=8192, prefix_tokens=7680).ttft_ms)
    assert replay(tmp_path, rows(0)).ttft_p50_ms == pytest.approx(serve(prompt=8192).ttft_ms)


def test_requests_past_max_len_are_refused_and_counted(tmp_path):
    rows = [{"arrival_s": n, "prompt": prompt, "new_tokens": 10} for n, prompt in enumerate([100, 9000, 100])]
    assert replay(tmp_path, rows, max_len=4096).warnings == (
        "The server refuses 1 of the 3 requests, which exceed max_len.",
    )


def test_a_server_that_does_not_start_is_answered_with_remedies():
    large = case("llama-3.1-70b", tensor_parallel=1)
    assert (predict(large).status, predict(large).fits) == ("oom", False)
    assert all(remedy.result.fits for remedy in remedies(large))
    assert {"gpus": 2, "tensor_parallel": 2} in [remedy.changes for remedy in remedies(large)]
    assert "replicas that prefill" in serve("llama-3.1-70b", gpus=4, prefill_replicas=1, prefill_gpus=1).message


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"speculative_tokens": 3}, "needs acceptance"),
        ({"gpus": 3}, "set tensor_parallel to"),
        ({"gpus": 2, "expert_parallel": 2}, "has no experts"),
        ({"pipeline_parallel": 64}, "32 layers"),
        ({"prompt": 10**12}, "past the limit"),
        ({"data_parallel": 10**9}, "use replicas"),
        ({"rate": 1e-12}, "below the limit"),
        ({"concurrency": 10**9}, "the limit is 1,000,000"),
    ],
)
def test_what_cannot_be_answered_names_its_cause(fields, message):
    with pytest.raises(SteptimeError, match=message):
        serve(**fields)
    assert [result.status for result in predict_cases([case(**fields), case()])] == ["error", "ok"]


@pytest.mark.parametrize(
    ("model", "device", "fields", "gib"),
    [
        # By the formula in vLLM 0.35's v1/worker/extensible_kv_cache.py, with 1 GiB of CUDA graphs.
        ("llama-3.1-8b", "h100-sxm", {}, 59.2),
        ("qwen3-32b", "h100-sxm", {}, 12.4),
        ("qwen3-8b", "rtx-4090", {}, 5.0),
        # 0.9 of 79.19 GiB, less 14.96 of weights, 1.9 of activations and 0.25 of libraries.
        ("llama-3.1-8b", "h100-sxm", {"engine_version": "0.19.0"}, 54.2),
        ("llama-3.1-8b", "h100-sxm", {"engine_version": "0.21.0"}, 54.2 + 0.02 * 79.19 - 1),
    ],
)
def test_vllms_cache_follows_its_release(model, device, fields, gib):
    assert prepare(case(model, device, **fields)).graph.memory.parts["kv_cache"] / GIB == pytest.approx(gib, abs=0.4)


@pytest.mark.parametrize(("device", "share"), [("h100-sxm", 0.83), ("rtx-4090", 0.70)])
def test_sglang_takes_what_its_reserve_leaves(device, share):
    batch = Generate(model="qwen3-4b", device=device, engine="sglang")
    assert (batch.memory_utilization, predict(batch).case.memory_utilization) == pytest.approx((0.9, share), abs=0.005)


def test_kv_tokens_of_sliding_layers_is_what_each_release_logs():
    # vLLM 0.19 logged 168,880 in the llm-d planner's study, counting every layer as a full one.
    old = case("gemma-2-9b", engine_version="0.19.0", memory_utilization=0.95, max_len=8192)
    assert predict(old).kv_tokens == pytest.approx(168_880, rel=0.01)
    # Later ones count whole requests. Half of the layers hold their window and two steps of 8,192 tokens.
    job = prepare(old.replace(engine_version="0.35.0", max_len=81_920))
    request_bytes = 21 * 8192 * (81_920 + 4096 + 2 * 8192)
    assert job.graph.verdict.metrics["kv_tokens"] == int(81_920 * job.graph.memory.parts["kv_cache"] / request_bytes)


@pytest.mark.parametrize(
    ("engine", "words"),
    [
        ("vllm", "--tensor-parallel-size 1 --data-parallel-size 8 --enable-expert-parallel --max-num-seqs 64"),
        ("sglang", "--tp-size 8 --dp-size 8 --enable-dp-attention --ep-size 8 --max-running-requests 512"),
        ("trtllm", "--tp_size 8 --ep_size 8 --enable_attention_dp --max_batch_size 64"),
    ],
)
def test_launch_commands_spell_the_layout_in_each_engines_terms(engine, words):
    wide = case("deepseek-v3", engine=engine, data_parallel=8, expert_parallel=8, max_batch=64)
    assert shlex.join(server_engine(engine).launch_command(wide)).endswith(f"deepseek-ai/DeepSeek-V3 {words}")


@pytest.mark.parametrize("load", [{"concurrency": 24}, {"rate": 14, "requests": 400}])
def test_pricing_the_typical_steps_again_stands_for_a_new_simulation(load):
    job = prepare_serve(case(**load, prompt_std=300, new_tokens_std=30), load_device("h100-sxm"))
    timeline, slower = ServeTimeline([job]), {**job.constants, "kernel_slowdown": 1.3}
    again = simulate_job(job.simulated.job, slower).outcome.metrics
    for metric in ("ttft_ms", "tpot_ms", "tokens_per_s"):
        assert timeline.metrics(job.constants)[metric][0] == pytest.approx(job.simulated.outcome.metrics[metric])
        assert timeline.metrics(slower)[metric][0] == pytest.approx(again[metric], rel=0.05)
    assert again["tpot_ms"] > 1.25 * job.simulated.outcome.metrics["tpot_ms"]


def test_the_command_shows_the_tails_and_sweeps(cli):
    alone = cli("predict serve qwen3-8b --device h100-sxm --rate 5 --requests 100 --price 2 --explain")
    assert alone.status == 0
    assert all(words in alone.out for words in ("99th percentile", "Requests/s", "A million tokens", "max_batch 1,024"))
    swept = cli("predict serve qwen3-8b --device h100-sxm --concurrency 1,4 --format json")
    assert [row["concurrency"] for row in json.loads(swept.out)] == [1, 4]


def test_an_open_loops_interval_widens_as_slower_steps_would_gather_larger_batches():
    def width(result):
        return log(result.metrics["tpot_ms_high"] / result.tpot_ms)

    busy = case(rate=16, prompt_std=300, new_tokens_std=30)
    job = prepare(busy)
    constants = load_profile().constants(job.device, None)
    slowed = [{**constants, "kernel_slowdown": slowdown} for slowdown in (0.95, 1.05)]
    fast, slow = (simulate_job(job, own).outcome.metrics["tpot_ms"] for own in slowed)
    gain = log(slow / fast) / log(1.05 / 0.95)
    assert gain > 1.4
    assert width(predict(busy)) / width(serve(rate=0.01)) == pytest.approx(gain, rel=0.25)


def test_lengths_that_are_cut_short_are_owned_up_to():
    load = {"prompt": 3000, "prompt_std": 2000, "new_tokens": 1000, "rate": 1}
    cut, whole = (serve(**load, max_len=max_len) for max_len in (4096, 65536))
    (warning,) = cut.warnings
    # At one request a second, the tokens a second are those of the mean answer.
    assert int(re.search(r"and (\d+) out", warning)[1]) == pytest.approx(cut.tokens_per_s, rel=0.02)
    assert (whole.tokens_per_s, whole.warnings) == (pytest.approx(1000), ())


@pytest.mark.parametrize("load", [{"concurrency": 32}, {"rate": 2}, {"rate": 200, "requests": 500}])
def test_no_interval_ends_below_that_of_one_of_its_parts(load):
    result = serve(engine="sglang", **load)
    for lesser, greater in (("ttft_ms", "total_ms"), ("tpot_p50_ms", "tpot_p99_ms"), ("ttft_p99_ms", "total_p99_ms")):
        assert result.interval(lesser)[1] <= result.interval(greater)[1]


def test_an_overloaded_server_is_never_said_to_serve_more_than_it_is_sent():
    rate = 1.2 * serve(rate=200).metrics["max_requests_per_s"]
    result = serve(rate=rate, price=3.6)
    assert result.interval("requests_per_s")[1] == pytest.approx(rate)
    assert result.interval("cost_per_million_tokens")[0] == pytest.approx(1e-3 / (rate * 100) * 1e6)
    assert result.interval("max_requests_per_s")[1] > rate


def test_tensor_parallelism_must_divide_the_mlp():
    """40 GPUs divide this model's 40 heads, but not its 17,408 columns."""
    with pytest.raises(SteptimeError, match=r"17,408 columns.* 1, 2, 4 or 8$"):
        serve("qwen3-14b", gpus=40)


def test_a_trace_is_served_no_faster_than_it_arrives(tmp_path):
    rows = "".join(f"{number / 5},512,128\n" for number in range(501))
    (trace := tmp_path / "trace.csv").write_text(f"arrival_s,prompt,new_tokens\n{rows}")
    result = predict(Serve(model="qwen3-8b", device="h100-sxm", trace=str(trace)))
    assert result.interval("requests_per_s")[1] == pytest.approx(501 / 100)
