"""Load generators' reports, written here with made-up figures."""

import json
import shutil
from pathlib import Path

import pytest

from steptime import compare, import_results
from steptime.formats.read import read_results
from steptime.store import Store

STORES = Path(__file__).parents[1] / "fixtures" / "stores"
VLLM = {
    "model_id": "Qwen/Qwen3-8B",
    "num_prompts": 100,
    "request_rate": "inf",
    "max_concurrency": 8,
    "duration": 25.0,
    "completed": 100,
    "total_input_tokens": 100_000,
    "total_output_tokens": 20_000,
    "output_throughput": 800.0,
    "mean_ttft_ms": 210.0,
    "median_ttft_ms": 200.0,
    "p99_ttft_ms": 400.0,
    "mean_tpot_ms": 9.0,
    "p99_tpot_ms": 12.0,
}
PRINTED = """Namespace(backend='vllm', model='/models/Qwen3-8B', seed=0)
Traffic request rate: {rate}
Maximum request concurrency: None
============ Serving Benchmark Result ============
Successful requests:                     20
Benchmark duration (s):                  320.00
Total input tokens:                      2000
Total generated tokens:                  4000
Request throughput (req/s):              0.06
---------------Time to First Token----------------
Mean TTFT (ms):                          31.50
P99 TTFT (ms):                           90.00
Mean TPOT (ms):                          7.25
Mean ITL (ms):                           7.00
==================================================
"""


@pytest.fixture
def one(read):
    def result(content, **flags):
        (found,) = read(content if isinstance(content, str) else json.dumps(content), **flags).results
        return found

    return result


def test_vllm_gives_means_tails_and_throughput(one):
    result = one(VLLM, device="l4", gpus=2)
    case = result.case
    assert (case.kind, case.model, case.tensor_parallel, case.concurrency) == ("serve", "Qwen/Qwen3-8B", 2, 8)
    assert (case.prompt, case.new_tokens, case.requests) == (1000, 200, 100)
    assert (result.ttft_ms, result.ttft_p50_ms, result.ttft_p99_ms, result.tpot_p99_ms) == (210, 200, 400, 12)
    assert (result.tokens_per_s, result.requests_per_s) == (800, 4)


# A request takes 210 + 199 x 9 ms, so four a second keep 8 in flight.
@pytest.mark.parametrize(
    ("rate", "cap", "load"), [("inf", None, (100, None)), (4, None, (None, 4)), (4, 64, (None, 4)), (50, 8, (8, None))]
)
def test_the_load_is_whichever_of_rate_and_cap_binds(one, rate, cap, load):
    case = one(VLLM | {"request_rate": rate, "max_concurrency": cap}).case
    assert (case.concurrency, case.rate) == load


def test_lost_requests_fail_the_run(one):
    assert one(VLLM | {"num_prompts": 125}).message == "25 of 125 requests failed"
    assert one(VLLM | {"completed": 0, "total_output_tokens": 0}).status == "failed"


def test_sglang_names_its_server_and_draws_its_lengths(one):
    server = {"model_path": "org/moe", "tp_size": 8, "dp_size": 4, "enable_dp_attention": True, "version": "0.5.3"}
    row = {name: value for name, value in VLLM.items() if "tpot" not in name and name != "model_id"}
    row |= {"backend": "sglang-oai", "server_info": server, "mean_itl_ms": 14.0, "p99_itl_ms": 300.0}
    row |= {"dataset_name": "random", "random_input_len": 2000, "random_range_ratio": 0, "mean_e2e_latency_ms": 3000}
    result = one(row | {"total_output_tokens_retokenized": 19_990})
    case = result.case
    assert (case.model, case.engine, case.engine_version) == ("org/moe", "sglang", "0.5.3")
    assert (case.gpus, case.tensor_parallel, case.data_parallel, case.prompt_std) == (8, 2, 4, 577)
    assert (result.tpot_ms, result.tpot_p99_ms, result.total_ms) == (14, None, 3000)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\n> ", "\n[2026-01-02 03:04:05] ", " "])
def test_pasted_text_of_two_runs(read, line_end):
    first, second = read((PRINTED.format(rate=0.07) + PRINTED.format(rate=2)).replace("\n", line_end)).results
    assert (first.case.model, first.case.rate, second.case.rate, first.case.new_tokens) == ("Qwen3-8B", 0.07, 2, 200)
    assert (first.ttft_ms, first.ttft_p99_ms, first.tpot_ms, first.requests_per_s) == (31.5, 90, 7.25, 0.0625)


def test_text_with_no_load_takes_it_from_a_flag_or_says_that_it_inferred_it(read):
    text = PRINTED[PRINTED.index("====") :]
    assert read(text, concurrency=2).results[0].case.concurrency == 2
    assert read(text).results[0].case.rate == 0.0625
    assert any("inferred" in note for note in read(text).notes)


