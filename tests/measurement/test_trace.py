"""Traces of real, tiny models. What only a GPU's profile holds is in test_trace_cuda.py."""

import json
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch

import steptime
from steptime import Generate, SteptimeError, Train
from steptime.api.predict import explain
from steptime.formats.read import read_results
from steptime.formats.tools.agentperfbench import COLUMNS
from steptime.measurement.environment import hardware_at_hand
from steptime.measurement.timer import Rule
from steptime.measurement.trace import tracer

MODELS = Path(__file__).parents[1] / "fixtures" / "models"
LLAMA = str(MODELS / "llama.json")
#: The outputs and inputs of each projection in the fixture, which has two layers and a vocabulary of 320.
PROJECTIONS = {
    "q_proj": (64, 64),
    "k_proj": (32, 64),
    "v_proj": (32, 64),
    "o_proj": (64, 64),
    "gate": (160, 64),
    "up": (160, 64),
    "down_proj": (64, 160),
}
on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's rows are kernels, not operators")


@pytest.fixture(autouse=True)
def short_warmup(monkeypatch):
    monkeypatch.setattr(tracer, "_WARMUP", Rule(0, 0, 0, 0, min_samples=1))


def gemms(trace, stage):
    """Without RoPE's table of angles, which some versions of transformers make with a matmul."""
    rows = (row for row in trace.rows() if row["kernel_family"] == "gemm" and row["stage"] == stage)
    return Counter((row["op_type"], row["M"], row["N"], row["K"]) for row in rows if row["op_type"] != "rope")


def forward_gemms(tokens, head_tokens):
    return Counter(
        {(role, tokens, n, k): 2 for role, (n, k) in PROJECTIONS.items()} | {("lm_head", head_tokens, 320, 64): 1}
    )


def variant_of(tmp_path, name, **changes):
    path = tmp_path / f"{name}.json"
    path.write_text(json.dumps(json.loads((MODELS / f"{name}.json").read_text()) | changes))
    return str(path)


def test_every_gemm_of_a_generation_has_its_role_and_shape():
    trace = steptime.trace(Generate(model=LLAMA, batch=3, prompt=7))
    assert gemms(trace, "prefill") == forward_gemms(21, 3)
    assert gemms(trace, "decode") == forward_gemms(3, 3)
    attention = {
        tuple(row[name] for name in ("op_type", "bs", "seq", "kv_len", "n_heads", "head_dim"))
        for row in trace.rows()
        if row["kernel_family"] == "attention"
    }
    assert attention == {("attention", 3, 7, 7, 4, 16), ("attention", 3, 1, 8, 4, 16)}
    assert {row["op_type"] for row in trace.rows()} == {
        *(*PROJECTIONS, "lm_head", "embedding", "norm", "rope", "kv_cache", "attention", "activation", "residual"),
        "sampling",
    }


@pytest.mark.parametrize("checkpointing", [False, True])
def test_each_backward_gemm_belongs_to_its_projection(checkpointing):
    trace = steptime.trace(Train(model=LLAMA, batch=2, seq=11, checkpointing=checkpointing))
    forward = forward_gemms(22, 22)
    assert gemms(trace, "forward") == forward
    expected = Counter()
    for (role, m, n, k), count in forward.items():
        expected.update({(role, m, k, n): count, (role, n, k, m): count})
        # Recomputation stops at a layer's last saved tensor, which is the input of down_proj.
        expected[role, m, n, k] += count * (checkpointing and role not in ("lm_head", "down_proj"))
    assert gemms(trace, "backward") == +expected
    layouts = {row["layout"] for row in trace.rows() if row["stage"] == "backward" and row["op_type"] == "lm_head"}
    assert layouts - {None} == {"nn", "tn"}
    assert {row["op_type"] for row in trace.rows() if row["stage"] == "optimizer"} == {"optimizer"}
    assert all(row["op_type"] for row in trace.rows())


def test_adapters_are_told_from_the_frozen_weights_they_wrap():
    trace = steptime.trace(Train(model=LLAMA, seq=8, method="lora", lora_rank=4, lora_targets="v_proj"))
    assert gemms(trace, "forward") == forward_gemms(8, 8) + Counter({("lora", 8, 4, 64): 2, ("lora", 8, 32, 4): 2})
    assert [shape for role, *shape in gemms(trace, "backward") if role == "v_proj"] == [[8, 64, 32]]


