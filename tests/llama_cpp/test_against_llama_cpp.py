"""Sizes against real llama.cpp, and runs of its llama-bench. They skip where it is not installed."""

import re
import sys
from dataclasses import replace

import gguf
import pytest
from gguf_files import MIB, Shape, logged_buffers, run_tool, tool

import steptime
from steptime import Generate
from steptime.spec.gguf_types import FILE_TYPES, TENSOR_TYPES

DENSE = Shape()
MODELS = {
    "grouped attention": Shape(layers=16),
    "plain attention and a tied head": Shape(kv_heads=8, tied=True, vocab=4096),
    "rows that do not divide into blocks": Shape(hidden=288, heads=9, kv_heads=3, width=800),
    "eight experts": Shape(experts=8, width=256),
    "many experts": Shape("qwen3moe", experts=16, width=256),
    "eighty layers": Shape(layers=80),
}
# These would need an importance matrix to be written, which a dry run does not.
ALL_TYPES = [name for name in FILE_TYPES if name not in ("mxfp4", "f32")]


def predict(model, **fields):
    return steptime.predict(Generate(model=str(model), engine="llama.cpp", device="ryzen-9-7950x", **fields))


def parts(model, **fields):
    case = Generate(model=str(model), engine="llama.cpp", device="ryzen-9-7950x", prompt=1, new_tokens=1, **fields)
    return steptime.explain(case).memory


@pytest.mark.parametrize("name", MODELS)
def test_each_type_of_file_has_the_size_that_llama_quantize_plans(tmp_path, name):
    shape = MODELS[name]
    file, config = shape.write(tmp_path / "m.gguf"), shape.write_config(tmp_path / "m.json")
    types = ALL_TYPES if name == "grouped attention" else ["q2_k", "iq2_m", "q3_k_m", "iq4_xs", "q4_k_m", "q5_k_m"]
    for file_type in [*types, *(["mxfp4"] if shape.experts else [])]:
        log = run_tool("llama-quantize", "--dry-run", file, file_type.replace("mxfp4", "mxfp4_moe"))
        planned = float(re.search(r"quant size += +([\d.]+) MiB", log)[1]) * MIB
        # Without an importance matrix, the dry run widens iq3_xxs. No real file is made so.
        if file_type != "iq3_xxs":
            assert parts(config, quantization=file_type)["weights"] == pytest.approx(planned, rel=0.005), file_type


@pytest.mark.parametrize("file_type", ["q8_0", "q6_k", "q4_k_m", "q4_0", "q3_k_s"])
def test_a_file_that_llama_cpp_writes_has_our_size_and_is_read_back(tmp_path, file_type):
    written = tmp_path / "quantized.gguf"
    run_tool("llama-quantize", DENSE.write(tmp_path / "m.gguf"), written, file_type, 1)
    named = predict(DENSE.write_config(tmp_path / "m.json"), quantization=file_type)
    assert named.file_bytes == pytest.approx(written.stat().st_size, rel=0.01)
    read = predict(written)
    assert (read.case.quantization, read.file_bytes) == (file_type, written.stat().st_size)
    assert read.total_ms == pytest.approx(named.total_ms, rel=0.01)


SMALL_LLAMA = Shape(layers=30, hidden=576, width=1536, heads=9, kv_heads=3, head_dim=64, vocab=49152, tied=True)
SLIDING = Shape("gemma3", layers=12, hidden=512, width=2048, heads=4, kv_heads=1, head_dim=256, tied=True, window=512)


@pytest.mark.parametrize(
    ("shape", "fields"),
    [
        (DENSE, {"max_len": 512}),
        (DENSE, {"max_len": 3000, "attention": "eager"}),
        (DENSE, {"max_len": 8192, "kv_dtype": "q8_0", "ubatch": 128}),
        (DENSE, {"max_len": 1024, "batch": 4}),
        (replace(SMALL_LLAMA, layers=12), {"max_len": 2048}),
        (Shape("qwen3", hidden=512, width=1536, head_dim=128), {"max_len": 4096, "kv_dtype": "q4_0"}),
        (Shape("qwen3moe", experts=16), {"max_len": 2048}),
        (Shape(experts=8), {"max_len": 4096, "attention": "eager", "ubatch": 1024}),
        (SLIDING, {"max_len": 8192}),
        (Shape(window=512), {"max_len": 8192}),
        (SLIDING, {"max_len": 4096, "attention": "eager"}),
    ],
)
def test_the_cache_and_the_compute_buffer_are_those_in_its_log(tmp_path, shape, fields):
    file, requests = shape.write(tmp_path / "m.gguf"), fields.get("batch", 1)
    flags = ["-fa", "off" if "attention" in fields else "on", "-ub", fields.get("ubatch", 512), "-npl", requests]
    flags += [word for flag in ("-ctk", "-ctv") for word in (flag, fields.get("kv_dtype", "f16"))]
    cache, compute = logged_buffers(file, requests * fields["max_len"], *flags)
    for model in (file, shape.write_config(tmp_path / "m.json")):
        ours = parts(model, **fields)
        assert ours["kv_cache"] == pytest.approx(cache, rel=0.005)
        assert ours["kv_cache"] + ours["activations"] == pytest.approx(cache + compute, rel=0.05)


def test_the_tensor_types_are_ggmls():
    sizes = {kind.name.lower(): size for kind, size in gguf.GGML_QUANT_SIZES.items()}
    assert {
        name: (kind.block_weights, kind.block_bytes) for name, kind in TENSOR_TYPES.items()
    }.items() <= sizes.items()


def test_measuring_runs_llama_bench_without_torch_and_stores_a_case(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("STEPTIME_LLAMA_BENCH", tool("llama-bench"))
    monkeypatch.setitem(sys.modules, "torch", None)
    file = Shape(layers=1).write(tmp_path / "m.gguf")
    outcome = cli("measure generate --prompt 6 --prefix-tokens 2 --new-tokens 3 --max-time 1 --format json", file)
    (row,) = outcome.json
    assert (row["engine"], row["quantization"], row["status"]) == ("llama.cpp", "f16", "ok")
    assert row["params"] == steptime.models(str(file))[0].params
    assert row["tokens_per_s"] == pytest.approx(1e3 / row["tpot_ms"])
    assert row["total_ms_mean"] == pytest.approx(row["ttft_ms_mean"] + 2 * row["tpot_ms_mean"])
    assert [stored["model"] for stored in cli("export --format json").json] == [str(file)]
