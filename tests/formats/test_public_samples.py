"""Real files of each tool, against figures taken from them by plain parsing or by eye."""

import csv
import json
from collections import defaultdict
from pathlib import Path
from statistics import median

import pytest

from steptime import SteptimeError
from steptime.formats.read import read_results


@pytest.fixture
def results(shared):
    def read(name, **defaults):
        reading = read_results(shared / name, defaults)
        assert reading.skipped == []
        return reading.results

    return read


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def by_catalogue_name(case):
    return case.effective() | {"model": Path(case.model).name.removesuffix(".reconstructed.json")}


def test_the_counts(cli, shared):
    for pattern, count in (("ibm-finetuning/runs.txt", 614), ("agentperfbench/*.txt", 155), ("cs336/sizes*", 22)):
        assert (
            sum(row["stored"] for row in cli("import --format json", *shared.glob(f"formats/{pattern}")).json) == count
        )
    assert len(cli("export").csv) == 614 + 155 + 22


@pytest.mark.parametrize(
    ("sample", "flags", "table", "metric"),
    [
        ("ibm-finetuning/runs.txt", {}, "finetune.csv", "tokens_per_s"),
        ("cs336/sizes_by_mode.txt", {"device": "a100-sxm-40gb", "batch": 4}, "steps.csv", "step_ms"),
    ],
)
def test_runs_become_the_published_cases(results, sample, flags, table, metric):
    for ours, theirs in zip(results(f"formats/{sample}", **flags), results(f"cases/{table}"), strict=True):
        assert by_catalogue_name(ours.case) == by_catalogue_name(theirs.case)
        assert ours.metrics[metric] == pytest.approx(theirs.metrics[metric], abs=0.0051)


def test_agentperfbench_gemms_reproduce_the_published_table(results):
    times_us = defaultdict(list)
    for name, held_out in (("prefill_a100", True), ("roofline_rtx3090", False)):
        for result in results(f"formats/agentperfbench/{name}.txt"):
            assert result.tags["held_out"] is held_out
            if result.case.kind == "op":
                times_us[result.case].append(result.time_us)
    published = {tuple(result.case.effective().items()): result.time_us for result in results("cases/gemm-ncu.csv")}
    medians = {tuple(case.effective().items()): median(times) for case, times in times_us.items()}
    assert medians == pytest.approx(published, rel=0.002)


@pytest.mark.parametrize("name", ["training_step_times", "training_step_times_bf16"])
def test_cs336(results, shared, name):
    path = f"formats/cs336/{name}.csv"
    for result, row in zip(results(path, device="h100-sxm"), rows(shared / path), strict=True):
        assert (result.case.seq, result.status == "oom") == (int(row["context_length"]), row["oom"] == "True")
        assert (result.step_ms or 0) == pytest.approx(1000 * float(row["mean_s"] or 0))


@pytest.mark.parametrize("name", ["examples_latest", "examples_all_excerpt"])
def test_iron_ci(results, shared, name):
    path = f"formats/iron/{name}.csv"
    for result, row in zip(results(path), rows(shared / path), strict=True):
        assert (result.case.name, result.commit, result.checks) == (row["Test"], row["Commit"], 5)
        assert result.ttft_ms == pytest.approx(1000 * float(row["TTFT (median)"]))
        assert (result.tokens_per_s or 0) == float(row["TPS (median)"] or 0)


def test_iron_comments_agree_with_each_other(results, shared):
    runs = defaultdict(list)
    for result in results("formats/iron/iron_latency_samples.csv"):
        runs[result.case.name, result.commit].append(result.time_us)
    summaries = {(r.case.name, r.commit): r.time_us for r in results("formats/iron/iron_pairs.csv") if r.time_us}
    assert summaries == {key: median(times) for key, times in runs.items()}
    assert sorted(runs["axpy_1_cols_2_channels_2048_tile_2048_3.0", "2898354"]) == [135, 135, 151, 158, 218]
    path = "formats/iron/iron_results.csv"
    for result, row in zip(results(path), rows(shared / path), strict=True):
        assert ((result.time_us or 0), result.status == "ok") == (
            float(row["latency_us_mean"] or 0),
            row["status"] == "pass",
        )


@pytest.mark.parametrize(
    ("name", "time_us", "tags"),
    [
        ("long_copy_blocked.csv", 21058.944, {"block_size": 256, "grid_size": 1024, "registers": 32}),
        ("long_details_gemv.csv", 6.75, {"block_size": 128, "grid_size": 224, "dram_bytes": 2.33e6}),
        ("long_metrics_gemv.csv", 6.75, {"block_size": 128, "grid_size": 224, "dram_bytes": 2.33e6}),
        ("long_with_program_output.log", 406.24, {"block_size": 384, "grid_size": 288, "registers": 168}),
        ("page_raw_excerpt.csv", 20.992, {"block_size": 256, "grid_size": 2048, "registers": 18}),
    ],
)
def test_ncu(results, name, time_us, tags):
    assert [(result.time_us, result.tags) for result in results(f"formats/ncu/{name}")] == [(time_us, tags)]


@pytest.mark.parametrize("name", ["clip", "decode"])
def test_nsys(results, shared, name):
    path = f"formats/nsys/{name}_cuda_gpu_kern_sum.csv"
    for result, row in zip(results(path), rows(shared / path), strict=True):
        assert (result.case.name, result.time_us) == (row["Name"], pytest.approx(float(row["Med (ns)"]) / 1000))


def test_llama_bench(results, shared):
    builds = [f"formats/llama-bench/llama32-1b.default-{build}.jsonl" for build in ("hip", "rocwmma")]
    for path in builds:
        rates = [json.loads(line)["avg_ts"] for line in (shared / path).read_text().splitlines()]
        assert [result.tokens_per_s for result in results(path)] == pytest.approx(rates, rel=1e-5)
    assert len({result.case for path in builds for result in results(path)}) == 10
    from_csv, from_json = results("formats/llama-bench/rtx3090ti.csv"), results("formats/llama-bench/rtx3090ti.json")
    assert [result.case for result in from_csv] == [result.case for result in from_json]
    assert [result.tokens_per_s for result in from_csv + from_json] == [2413.341687, 132.052051, 2411.36, 131.295]


@pytest.mark.parametrize("name", ["fib", "several_units"])
def test_pytest_benchmark(results, shared, name):
    path = f"formats/pytest-benchmark/{name}.json"
    medians = {
        item["fullname"]: 1e6 * item["stats"]["median"]
        for item in json.loads((shared / path).read_text())["benchmarks"]
    }
    assert {result.case.name: result.time_us for result in results(path)} == pytest.approx(medians)


def test_trainer_and_vllm(results):
    for name in ("trainer_state", "train_results"):
        assert results(f"formats/hf-trainer/{name}.json")[0].step_ms == pytest.approx(163373.1 / 37)
    (served,) = results("formats/vllm/serve.json")
    assert (served.ttft_p50_ms, served.tpot_p50_ms) == pytest.approx((442.9369, 6.731122))
    case = results("formats/vllm/serve.json", model="qwen3-30b-a3b", device="h100-sxm")[0].case
    assert (case.concurrency, case.prompt, case.new_tokens) == (4, 10000, 500)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("ncu/error_only.csv", "did not match any section"),
        ("llama-bench/header_mismatch.csv", "27 cells.*header has 26"),
    ],
)
def test_refusals(shared, name, cause):
    with pytest.raises(SteptimeError, match=cause):
        read_results(shared / "formats" / name)