def test_quantised_gemms_have_their_real_shapes():
    pytest.importorskip("bitsandbytes")
    assert gemms(steptime.trace(Generate(model=LLAMA, prompt=8, quantization="int4")), "decode") == forward_gemms(1, 1)


@pytest.mark.parametrize("backend", [None, "torch"])
def test_the_native_engine_shows_its_fused_projections(backend):
    trace = steptime.trace(Generate(model=LLAMA, prompt=20, engine="native", backend=backend))
    shapes = {"qkv_proj": (128, 64), "o_proj": (64, 64), "gate_up_proj": (320, 64), "down_proj": (64, 160)}
    head = {("lm_head", 1, 320, 64): 1}
    assert gemms(trace, "decode") == {(role, 1, *shape): 2 for role, shape in shapes.items()} | head
    # After its attention, the second of the two layers keeps only the last token.
    qkv = {("qkv_proj", 20, *shapes.pop("qkv_proj")): 2}
    later = {(role, tokens, *shape): 1 for role, shape in shapes.items() for tokens in (20, 1)}
    assert gemms(trace, "prefill") == qkv | later | head


def test_gradients_of_writes_into_views_have_roles():
    trace = steptime.trace(Train(model=str(MODELS / "deepseek_v3.json"), seq=8, phase="forward-backward"))
    assert all(kernel.role for kernel in trace.kernels)


