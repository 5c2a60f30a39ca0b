import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steptime import Generate, SteptimeError
from steptime.api.predict import explain, predict, predict_cases, remedies
from steptime.graph.shard import splits_over
from steptime.prediction.job import prepare
from steptime.spec.device import load_device
from steptime.spec.models.catalogue import catalogue_names
from steptime.spec.models.load import load_architecture

GIB = 2**30
ENGINES = ("vllm", "sglang", "trtllm", "transformers", "native")


def case(model="llama-3.1-8b", device="h100-sxm", **fields):
    return Generate(model=model, device=device, **fields)


def memory(*model, **fields):
    return prepare(case(*model, **fields)).graph.memory.parts


def decode_bytes(role, *model, **fields):
    launches = prepare(case(*model, **fields)).graph.stages[-1].launches
    return sum(launch.op.bytes * launch.calls for launch in launches if launch.role == role)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_metrics_agree_with_each_other(engine):
    result = predict(case(engine=engine, batch=4, new_tokens=100))
    assert result.total_ms == pytest.approx(result.ttft_ms + 99 * result.tpot_ms)
    assert result.tokens_per_s == pytest.approx(4000 / result.tpot_ms)
    assert (result.kv_tokens is not None) == (engine in ("vllm", "sglang", "trtllm"))


@pytest.mark.parametrize("engine", ENGINES)
def test_one_new_token_has_no_decode(engine):
    result = predict(case(engine=engine, new_tokens=1))
    assert (result.total_ms, result.tpot_ms, result.tokens_per_s) == (result.ttft_ms, None, None)


def test_every_catalogue_model_is_answered_on_every_engine():
    results = predict_cases(case(name, engine=engine, batch=2) for name in catalogue_names() for engine in ENGINES)
    assert all(result.status in ("ok", "oom") and 0 < result.mfu < 1 for result in results)


# Logged by vLLM 0.19 on an H100 at a share of 0.95, in the llm-d planner's accuracy study.
@pytest.mark.parametrize(
    ("model", "fields", "logged"),
    [
        ("llama-3.1-8b", {}, 476_016),
        ("llama-3.1-8b", {"kv_dtype": "fp8"}, 952_032),
        ("llama-3.1-8b", {"precision": "fp32"}, 175_296),
        ("llama-3.1-8b", {"quantization": "fp8"}, 64.61 * 8192),
        ("qwen2.5-7b", {}, 1_096_000),
        ("qwen3-14b", {}, 36.18 * 8192),
    ],
)
def test_the_cache_holds_what_vllm_logs(model, fields, logged):
    result = predict(case(model, engine_version="0.19.0", memory_utilization=0.95, max_len=8192, **fields))
    assert result.kv_tokens == pytest.approx(logged, rel=0.01)
    assert result.max_concurrency == result.kv_tokens // 8192


def test_the_cache_holds_what_sglang_logs():
    # vllm-project/vllm issue 21348
    fields = {"engine": "sglang", "gpus": 4, "quantization": "fp8", "memory_utilization": 0.93}
    assert predict(case("qwen3-235b-a22b", **fields)).kv_tokens == pytest.approx(367_404, rel=0.05)


def test_a_cache_too_small_for_max_len_names_the_longest_that_fits():
    long = case(device="rtx-4090", max_len=131072)
    result = predict(long)
    assert (result.fits, result.status, result.max_concurrency) == (False, "oom", 0)
    longest = int(re.search(r"max_len (\d+) would fit", result.message)[1])
    assert predict(long.replace(max_len=longest)).fits
    assert not predict(long.replace(max_len=longest + 1)).fits
    assert remedies(long)[0].changes.keys() == {"max_len"}
    assert f"--max-model-len {longest}" in predict(case(device="rtx-4090")).warnings[0]


def test_weights_that_leave_no_cache():
    result = predict(case("llama-3.1-70b"))
    assert (result.fits, result.kv_tokens) == (False, 0)
    assert "131.4 GiB of weights" in result.message


@pytest.mark.parametrize(("engine", "version"), [("vllm", "0.19"), ("sglang", None)])
def test_a_share_that_leaves_no_room_for_the_context(engine, version):
    greedy = case(engine=engine, engine_version=version, memory_utilization=1.0)
    result = predict(greedy)
    assert not result.fits
    assert predict(greedy.replace(memory_utilization=result.message.rpartition(" ")[2])).fits


