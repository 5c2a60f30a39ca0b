"""llama-bench's results as cases, and measuring on GPUs through a stand-in for the program."""

import json
import sys

import pytest
from gguf_files import Shape

import steptime
from steptime.formats.read import read_results

RECORD = {
    "build_commit": "abc1234", "build_number": 7000, "cpu_info": "EPYC", "gpu_info": "NVIDIA GeForce RTX 3060",
    "backends": "CUDA", "model_filename": "/m/Qwen3-30B-A3B-Q4_K_M.gguf", "model_type": "qwen3moe 30B Q4_K - Medium",
    "model_size": 18_550_716_416, "model_n_params": 30_532_122_624, "n_batch": 2048, "n_ubatch": 512, "type_k": "f16",
    "type_v": "f16", "n_gpu_layers": 99, "n_cpu_moe": 30, "split_mode": "layer", "flash_attn": True, "n_prompt": 0,
    "n_gen": 128, "n_depth": 0, "avg_ts": 40.0,
}  # fmt: skip


@pytest.fixture
def bench_file(tmp_path):
    def write(*changes):
        path = tmp_path / "bench.jsonl"
        path.write_text("".join(f"{json.dumps(RECORD | change)}\n" for change in changes))
        return path

    return write


def test_tests_become_generations(bench_file):
    decode, prompt = read_results(bench_file({}, {"n_prompt": 512, "n_gen": 0, "n_depth": 4096, "avg_ts": 256})).results
    expected = {"model": "qwen3-30b-a3b", "device": "rtx-3060", "quantization": "q4_k_m", "backend": "cuda"}
    expected |= {"engine": "llama.cpp", "engine_version": "b7000", "cpu_experts": 30, "attention": "flash"}
    assert decode.case.given().items() >= (expected | {"prompt": 1, "new_tokens": 128}).items()
    assert prompt.case.given().items() >= (expected | {"prompt": 4608, "prefix_tokens": 4096, "new_tokens": 1}).items()
    assert (decode.tpot_ms, prompt.ttft_ms) == (25, 2000)


@pytest.mark.parametrize(
    ("change", "fields"),
    [
        ({"n_gpu_layers": 41}, {"gpu_layers": 41, "cpu_experts": 22}),
        ({"gpu_info": "NVIDIA GeForce RTX 3090, NVIDIA GeForce RTX 3090"}, {"device": "rtx-3090", "gpus": 2}),
        ({"gpu_info": "AMD Radeon RX 7900 XTX (RADV NAVI31)", "backends": "Vulkan"}, {"backend": "vulkan"}),
        ({"model_filename": "C:\\m\\Qwen3-30B-A3B-UD-Q4_K_XL.gguf"}, {"quantization": "q4_k_xl"}),
        ({"model_type": "qwen3moe 30B.A3B IQ4_XS - 4.25 bpw"}, {"quantization": "iq4_xs"}),
        ({"type_k": "q8_0", "type_v": "q8_0"}, {"kv_dtype": "q8_0"}),
    ],
)
def test_settings_become_fields(bench_file, change, fields):
    (result,) = read_results(bench_file(change)).results
    assert result.case.given().items() >= fields.items()


def test_flash_attention_off_and_auto_are_different_tests(bench_file):
    off, auto = (read_results(bench_file({"flash_attn": value})).results[0].case for value in (0, -1))
    assert (off.attention, auto.attention) == ("eager", "flash")
    assert off.name != auto.name


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"split_mode": "row"}, "split_mode row"),
        ({"n_prompt": 16}, "-pg"),
        ({"model_n_params": 123}, "give --model"),
        ({"gpu_info": "Apple M2 Max", "backends": "Metal,BLAS"}, "give --device"),
    ],
)
def test_a_test_that_cannot_be_predicted_is_tracked_with_the_reason(bench_file, change, cause):
    reading = read_results(bench_file(change))
    assert reading.results[0].case.kind == "custom"
    assert any(cause in note for note in reading.notes)


def test_the_printed_table_needs_the_model_and_device(tmp_path):
    path = tmp_path / "bench.md"
    path.write_text(
        "| model | size | params | backend | ngl | fa | test | t/s |\n|---|---|---|---|---|---|---|---|\n"
        "| llama 8B Q4_K - Medium | 4.58 GiB | 8.03 B | Metal,BLAS | 99 | 1 | pp512 @ d1024 | 512.00 ± 1.00 |\n",
        encoding="utf-8",
    )
    (result,) = read_results(path, {"model": "llama-3.1-8b", "device": "m2-max-30c"}).results
    assert (result.case.backend, result.case.prompt, result.case.attention) == ("metal", 1536, "flash")
    assert result.ttft_ms == 1000


