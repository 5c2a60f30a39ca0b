"""`measure generate --engine native`: the check comes first, and a wrong output is never timed."""

import pytest
import torch

from steptime import Generate, SteptimeError
from steptime.measurement.native import measure_native
from steptime.measurement.timer import Rule
from steptime.prediction.job import prepare
from steptime.runtime.cpp import kernels as cpp_kernels
from steptime.runtime.native import engine, kernels
from steptime.runtime.native.perplexity import perplexity, sample_texts
from steptime.runtime.native.tokenizer import Tokenizer
from steptime.spec.metrics import TIMINGS

QUICK = Rule().within(0.02)
FAULTS = {
    "zeros": torch.zeros_like,
    "last sequence": lambda out: torch.cat((out[:-1], 0 * out[-1:])),
    "NaN": lambda out: out * torch.nan,
}


def measure(folder, real_weights=False, **fields):
    defaults = {"engine": "native", "batch": 3, "prompt": 20, "new_tokens": 4, "precision": "bf16"}
    return measure_native(Generate(model=str(folder), **defaults | fields), QUICK, real_weights=real_weights)


def spoil(monkeypatch, op, fault):
    """Makes the engine's `op` wrong, and leaves the reference's alone."""

    def load_spoilt(backends, device):
        ops = kernels.load_kernels(backends, device)
        return ops._replace(**{op: lambda *arguments, **options: fault(getattr(ops, op)(*arguments, **options))})

    monkeypatch.setattr(engine, "load_kernels", load_spoilt)


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_right_engine_is_checked_and_then_timed(folder, precision, quantization):
    result = measure(folder, precision=precision, quantization=quantization)
    assert (result.status, result.checks_passed, result.checks) == ("ok", 3, 3)
    assert result.tokens_per_s == pytest.approx(3 * 1e3 / result.tpot_ms, rel=0.2)
    assert result.total_ms > result.ttft_ms > 0
    assert result.peak_memory_bytes > 258 * 64 * 2


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("op", ["rms_norm", "rope", "attention", "swiglu", "add", "gemm", "gemv"])
def test_a_wrong_operator_fails_with_no_timing(folder, monkeypatch, op, fault):
    spoil(monkeypatch, op, FAULTS[fault])
    result = measure(folder)
    assert result.status == "failed"
    assert result.checks_passed < result.checks
    assert "logits" in result.message
    assert not result.metrics.keys() & {*TIMINGS, "gbps"}


def test_a_5_percent_scale_error_fails_in_bf16(folder, monkeypatch):
    spoil(monkeypatch, "gemv", lambda out: out * 1.05)
    assert measure(folder).status == "failed"


def test_a_replay_that_does_not_advance_fails(folder, monkeypatch):
    monkeypatch.setattr(engine.NativeEngine, "step", lambda self: None)
    result = measure(folder)
    assert (result.status, result.checks_passed) == ("failed", 1)
    assert "decode step 1" in result.message


def test_prompts_longer_than_the_references_chunk_pass(save_model):
    folder, _ = save_model(model_type="mistral", sliding_window=100)
    result = measure(folder, batch=1, prompt=530, new_tokens=1, precision="fp32")
    assert (result.status, result.checks, result.tpot_ms) == ("ok", 1, None)


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton runs for real here")
def test_an_interpreted_backend_is_checked_and_not_timed(folder):
    pytest.importorskip("triton")
    result = measure(folder, backend="rms_norm:triton")
    assert (result.status, result.checks_passed, result.ttft_ms) == ("ok", 3, None)
    assert "not timed" in result.warnings[0]


def test_compile_traces_the_whole_step_once(folder, monkeypatch):
    graphs, compile = [], torch.compile

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=counting, **options))
    result = measure(folder, compile=True)
    assert (result.status, len(graphs)) == ("ok", 1)
    assert result.metrics["compile_ms"] > 0


def test_quantised_real_weights_report_their_change_in_perplexity(save_model, load):
    folder, peer = save_model()
    tokenizer = Tokenizer(folder)
    tokens = torch.tensor([tokenizer.encode(text)[:128] for text in sample_texts()])
    unquantised = peer(tokens, labels=tokens).loss.exp().item()
    assert perplexity(load(folder), tokenizer) == pytest.approx(unquantised, rel=1e-4)
    metrics = measure(folder, real_weights=True, quantization="int4", precision="fp32").metrics
    assert metrics["perplexity_change"] == pytest.approx(metrics["perplexity"] / unquantised - 1, abs=1e-4)
    assert 1e-3 < abs(metrics["perplexity_change"]) < 0.5
    assert "perplexity" not in measure(folder, quantization="int4").metrics


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"gpus": 2}, "one device"),
        ({"precision": "tf32"}, "not in tf32"),
        ({"kv_dtype": "fp8"}, "leave kv_dtype out"),
        ({"quantization": "fp8"}, "no fp8 weights"),
    ],
)
def test_what_the_engine_lacks_is_refused(folder, fields, message):
    with pytest.raises(SteptimeError, match=message):
        measure(folder, **fields)


def test_a_cpus_prediction_unpacks_no_weights_just_as_its_prefill_does_not(cpp, folder, load, tmp_path, monkeypatch):
    device = tmp_path / "cpu.toml"
    device.write_text(
        'type = "cpu"\ngeneration = "cpu"\nfp32_tflops = 0.2\nmemory_mib = 8000\nmemory_gbps = 33\nsms = 2\nl2_mb = 8\n'
    )
    case = Generate(model=str(folder), engine="native", prompt=40, quantization="int4", precision="fp32")

    def roles(device):
        return {launch.role for stage in prepare(case.replace(device=device)).graph.stages for launch in stage.launches}

    assert "dequantize" in roles("h100-sxm") - roles(str(device))
    monkeypatch.setitem(cpp_kernels.BACKEND.kernels, "dequant", lambda *_: pytest.fail("the weights were unpacked"))
    engine.NativeEngine(load(folder, quantization="int4"), 1, 40).prefill([[1] * 40])