def test_a_batch_beyond_the_cache_runs_in_waves():
    one = case(prompt=8000, new_tokens=192)
    held = int(predict(one).max_concurrency)
    full, triple = (predict(one.replace(batch=waves * held)) for waves in (1, 3))
    assert not full.warnings
    assert triple.fits
    assert "3 waves" in triple.warnings[0]
    assert triple.total_ms == pytest.approx(3 * full.total_ms)
    assert triple.ttft_ms == pytest.approx(2 * full.total_ms + full.ttft_ms)
    assert (triple.tpot_ms, triple.tokens_per_s) == pytest.approx((full.tpot_ms, full.tokens_per_s))


def test_a_servers_memory_parts_add_up_to_its_claim():
    parts, result = (answer(case(batch=8, memory_utilization=0.9)) for answer in (explain, predict))
    assert sum((parts.memory | parts.overhead).values()) == pytest.approx(result.reserved_memory_bytes)
    assert 0.89 < result.reserved_memory_bytes / load_device("h100-sxm").memory_bytes < 0.92


@pytest.mark.parametrize(
    ("model", "gpus", "per_request"),
    [
        ("llama-3.1-8b", 1, 4096 * 32 * 2 * 8 * 128 * 2),
        ("llama-3.1-8b", 8, 4096 * 32 * 2 * 1 * 128 * 2),
        # Beyond one KV head a GPU, they are copied.
        ("llama-3.1-8b", 16, 4096 * 32 * 2 * 1 * 128 * 2),
        # head_dim is 128, though hidden / heads is 64.
        ("qwen3-0.6b", 1, 4096 * 28 * 2 * 8 * 128 * 2),
        # Every GPU holds the whole latent.
        ("deepseek-v2-lite", 2, 4096 * 27 * 576 * 2),
        ("deepseek-v3.2", 32, 4096 * 61 * (576 * 2 + 132)),
        ("gpt-oss-20b", 1, (4096 + 128) * 12 * 2 * 8 * 64 * 2),
        ("qwen3.5-27b", 1, 4096 * 16 * 2 * 4 * 256 * 2 + 48 * (48 * 128 * 128 * 4 + 10240 * 3 * 2)),
    ],
)
def test_what_a_further_request_adds_to_the_cache(model, gpus, per_request):
    one, two = (memory(model, gpus=gpus, batch=batch, prompt=4000, new_tokens=96)["kv_cache"] for batch in (1, 2))
    assert two - one == per_request


@pytest.mark.parametrize(
    ("model", "fields", "gib"),
    [
        # As vLLM 0.19 logs them.
        ("llama-3.1-8b", {}, 14.99),
        ("llama-3.1-8b", {"gpus": 4}, 3.77),
        ("llama-3.1-8b", {"quantization": "fp8"}, 8.49),
        # The sizes of the published checkpoints.
        ("gpt-oss-20b", {"engine": "transformers"}, 12.8),
        ("gpt-oss-120b", {"engine": "transformers"}, 60.8),
        ("gpt-oss-20b", {"quantization": "none"}, 20.9e9 * 2 / GIB),
    ],
)
def test_weights(model, fields, gib):
    assert memory(model, **fields)["weights"] == pytest.approx(gib * GIB, rel=0.01)


@pytest.mark.parametrize(
    ("model", "gpus", "words"),
    [
        (
            "llama-3.1-8b",
            3,
            "32 heads are not divisible by the tensor-parallel size 3; set gpus to 1, 2, 4, 8, 16 or 32",
        ),
        ("qwen2.5-7b", 7, "4 KV heads are not divisible"),
    ],
)
def test_heads_must_divide(model, gpus, words):
    with pytest.raises(SteptimeError, match=words):
        predict(case(model, gpus=gpus))


def test_formats_that_the_device_lacks():
    with pytest.raises(SteptimeError, match="no bf16"):
        predict(case("gpt2", "v100-pcie-32gb"))
    with pytest.raises(SteptimeError, match="no fp8"):
        predict(case(device="a100-sxm-80gb", precision="fp8"))
    # fp8 weights alone are unpacked, which speeds decoding and not prefill.
    plain, packed = (predict(case(device="a100-sxm-80gb", prompt=4096, quantization=kind)) for kind in ("none", "fp8"))
    assert packed.tpot_ms < 0.8 * plain.tpot_ms
    assert packed.ttft_ms >= 0.98 * plain.ttft_ms