@pytest.mark.parametrize("is_recent", [False, True])
def test_guidellm(one, is_recent):
    means = {"request_latency": 2.0, "time_to_first_token_ms": 100, "inter_token_latency_ms": 19}
    means |= {"time_per_output_token_ms": 20, "prompt_token_count": 511.6, "output_token_count": 101}
    means |= {"output_tokens_per_second": 300, "requests_per_second": 2.97}
    metrics = {name: {"successful": {"mean": mean, "percentiles": {"p99": 2 * mean}}} for name, mean in means.items()}
    totals = {"request_totals": {"successful": 90, "errored": 0, "incomplete": 6}}
    settings = {"strategy": {"type_": "constant", "rate": 3}}
    if is_recent:
        benchmark = {"config": settings | {"backend": {"model": "org/m"}}, "metrics": metrics | totals}
    else:
        benchmark = {"args": settings, "worker": {"backend_model": "org/m"}, "metrics": metrics, **totals}
    result = one({"benchmarks": [benchmark]})
    case = result.case
    assert (case.model, case.rate, case.arrivals, case.prompt, result.status) == ("org/m", 3, "constant", 512, "ok")
    assert (result.total_ms, result.metrics["total_p99_ms"], result.tpot_ms) == (2000, 4000, 19)


AIPERF_CSV = """Metric,avg,p99,std
Request Latency (ms),2000.00,3000.00,5.00
Time to First Token (ms),100.00,150.00,5.00
Inter Token Latency (ms),19.00,21.00,1.00
Input Sequence Length (tokens),512.00,600.00,40.00
Output Sequence Length (tokens),101.00,101.00,0.00

Metric,Value
Output Token Throughput (tokens/sec),202.00
Request Count,80.00
Request Throughput (requests/sec),2.00
"""


def test_aiperf_as_json_and_as_csv(one):
    report = {"aiperf_version": "0.8.0", "request_latency": {"unit": "s", "avg": 2, "p99": 3, "std": 0.005}}
    report["time_to_first_token"] = {"unit": "ms", "avg": 100, "p99": 150, "std": 5}
    report["inter_token_latency"] = {"unit": "ms", "avg": 19, "p99": 21, "std": 1}
    report |= {"input_sequence_length": {"avg": 512, "std": 40}, "output_sequence_length": {"avg": 101}}
    report |= {"output_token_throughput": {"avg": 202}, "request_count": {"avg": 80}, "request_throughput": {"avg": 2}}
    report["input_config"] = {"endpoint": {"model_names": ["org/m"]}, "loadgen": {"concurrency": 4}}
    result = one(report)
    assert (result.case.concurrency, result.case.prompt_std, result.total_ms, result.tpot_p99_ms) == (4, 40, 2000, 21)
    for text in (AIPERF_CSV, f"My run\n{AIPERF_CSV.upper()}", AIPERF_CSV.replace(",", ";").replace(".", ",")):
        assert one(text, model="org/m", concurrency=4).row() == result.row()


@pytest.mark.parametrize(
    ("metric", "column", "factor"), [("ttft_p99_ms", "p99_ttft_ms", 2), ("tokens_per_s", "output_throughput", 0.7)]
)
def test_a_worse_tail_or_throughput_is_a_regression_though_answers_vary_in_length(written, metric, column, factor):
    def runs(first, scale):
        changes = ({"total_output_tokens": first + 130 * n, column: VLLM[column] * scale + n} for n in range(4))
        return written("\n".join(json.dumps(VLLM | change) for change in changes), f"{first}.jsonl")

    changes = compare(runs(20_011, 1), runs(20_777, factor)).changes
    assert [change.metric for change in changes if change.verdict != "same"] == [metric]
    assert next(change for change in changes if change.metric == metric).verdict == "slower"


def test_vllms_other_benchmarks_keep_models_apart(one):
    for row in (
        {"avg_latency": 1.0, "latencies": [1.0]},
        {"elapsed_time": 9, "num_requests": 5, "total_num_tokens": 7},
    ):
        assert one(row | {"model_id": "org/8b"}).case != one(row | {"model_id": "org/32b"}).case


def test_what_the_first_release_imported_is_not_imported_again(tmp_path):
    store = shutil.copy(STORES / "v1-load-tests.db", tmp_path / "old.db")
    before = list(Store(store).results())
    assert {result.case.kind for result in before} == {"custom", "generate"}
    for path in sorted((STORES / "v1-load-tests").iterdir()):
        merged = import_results(path, store=store, **({"device": "l4"} if "l4" in path.name else {}))
        assert (merged.stored, merged.already_stored) == (0, merged.rows)
    assert list(Store(store).results()) == before
    grown = tmp_path / "sglang.jsonl"
    grown.write_text((STORES / "v1-load-tests" / grown.name).read_text() + json.dumps(VLLM))
    assert [import_results(grown, store=store).stored for _ in range(2)] == [1, 0]


@pytest.mark.parametrize(
    ("name", "tpot_ms", "ttft_p99_ms"),
    [
        ("vllm-bench-serve.json", 7.1914, 7267.77),
        ("aiperf-profile_export_aiperf.json", 13.206, 92946),
        ("aiperf-profile_export_aiperf.csv", 13.21, 92946),
    ],
)
def test_real_reports(shared, name, tpot_ms, ttft_p99_ms):
    (result,) = read_results(shared / "load-tests" / name).results
    assert (result.tpot_ms, result.ttft_p99_ms) == pytest.approx((tpot_ms, ttft_p99_ms), rel=1e-4)
