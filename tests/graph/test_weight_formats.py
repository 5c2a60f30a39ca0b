"""What each weight format takes, and what each generation multiplies it in."""

from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import steptime
from steptime import Generate, SteptimeError
from steptime.graph.workloads.generate import replica_of
from steptime.ops.gemm import Gemm
from steptime.prediction.job import prepare
from steptime.spec.engines import GENERATE_ENGINES

NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
# The tiny Llama's matrices, and all its parameters.
ATTENTION, MLP = 2 * 64 * (64 + 32 + 32 + 64), 2 * 3 * 64 * 160
PARAMS = ATTENTION + MLP + 2 * 320 * 64 + 5 * 64


def replica(model, device="h100-sxm", **fields):
    job = prepare(Generate(model=model, device=device, **fields))
    return replica_of(job.case, job.architecture, job.device)


def products(model, device, **fields):
    """The formats of the activations and of the weights, by role."""
    found = defaultdict(set)
    for stage in prepare(Generate(model=model, device=device, prompt=16, new_tokens=2, **fields)).graph.stages:
        for op, role, _ in stage.launches:
            if isinstance(op, Gemm):
                found[role].add((op.dtype, op.weight_dtype))
    return found


@pytest.mark.parametrize(
    ("algorithm", "device", "dtype"),
    [
        ("NVFP4", "b200", "fp4"),
        ("NVFP4", "rtx-5090", "fp4"),
        ("NVFP4", "h100-sxm", "bf16"),
        ("NVFP4", "mi355x", "bf16"),
        ("W4A16_NVFP4", "b200", "bf16"),
        ("MXFP4", "b200", "fp4"),
        ("MXFP4", "mi355x", "fp4"),
        ("MXFP4", "rtx-5090", "bf16"),
        ("FP8", "h100-sxm", "fp8"),
        ("FP8", "a100-sxm-80gb", "bf16"),
    ],
)
def test_a_device_multiplies_natively_or_widens(config_file, algorithm, device, dtype):
    model = config_file("llama", quantization_config=NVFP4 | {"quant_algo": algorithm, "ignore": ["self_attn"]})
    found = products(model, device)
    assert found["down_proj"] == {(dtype, algorithm.lower().removeprefix("w4a16_"))}
    assert found["o_proj"] == found["lm_head"] == {("bf16", None)}


def test_weights_take_each_layers_own_bytes(config_file):
    layers = {"self_attn": "FP8", "model.layers.0.mlp": "NVFP4", "lm_head": "W4A16_NVFP4"}
    listed = {name: {"quant_algo": algorithm} for name, algorithm in layers.items()}
    model = config_file("llama", quantization_config={"quant_algo": "MIXED_PRECISION", "quantized_layers": listed})
    in_nvfp4 = MLP / 2 + 320 * 64
    assert replica(model).weight_bytes == ATTENTION + in_nvfp4 * 4.5 / 8 + (PARAMS - ATTENTION - in_nvfp4) * 2
    assert replica(model, quantization="none").weight_bytes == PARAMS * 2
    assert steptime.models(model)[0].weight_bytes == replica(model).weight_bytes


def test_a_matmul_reads_its_groups_scales(config_file):
    model = config_file("llama", quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32})
    decode = prepare(Generate(model=model, device="h100-sxm")).graph.stages[-1]
    (gemm,) = (op for op, role, _ in decode.launches if role == "down_proj")
    assert gemm.bytes == 160 * 64 * (4 + 20 / 32) / 8 + (160 + 64) * 2


def test_fp4_on_request_spares_attention_only_beside_experts(config_file):
    dense = replica(config_file("llama"), quantization="nvfp4")
    assert dense.weight_bytes == (ATTENTION + MLP) * 4.5 / 8 + (PARAMS - ATTENTION - MLP) * 2
    found = products("deepseek-r1", "b200", quantization="nvfp4", gpus=8)
    assert (found["experts"], found["o_proj"]) == ({("fp4", "nvfp4")}, {("bf16", None)})


def test_a_server_takes_the_checkpoints_kv_format():
    model = "llama-3.1-70b-fp8"
    assert replica(model).setup.kv_dtype == "fp8"
    for fields in ({"kv_dtype": "bf16"}, {"engine": "transformers"}, {"quantization": "none"}):
        assert replica(model, **fields).setup.kv_dtype == "bf16"


def test_nvidias_fp8_llama_70b_fits_one_h200():
    result = steptime.predict(Generate(model="nvidia/Llama-3.1-70B-Instruct-FP8", device="h200-sxm"))
    assert result.status == "ok"
    assert replica("llama-3.1-70b-fp8").weight_bytes / 2**30 == pytest.approx(68, abs=0.5)


def test_deepseek_v4_caches_a_window_and_pooled_keys():
    """Of Flash's 43 layers, 21 pool 4 tokens and have an indexer, and 20 pool 128. vLLM keeps 584 bytes a key."""
    cache = replica("deepseek-v4-flash", gpus=8, kv_dtype="fp8").request
    assert cache.bytes_at(2**20) == 43 * 128 * 584 + 2**20 * (21 * (584 + 128) / 4 + 20 * 584 / 128)


@pytest.mark.parametrize("kind", [Generate, steptime.Train])
def test_what_a_family_approximates_is_a_warning(config_file, kind):
    job = prepare(kind(model=config_file("deepseek_v4"), device="h100-sxm"))
    assert any("pooling of its keys" in warning for warning in job.graph.warnings)


@settings(max_examples=120, deadline=None)
@given(
    model=st.sampled_from(["qwen3-8b", "gpt-oss-20b", "llama-3.1-70b-fp8", "gemma-4-26b-a4b-nvfp4", "gemma-4-e2b"]),
    device=st.sampled_from(["rtx-4090", "rtx-5090", "a100-sxm-80gb", "h100-sxm", "b200", "mi355x"]),
    engine=st.sampled_from(sorted(GENERATE_ENGINES)),
    quantization=st.sampled_from([None, "none", "int8", "int4", "fp8", "nvfp4", "mxfp4"]),
    batch=st.sampled_from([1, 4]),
    prompt=st.sampled_from([512, 4096]),
)
def test_mfu_is_at_most_one(**fields):
    try:
        metrics = steptime.predict(Generate(new_tokens=1, **fields)).metrics
    except SteptimeError:
        return
    assert 0 < metrics["mfu"] <= 1