def test_a_batch_reads_only_the_experts_that_it_touches():
    all_experts = 48 * 128 * 3 * 2048 * 768 * 2
    read = [decode_bytes("experts", "qwen3-30b-a3b", "b200", batch=batch) / all_experts for batch in (1, 16, 128)]
    # Requests favour the same experts, so n of them touch as many as n ** 0.7 would at random.
    assert read == pytest.approx([8 / 128, 1 - (15 / 16) ** 7, 1 - (15 / 16) ** 30], rel=0.02)


@pytest.mark.parametrize(("model", "gpus"), [("mistral-7b", 1), ("deepseek-v3.2", 8)])
def test_windows_and_sparse_attention_bound_the_keys_read(model, gpus):
    short, long = (decode_bytes("attention", model, "b200", gpus=gpus, prompt=prompt) for prompt in (8000, 30000))
    assert short == long > decode_bytes("attention", model, "b200", gpus=gpus, prompt=1000)


def test_chunked_prefill_bounds_activations():
    assert memory(prompt=100_000)["activations"] == memory(prompt=100)["activations"]
    assert memory(engine="native", prompt=100_000)["activations"] > 10 * GIB


def test_what_an_engine_cannot_run_is_said():
    assert (
        "cannot run mixtral models or several GPUs"
        in predict(case("mixtral-8x7b", engine="native", gpus=2)).warnings[0]
    )
    assert "stacked experts" in predict(case("mixtral-8x7b", engine="transformers", quantization="int4")).warnings[0]


MODELS = (
    *("llama-3.2-1b", "llama-3.1-8b", "gemma-3-4b", "qwen3-30b-a3b", "gpt-oss-20b", "llama-4-scout-17b-16e"),
    *("deepseek-v2-lite", "deepseek-v3.2", "qwen3.5-27b", "nemotron-3-nano-30b-a3b", "gemma-4-26b-a4b"),
)
SIZES = st.integers(1, 40) | st.integers(1, 20_000)
CASES = st.builds(
    case,
    st.sampled_from(MODELS),
    st.sampled_from(["h100-sxm", "a100-sxm-80gb", "l40s", "b200"]),
    engine=st.sampled_from(ENGINES),
    gpus=st.sampled_from([1, 2, 8]),
    quantization=st.sampled_from([None, "int8", "int4", "fp8"]),
    compile=st.booleans(),
    batch=st.integers(1, 300),
    prompt=SIZES,
    new_tokens=SIZES,
).filter(lambda drawn: splits_over(load_architecture(drawn.model), drawn.gpus))


@settings(max_examples=150)
@given(CASES, st.sampled_from(["batch", "prompt", "new_tokens"]))
def test_more_work_never_takes_less_time_or_memory(small, field):
    size = getattr(small, field)
    results = predict_cases(small.replace(**{field: larger}) for larger in (size, size + 1, 2 * size + 1))
    for less, more in pairwise(results):
        for metric in ("total_ms", "ttft_ms", "peak_memory_bytes", "reserved_memory_bytes"):
            assert more.metrics[metric] >= less.metrics[metric] * (1 - 1e-9), metric


@settings(max_examples=100)
@given(CASES)
def test_no_rate_beats_the_datasheet(drawn):
    job, result = prepare(drawn), predict(drawn)
    device, model = job.device, job.architecture
    assert (
        job.graph.model_flops / drawn.gpus / (result.total_ms / 1e3) < (device.fp8_tflops or device.bf16_tflops) * 1e12
    )
    if result.tpot_ms:
        # Each step reads the active weights, at half a byte each at the least, but only a row of the embedding.
        least_bytes = (model.active_params - model.vocab * model.hidden) / 2 / drawn.gpus
        assert least_bytes / (result.tpot_ms / 1e3) < device.memory_gbps * 1e9