def test_a_compiled_step_is_traced_as_it_runs_and_has_no_roles_in_the_model(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    trace = steptime.trace(Train(model=LLAMA, seq=8, compile=True))
    assert {(kernel.stage, kernel.role) for kernel in trace.kernels if kernel.role} <= {
        *(("backward", "accumulate"), ("optimizer", "optimizer"))
    }
    assert gemms(trace, "backward").total() == 2 * forward_gemms(8, 8).total()
    assert "have no role" in " ".join(trace.notes)


def test_experts_and_their_router_have_roles():
    roles = {role for role, *_ in gemms(steptime.trace(Train(model=str(MODELS / "qwen3_moe.json"), seq=8)), "backward")}
    assert roles == {"q_proj", "k_proj", "v_proj", "o_proj", "router", "experts", "lm_head"}


@on_cpu
@pytest.mark.parametrize("case", [Train(model=LLAMA, seq=9), Generate(model=LLAMA, prompt=9)])
def test_rows_sum_to_the_profilers_own_total(case, monkeypatch):
    profilers, export = [], tracer.chrome_trace
    monkeypatch.setattr(tracer, "chrome_trace", lambda profiler: profilers.append(profiler) or export(profiler))
    trace = steptime.trace(case)

    def in_operator(event):
        return bool(event) and (event.name.startswith("aten::") or in_operator(event.cpu_parent))

    total_us = sum(event.self_cpu_time_total for event in profilers[0].events() if in_operator(event))
    assert sum(row["gpu_time_duration_ms"] for row in trace.rows()) * 1e3 == pytest.approx(total_us)
    for by in ("role", "family", "stage"):
        assert sum(total.share for total in trace.totals if total.by == by) == pytest.approx(1)


def test_a_few_layers_scale_to_the_whole_model(tmp_path):
    case = Train(model=variant_of(tmp_path, "llama", num_hidden_layers=6), seq=8)
    whole, part = steptime.trace(case), steptime.trace(case, layers=2)
    calls = [{total.role: total.calls for total in trace.totals if total.by == "role"} for trace in (whole, part)]
    for role in (*PROJECTIONS, "attention", "activation", "lm_head", "loss"):
        assert calls[0][role] == calls[1][role], role
    up = next(total for total in part.totals if total.role == "up")
    assert up.time_us == pytest.approx(3 * sum(k.launch.time_us for k in part.kernels if k.role == "up"))
    layer, outer = 2 * 64 + sum(n * k for n, k in PROJECTIONS.values()), 64 + 2 * 320 * 64
    scales = {kernel.scale for kernel in part.kernels if kernel.stage == "optimizer"}
    assert list(scales) == [pytest.approx((outer + 6 * layer) / (outer + 2 * layer))]
    assert "Traced 2 of 6 layers" in " ".join(part.notes)
    assert "Traced" not in " ".join(whole.notes)


def test_unlike_layers_scale_apart(tmp_path):
    case = Generate(model=variant_of(tmp_path, "qwen3_moe", num_hidden_layers=5, mlp_only_layers=[0]), prompt=4)
    scales = {kernel.role: kernel.scale for kernel in steptime.trace(case, layers=2).kernels}
    assert (scales["down_proj"], scales["experts"]) == (1, 4)
    with pytest.raises(SteptimeError, match="use --layers 2 or more"):
        steptime.trace(case, layers=1)


def test_the_summary_puts_the_prediction_beside_each_role(tmp_path, cli):
    device = tmp_path / "mine.toml"
    device.write_text(
        f'driver_names = ["{hardware_at_hand().driver_name}"]\ntype = "cpu"\ngeneration = "cpu"\n'
        "fp32_tflops = 100\nbf16_tflops = 100\nmemory_mib = 8000\nmemory_gbps = 5000\nsms = 2\nl2_mb = 1\n"
    )
    rows = cli("trace train", LLAMA, "--seq", 8, "--device", device, "--view", "summary", "--format", "json").json
    roles = {row["role"]: row for row in rows if row["by"] == "role"}
    predicted = explain(Train(model=LLAMA, seq=8, device=str(device), precision=rows[0]["precision"])).time
    assert roles["gate"]["predicted_us"] == pytest.approx(sum(p.time_us for p in predicted if p.role == "gate_proj"))
    assert sum(row["predicted_us"] or 0 for row in roles.values()) == pytest.approx(sum(p.time_us for p in predicted))
    assert 0 < roles["gate"]["roofline_share"] < 1

    table = cli("trace generate", LLAMA, "--prompt", 8, "--device", device).out
    assert all(word in table for word in ("decode role", "roofline", "predicted", "waiting for the host"))
    assert table.startswith("The most time goes to ")
    # A path is never broken, however long.
    assert max(len(line) for line in table.splitlines() if " " in line) <= 80


@on_cpu
def test_csv_has_the_22_columns_and_imports_again(tmp_path, cli):
    timeline = tmp_path / "step.json"
    outcome = cli("trace generate", LLAMA, "--prompt", 4, "--format", "csv", "--perfetto", timeline)
    assert tuple(outcome.csv[0])[:22] == COLUMNS
    unmeasured = ("launch_block_size", "launch_grid_size", "dram_bytes_sum", "launch_registers_per_thread")
    assert {row[column] for row in outcome.csv for column in unmeasured} == {""}
    assert "under the profiler" in outcome.err

    (tmp_path / "kernels.csv").write_text(outcome.out)
    for file in (tmp_path / "kernels.csv", timeline):
        assert len(read_results(file).results) == len(outcome.csv)
    events = json.loads(timeline.read_text())["traceEvents"]
    assert {event["args"]["role"] for event in events if event["name"] == "aten::linear"} == {*PROJECTIONS, "lm_head"}


def test_tracing_leaves_transformers_as_it_was():
    from transformers.cache_utils import Cache
    from transformers.models.llama import modeling_llama

    before = Cache.update, modeling_llama.apply_rotary_pos_emb
    steptime.trace(Generate(model=LLAMA, prompt=2, new_tokens=1))
    assert (Cache.update, modeling_llama.apply_rotary_pos_emb) == before


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("train gpt2 --layers 0", "--layers must be 1 or more"),
        ("train gpt2 --gpus 2", "one device"),
        ("train gpt2 --layers 1 --compile", "drop --layers"),
        ("train gpt2 --clock-control base", "add --ncu"),
        ("train gpt2 --perfetto no/such/folder.json", "cannot write"),
        ("train gpt2 --perfetto a.json --batch 1,2", "holds one case"),
        ("train llama-3.1-405b", "trace fewer layers with --layers"),
        ("generate gpt2 --engine vllm", "not run by steptime"),
        ("generate gpt2 --ncu", "`ncu` on PATH"),
    ],
)
def test_bad_input_exits_2_with_its_cause(cli, monkeypatch, tmp_path, words, cause):
    monkeypatch.setenv("PATH", str(tmp_path))
    outcome = cli(f"trace {words}")
    assert (outcome.status, outcome.out) == (2, "")
    assert cause in outcome.err
