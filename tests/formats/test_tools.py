import json

import pytest

from steptime import SteptimeError
from steptime.formats.launch import ProfiledLaunch
from steptime.formats.read import read_results
from steptime.formats.tools import agentperfbench, ncu


@pytest.fixture
def results(samples):
    return lambda name, **defaults: read_results(samples / name, defaults).results


def test_ibm_batches_are_global(samples):
    reading = read_results(samples / "ibm.txt")
    full, lora = reading.results
    assert (full.case.device, full.case.gpus, full.case.batch, full.case.accumulation) == ("a100-sxm-80gb", 4, 4, 4)
    assert (full.tokens_per_s, full.case.checkpointing, full.tags["version"]) == (6000.5, True, "v2.1.0")
    assert (lora.case.checkpointing, lora.case.lora_rank, lora.case.lora_targets) == (False, 4, "c_attn+c_proj")
    assert list(map(str, reading.skipped)) == ["line 4: the global batch of 2 does not split over 4 GPUs"]


def test_a_flag_beats_an_assumption_but_not_the_file(results):
    case = results("ibm.txt", accumulation=1, device="l4")[0].case
    assert (case.accumulation, case.device) == (1, "a100-sxm-80gb")


def test_cs336_is_only_tracked_until_flags_give_what_it_lacks(samples, results):
    reading = read_results(samples / "cs336_modes.csv")
    assert [result.case.name for result in reading.results] == [
        "cs336-small forward seq 256",
        "cs336-2.7b step compiled seq 256",
    ]
    assert reading.notes[-1].endswith("give --device --batch")
    assert results("cs336_modes.csv", batch=4)[0].case.name == "cs336-small forward seq 256 batch=4"
    large = results("cs336_modes.csv", device="l4", batch=4)[1]
    assert (large.case.model, large.case.phase, large.case.compile, large.case.precision) == (
        "cs336-2.7b",
        "step",
        True,
        "fp32",
    )
    assert (large.step_ms, large.params) == (800, 3_406_809_600)


def test_cs336_by_dimensions(results):
    noisy, too_large, unknown = results("cs336_dimensions.csv", device="l4")
    assert (noisy.case.model, noisy.case.phase, noisy.case.precision) == (
        "cs336-medium",
        "forward-backward",
        "amp-bf16",
    )
    assert (noisy.step_ms, len(noisy.warnings), unknown.warnings) == (250, 1, ())
    assert (too_large.case.model, too_large.status, too_large.fits) == ("cs336-xl", "oom", False)
    assert unknown.case.name == "cs336-64x256x2x2 forward batch 8 seq 16"


def test_a_split_k_reduce_is_part_of_its_gemm_and_no_gemm_itself(results):
    split, plain, *reduces = results("agentperfbench.txt")
    assert (split.time_us, split.case.n, split.case.layout, split.case.timer) == (25, 1024, "nt", "ncu")
    assert (plain.time_us, plain.case.layout, plain.case.device) == (50, "nn", "a100-sxm-40gb")
    assert (split.tags["held_out"], split.tags["role"], split.tags["dram_bytes"]) == (True, "k_proj", 9e6)
    assert [(result.case.kind, result.time_us) for result in reduces] == [("kernel", 4), ("kernel", 6)]


def test_a_trace_in_launch_order_calibrates_only_where_it_was_timed_under_ncu(read):
    def line(family, time_ms, timer):
        cells = {"gpu": "l4", "kernel_family": family, "kernel_name": "k", "dtype": "bf16", "M": 1, "N": 2, "K": 3}
        return ",".join(
            [*(str((cells | {"gpu_time_duration_ms": time_ms}).get(c, "")) for c in agentperfbench.COLUMNS), timer]
        )

    lines = [
        line("gemm", 1, "ncu"),
        line("splitk_reduce", 0.5, "ncu"),
        line("gemm", 1, "ncu"),
        line("gemm", 1, "profiler"),
    ]
    reading = read("\n".join([",".join([*agentperfbench.COLUMNS, "timer"]), *lines]))
    assert [(r.case.kind, r.time_us) for r in reading.results] == [
        ("op", 1500),
        ("kernel", 500),
        ("op", 1000),
        ("kernel", 1000),
    ]
    assert len(agentperfbench.COLUMNS) == 22


def test_iron_summaries(results):
    relu, llama = results("iron.csv")
    assert (relu.time_us, relu.metrics["time_us_mean"], relu.metrics["time_us_std"], relu.tags) == (
        100,
        101,
        8.5,
        {"repeats": 5},
    )
    assert (relu.commit, relu.timestamp, relu.status) == ("abc1234", "2026-01-02T03:04:05", "ok")
    assert (llama.ttft_ms, llama.tokens_per_s, llama.checks_passed, llama.checks, llama.status) == (
        2500,
        7.5,
        3,
        5,
        "failed",
    )


def test_iron_rows_of_one_test_join_and_its_repeats_part(results):
    old, new = results("iron_pairs.csv")
    assert (old.time_us, old.gflops, new.time_us, new.commit) == (100, 2, 200, "def5678")
    assert old.metrics["time_us_std"] == pytest.approx(8 * (5 / 4) ** 0.5)
    assert [result.time_us for result in results("iron_samples.csv")] == [90, 90, 120]