def test_a_cpu_runs_no_server(tmp_path):
    path = tmp_path / "cpu.toml"
    path.write_text(
        'type = "cpu"\ngeneration = "cpu"\nfp32_tflops = 0.2\nmemory_mib = 8000\nmemory_gbps = 33\nsms = 2\nl2_mb = 8\n'
    )
    with pytest.raises(SteptimeError, match="GPUs only"):
        predict(case("smollm2-135m", str(path)))
    eager, native = (predict(case("smollm2-135m", str(path), engine=engine)) for engine in ("transformers", "native"))
    assert eager.tpot_ms > native.tpot_ms > 4 * 134e6 / 33e6


@pytest.mark.parametrize("engine", ENGINES)
def test_the_largest_sizes_are_still_answered(engine):
    result = predict(case(engine=engine, batch=10**18, prompt=10**18, new_tokens=10**18))
    assert result.fits is False
    assert result.total_ms < float("inf")


@pytest.mark.parametrize(("batch", "unpacked"), [(1, False), (4, False), (256, True)])
def test_bitsandbytes_unpacks_4_bit_weights_only_for_a_large_batch(batch, unpacked):
    assert (decode_bytes("dequantize", engine="transformers", quantization="int4", batch=batch) > 0) == unpacked


@pytest.mark.parametrize(("model", "logged_gib"), [("gpt-oss-120b", 65.97), ("gpt-oss-20b", 13.72)])
def test_a_server_pads_mxfp4_experts(model, logged_gib):
    """As vLLM logs them; see github.com/vllm-project/vllm/issues/23278."""
    assert memory(model)["weights"] / GIB == pytest.approx(logged_gib, rel=0.01)


def test_gpt_oss_120b_barely_starts_on_one_h100():
    assert not predict(case("gpt-oss-120b", engine_version="0.11.0", max_len=131072)).fits
    assert "starts narrowly" in predict(case("gpt-oss-120b", engine_version="0.11.0", max_len=4096)).warnings[-1]
    assert not predict(case("gpt-oss-120b", "h200-sxm", max_len=4096)).warnings


def test_set_ups_that_a_server_refuses_are_warned_of():
    assert "width of 192" in predict(case("minimax-m2.5", gpus=8, max_len=4096)).warnings[0]
    assert not predict(case("minimax-m2.5", gpus=4, max_len=4096)).warnings
    assert "does not run" in predict(case("qwen2.5-0.5b", "p100-pcie-16gb", precision="fp16")).warnings[0]


def test_sglang_splits_its_cache_between_tokens_and_states():
    """As it logs them for this set-up: 330,323 tokens and 124 state slots."""
    hybrid = case("qwen3.5-27b", engine="sglang", engine_version="0.5.9", quantization="fp8", memory_utilization=0.85)
    assert predict(hybrid).kv_tokens == pytest.approx(330_323, rel=0.1)
    assert predict(hybrid).max_concurrency == pytest.approx(124 / 3, rel=0.1)
    assert predict(hybrid.replace(engine_version="1.0.1")).max_concurrency == pytest.approx(124 / 5, rel=0.1)


def test_sglang_keeps_every_token_in_gemmas_sliding_layers():
    long = case("gemma-3-27b", max_len=131072)
    assert predict(long).fits
    assert not predict(long.replace(engine="sglang")).fits


@pytest.mark.parametrize(("device", "quantization", "blocks"), [("h100-sxm", "fp8", 856), ("rtx-pro-6000", None, 556)])
def test_vllm_needs_a_state_block_for_each_request_that_it_admits(device, quantization, blocks):
    """As pulls 551 and 831 of github.com/vllm-project/recipes report them."""
    hybrid = case("qwen3.5-27b", device, quantization=quantization, memory_utilization=0.95, max_len=262144)
    advice = re.search(r"--max-num-seqs of about (\d+)", " ".join(predict(hybrid).warnings))
    assert 0.7 * blocks < int(advice[1]) <= blocks


def test_pcie_cards_spend_little_on_communication_buffers():
    """github.com/vllm-project/vllm/issues/13061: 8.69 GiB of cache, at 96 KiB a token."""
    result = predict(
        case("qwen2.5-14b", "rtx-4090", gpus=2, engine_version="0.7", memory_utilization=0.98, max_len=32768)
    )
    assert result.kv_tokens * 96 / 2**20 == pytest.approx(8.69, rel=0.05)