def test_calibrating_on_offloaded_runs_finds_a_slow_hosts_speed(bench_file, tmp_path, cli):
    """The runs are made up, for a host with half of the usual bandwidth."""
    case = read_results(bench_file({})).results[0].case

    def rate(experts, **options):
        return steptime.predict(case.replace(cpu_experts=experts, ram_gbps=options.pop("ram_gbps", None)), **options)

    runs = [{"n_cpu_moe": count, "avg_ts": rate(count, ram_gbps=45).tokens_per_s} for count in (20, 24, 30, 36, 42)]
    assert cli("calibrate --from", bench_file(*runs), "--output", tmp_path / "p.toml").status == 0
    truth = rate(48, ram_gbps=45).tokens_per_s
    assert rate(48).tokens_per_s > 1.3 * truth
    assert rate(48, profile=tmp_path / "p.toml").tokens_per_s == pytest.approx(truth, rel=0.08)


STAND_IN = """
import json, sys
words = sys.argv[1:]
if words in (["--list-devices"], ["--help"]):
    sys.exit(print("Available devices:\\n" + {devices!r}))
with open({log!r}, "a") as log:
    print(*words, file=log)
if "4096" in words:
    sys.exit("ggml_backend_cuda_buffer_type_alloc_buffer: cudaMalloc failed: out of memory")
samples = [2e8, 1e8, 3e8] if words[words.index("-n") + 1] == "0" else [1e9] * 3
print(json.dumps([dict(samples_ns=samples, model_n_params=1, build_number=7000, build_commit="abc", n_threads=8)]))
"""
TWO_GPUS = "".join(f"  CUDA{n}: NVIDIA GeForce RTX 3090 (24126 MiB, 23800 MiB free)\n" for n in range(2))


@pytest.fixture
def measure(tmp_path, monkeypatch, cli):
    """Returns the outcome, and the arguments of each test that was run."""

    def run(flags, devices=TWO_GPUS, model=None):
        program, log = tmp_path / "llama-bench", tmp_path / "log"
        program.write_text(f"#!{sys.executable}{STAND_IN.format(devices=devices, log=str(log))}")
        program.chmod(0o755)
        log.touch()
        monkeypatch.setenv("STEPTIME_LLAMA_BENCH", str(program))
        file = model or Shape(experts=8).write(tmp_path / "m.gguf")
        return cli(f"measure generate --engine llama.cpp --format json {flags}", file), log.read_text().splitlines()

    return run


def test_a_case_becomes_two_tests_on_the_gpus_that_llama_bench_lists(measure):
    outcome, (prompt, decode) = measure("--gpus 2 --prompt 100 --new-tokens 51 --cpu-experts 3 --kv-dtype q8_0")
    (row,) = outcome.json
    assert (row["device"], row["backend"], row["engine_version"]) == ("rtx-3090", "cuda", "b7000")
    assert (row["ttft_ms"], row["tpot_ms"], row["tokens_per_s"]) == (200, 20, 50)
    assert "-fa 1 -ngl 9 --n-cpu-moe 3 -ctk q8_0 -ctv q8_0 -dev CUDA0/CUDA1" in prompt
    assert "-p 100 -n 0 -d 0" in prompt
    assert "-p 0 -n 50 -d 100" in decode


def test_a_mac_takes_its_core_count_from_the_user(measure):
    outcome, _ = measure("--device m2-max-38c", "  MTL0: Apple M2 Max (49152 MiB, 49000 MiB free)\n")
    assert (outcome.json[0]["device"], outcome.json[0]["memory_gb"]) == ("m2-max-38c", 64)


def test_running_out_of_memory_is_a_result(measure):
    assert measure("--prompt 4096")[0].json[0]["status"] == "oom"


@pytest.mark.parametrize(
    ("flags", "model", "cause"),
    [
        ("--batch 2", None, "one sequence"),
        ("--gpus 3", None, "lists 2"),
        ("--backend vulkan", None, "has the backend cuda or cpu"),
        ("--device rtx-4090", None, "the device at hand is rtx-3090"),
        ("", "qwen3-8b", "give a .gguf file"),
    ],
)
def test_what_llama_bench_cannot_run_is_refused_before_it_starts(measure, flags, model, cause):
    outcome, tests = measure(flags, model=model)
    assert (outcome.status, tests) == (2, [])
    assert cause in outcome.err


def test_a_missing_llama_bench_is_named(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("STEPTIME_LLAMA_BENCH", str(tmp_path / "absent"))
    assert "llama-bench was not found" in cli("measure generate", Shape().write(tmp_path / "m.gguf")).err