def test_ncu_pages(samples, results):
    assert ncu.read_launches(samples / "ncu_long.log") == [
        ProfiledLaunch("add<float, 2>", 12.48, 128, 20, dram_bytes=1.75e6),
        ProfiledLaunch("gemm", 1250, 256, 108, registers=168),
    ]
    (raw,) = results("ncu_raw.csv")
    assert (raw.case.kind, raw.case.device, raw.time_us) == ("kernel", "h100-sxm", 125)
    assert (raw.tags["dram_bytes"], raw.tags["registers"], raw.tags["nvtx"]) == (
        2.5e8,
        96,
        '7 "<default domain>:q_proj:none"',
    )


def test_ncu_units_are_never_assumed(samples, read):
    header, _, values = (samples / "ncu_raw.csv").read_text().splitlines()
    with pytest.raises(SteptimeError, match="has no unit"):
        read(f"{header}\n{values}")
    with pytest.raises(SteptimeError, match="the profiler failed: ERR_NVGPUCTRPERM"):
        read("==PROF== Connected\n==ERROR== ERR_NVGPUCTRPERM - no permission\n")


def test_nsys_takes_its_unit_from_the_headings(results):
    (result,) = results("nsys.csv", device="l4")
    assert (result.case.name, result.case.device) == ("void gemm<half, 2>(Params)", "l4")
    assert (result.time_us, result.metrics["time_us_max"], result.tags["launches"]) == (1200, 1500, 4)


def test_a_chrome_trace_gives_what_ran_on_the_device(samples, results, read):
    gemm, copy = results("chrome.json")
    assert (gemm.case.name, gemm.case.device, gemm.time_us) == ("gemm", "l4", 12.125)
    assert gemm.tags == {"block_size": 128, "grid_size": 16, "registers": 64}
    assert (copy.case.name, copy.case.device, copy.time_us) == ("Memcpy DtoH", "l4", 2)
    bare = json.dumps(json.loads((samples / "chrome.json").read_text())["traceEvents"])
    assert [result.time_us for result in read(bare).results] == [12.125, 2]


def test_a_real_cpu_trace_gives_its_outermost_operators(tmp_path):
    import torch

    x = torch.ones(64, 64)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.nn.functional.linear(x, x).relu()
    profile.export_chrome_trace(str(tmp_path / "trace.json.gz"))
    times_us = {result.case.name: result.time_us for result in read_results(tmp_path / "trace.json.gz").results}
    outermost = {event.name: event.cpu_time_total for event in profile.events() if event.cpu_parent is None}
    assert times_us == pytest.approx({name: outermost[name] for name in ("aten::linear", "aten::relu")}, abs=0.01)


def test_llama_bench_takes_medians_and_keeps_swept_settings_apart(results):
    sampled, plain = results("llama_bench.jsonl")
    assert [result.case.name for result in (sampled, plain)] == [
        f"tiny-q4 tg100@d512 n_threads=8 flash_attn=1 poll={poll}" for poll in (50, 0)
    ]
    assert (sampled.tokens_per_s, sampled.total_ms, sampled.samples["total_ms"]) == (100, 1000, [800, 1000, 2000])
    assert sampled.metrics["total_ms_std"] == pytest.approx(642.91, abs=0.01)
    assert (sampled.case.device, sampled.commit, plain.tokens_per_s) == ("l4", "abc1234", 100)
    (printed,) = results("llama_bench.md")
    assert (printed.case.name, printed.tokens_per_s, printed.metrics["tokens_per_s_std"]) == (
        "llama 1B F16 pp512 ngl=99",
        9000.5,
        12.25,
    )


def test_vllm_latency_and_throughput(results):
    (latency,) = results("vllm_latency.json", model="gpt2", device="l4", batch=8, prompt=32, new_tokens=128)
    assert (latency.case.kind, latency.total_ms, latency.metrics["total_ms_mean"]) == ("generate", 1750, 2000)
    assert results("vllm_throughput.json")[0].metrics == {"total_ms": 20500}


def test_trainer_finds_accumulation_once_it_knows_the_gpus(results):
    flags = {"model": "gpt2", "device": "l4", "method": "full", "seq": 1024}
    assert results("trainer_state.json", **flags)[0].case.kind == "custom"
    (result,) = results("trainer_state.json", **flags, gpus=2)
    assert (result.case.batch, result.case.accumulation, result.step_ms, result.tokens_per_s) == (4, 2, 3200, 5120)


def test_a_resumed_trainer_run_is_not_credited_with_earlier_work(samples, read):
    state = json.loads((samples / "trainer_state.json").read_text())
    state["log_history"][-1] |= {"train_runtime": 64.0, "train_loss": 0.3}
    (result,) = read(json.dumps(state)).results
    assert (result.step_ms, result.tokens_per_s) == (3200, None)
    state["log_history"][-1]["train_steps_per_second"] = 0.781
    with pytest.raises(SteptimeError, match="looks resumed"):
        read(json.dumps(state))
    del state["log_history"][-1]
    with pytest.raises(SteptimeError, match="no train_runtime"):
        read(json.dumps(state))


def test_a_count_too_large_for_arithmetic_is_refused(samples, read):
    with pytest.raises(SteptimeError, match=r"global_step.*too large"):
        read((samples / "trainer_state.json").read_text().replace("50", "9" * 400, 1))


def test_pytest_benchmark(results):
    (result,) = results("pytest_benchmark.json")
    assert (result.case.name, result.time_us, result.samples) == (
        "test_a.py::test_sort",
        2000,
        {"time_us": [1000, 2000, 6000]},
    )
    assert (result.commit, result.versions, result.tags) == (
        "abc1234",
        {"python": "3.12.1"},
        {"rounds": 3, "cpu": "EPYC"},
    )
