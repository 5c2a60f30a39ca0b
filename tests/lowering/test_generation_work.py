"""One GPU's arithmetic and traffic in generation. Prefill gives the first token, and each decode step one more."""

from functools import partial

import pytest
import small_models as m

from steptime.ops.attention import FusedAttention
from steptime.ops.collective import Collective
from steptime.ops.gemm import Gemm

# An odd number of steps makes the mean length of the cache a whole number.
BATCH, PROMPT, STEPS = 4, 200, 31
PREFILL_PAIRS = BATCH * m.keys_seen(1, PROMPT)
DECODE_PAIRS = BATCH * m.keys_seen(PROMPT + 1, PROMPT + STEPS)
AFTER_ATTENTION_WEIGHTS = m.QUERY_WIDTH * m.HIDDEN + m.MLP_WEIGHTS
SERVERS = ["vllm", "sglang"]
every_engine = pytest.mark.parametrize("engine", [*SERVERS, "transformers", "native"])
servers = pytest.mark.parametrize("engine", SERVERS)


@pytest.fixture
def generate(lower):
    return partial(lower, "generate", batch=BATCH, prompt=PROMPT, new_tokens=STEPS + 1)


def weight_bytes(work):
    """A matmul's traffic with no rows is that of its weights."""
    return work.of(Gemm).total(lambda op: op._replace(m=0).bytes)


def cache_bytes(work):
    """Attention's traffic with no query heads is that of its keys and values."""
    return work.of(FusedAttention).total(lambda op: op._replace(heads=0).bytes)


@pytest.mark.parametrize("engine", [*SERVERS, "transformers"])
def test_prefill_multiplies_every_prompt_token_and_takes_logits_of_the_last(generate, engine):
    prefill = generate(m.LLAMA, engine=engine).of(stage="prefill")
    assert prefill.of(Gemm).flops == 2 * BATCH * (PROMPT * m.LAYER_WEIGHTS + m.HEAD_WEIGHTS)
    assert prefill.of(FusedAttention).flops == m.attention_flops(PREFILL_PAIRS)


def test_the_native_prefill_keeps_only_the_last_tokens_after_its_last_attention(generate):
    prefill = generate(m.LLAMA, engine="native").of(stage="prefill")
    every_token = m.LAYER_WEIGHTS - AFTER_ATTENTION_WEIGHTS
    last_token = AFTER_ATTENTION_WEIGHTS + m.HEAD_WEIGHTS
    assert prefill.of(Gemm).flops == pytest.approx(2 * BATCH * (PROMPT * every_token + last_token))
    assert prefill.of(FusedAttention).flops == pytest.approx(m.attention_flops(PREFILL_PAIRS))


@servers
def test_chunks_of_a_long_prefill_add_no_arithmetic_but_read_the_weights_again(generate, engine):
    prompt = 30_000
    prefill = generate(m.LLAMA | {"max_position_embeddings": 2**15}, engine=engine, prompt=prompt).of(stage="prefill")
    assert prefill.of(Gemm).flops == 2 * BATCH * (prompt * m.LAYER_WEIGHTS + m.HEAD_WEIGHTS)
    assert prefill.of(FusedAttention).flops == m.attention_flops(BATCH * m.keys_seen(1, prompt))
    # No server's default chunk is over 16,384 tokens.
    assert weight_bytes(prefill) >= BATCH * prompt / 2**14 * 2 * m.LAYER_WEIGHTS


@every_engine
def test_a_decode_step_reads_every_weight_and_the_whole_cache_once(generate, engine):
    decode = generate(m.LLAMA, engine=engine).of(stage="decode")
    weights = m.LAYER_WEIGHTS + m.HEAD_WEIGHTS
    assert decode.of(Gemm).flops == STEPS * 2 * BATCH * weights
    assert weight_bytes(decode) == STEPS * 2 * weights
    assert decode.of(FusedAttention).flops == m.attention_flops(DECODE_PAIRS)
    assert cache_bytes(decode) == m.LAYERS * DECODE_PAIRS * 2 * m.KV_WIDTH * 2


@every_engine
def test_one_new_token_needs_no_decode_step(generate, engine):
    assert not generate(m.LLAMA, engine=engine, new_tokens=1).of(stage="decode").calls


@every_engine
def test_model_flops_and_tokens(generate, engine):
    graph = generate(m.LLAMA, engine=engine).graph
    matmuls = 2 * BATCH * ((PROMPT + STEPS) * m.LAYER_WEIGHTS + (1 + STEPS) * m.HEAD_WEIGHTS)
    assert graph.model_flops == pytest.approx(matmuls + m.attention_flops(PREFILL_PAIRS + DECODE_PAIRS))
    assert graph.tokens == BATCH * STEPS


@servers
def test_an_fp8_cache_is_half_the_bytes(generate, engine):
    decode = generate(m.LLAMA, engine=engine, kv_dtype="fp8").of(stage="decode")
    assert cache_bytes(decode) == m.LAYERS * DECODE_PAIRS * 2 * m.KV_WIDTH


def test_a_dynamic_cache_is_copied_at_every_step(generate):
    copies = generate(m.LLAMA, engine="transformers").of(stage="decode", role="kv_cache")
    # torch.cat reads and writes both the keys and the values.
    assert copies.bytes == 2 * m.LAYERS * DECODE_PAIRS * 2 * m.KV_WIDTH * 2


def test_a_static_cache_is_read_whole_at_every_step(generate):
    decode = generate(m.LLAMA, engine="transformers", compile=True, max_len=1000).of(stage="decode")
    assert decode.of(FusedAttention).flops == m.attention_flops(STEPS * BATCH * 1000)


@every_engine
def test_decode_reads_only_a_sliding_window(generate, engine):
    decode = generate(m.SLIDING, engine=engine).of(stage="decode")
    assert cache_bytes(decode) == m.LAYERS * STEPS * BATCH * m.WINDOW * 2 * m.KV_WIDTH * 2


@servers
def test_a_servers_prefill_skips_keys_outside_the_window(generate, engine):
    prefill = generate(m.SLIDING, engine=engine).of(FusedAttention, stage="prefill")
    assert prefill.flops == m.attention_flops(BATCH * m.keys_seen(1, PROMPT, m.WINDOW))


@pytest.mark.parametrize("engine", [*SERVERS, "transformers"])
@pytest.mark.parametrize("gpus", [2, 4])
def test_tensor_parallelism_splits_the_work_and_sums_after_every_block(generate, engine, gpus):
    work = generate(m.LLAMA, engine=engine, gpus=gpus)
    # A GPU needs at least one whole KV head, so beyond KV_HEADS GPUs they are copied.
    kv_width = max(m.KV_WIDTH / gpus, m.HEAD_DIM)
    layer_weights = m.LAYERS * ((2 * m.HIDDEN * m.QUERY_WIDTH + m.MLP_WEIGHTS) / gpus + 2 * m.HIDDEN * kv_width)
    for stage, tokens, logit_rows, pairs in (
        ("prefill", BATCH * PROMPT, BATCH, PREFILL_PAIRS),
        ("decode", BATCH * STEPS, BATCH * STEPS, DECODE_PAIRS),
    ):
        part = work.of(stage=stage)
        assert part.of(Gemm).flops == 2 * (tokens * layer_weights + logit_rows * m.HEAD_WEIGHTS / gpus)
        assert part.of(FusedAttention).flops == m.attention_flops(pairs) / gpus
        # Megatron-LM, section 3: one all-reduce after the embedding, and one after each attention and MLP.
        assert part.of(Collective, op="all_reduce", gpus=gpus).bytes == (1 + 2 * m.LAYERS) * tokens * m.HIDDEN * 2
        assert part.of(Collective, op="all_gather", gpus=gpus).bytes == logit_rows * m.VOCAB * 2
    assert work.of(Collective, stage="decode", op="all_reduce").calls == STEPS * (1 + 2 * m.LAYERS)
    assert cache_bytes(work.of(stage="decode")) == m.LAYERS * DECODE_PAIRS * 2 * kv_width * 2


@every_engine
def test_one_gpu_sends_nothing(generate, engine):
    assert not generate(m.LLAMA, engine=engine).of(Collective).calls


@pytest.mark.parametrize(
    ("engine", "quantization", "bytes_a_weight"),
    [
        ("vllm", "fp8", 1),
        ("vllm", "int8", 1),
        # GPTQ and AWQ keep a 16-bit scale and a 4-bit zero for each 128 weights.
        ("vllm", "int4", (4 + (16 + 4) / 128) / 8),
        ("sglang", "int4", (4 + (16 + 4) / 128) / 8),
        ("transformers", "int8", 1),
        # NF4 with double quantisation takes 4.127 bits (QLoRA, section 3).
        ("transformers", "int4", 4.127 / 8),
    ],
)
def test_quantised_layers_are_fewer_bytes_and_the_head_is_not(generate, engine, quantization, bytes_a_weight):
    decode = generate(m.LLAMA, engine=engine, quantization=quantization).of(stage="decode")
    assert weight_bytes(decode) == pytest.approx(
        STEPS * (m.LAYER_WEIGHTS * bytes_a_weight + m.HEAD_WEIGHTS * 2), rel=1e-4
    )
    assert decode.of(Gemm).flops == STEPS * 2 * BATCH * (m.LAYER_WEIGHTS + m.HEAD_WEIGHTS)


@pytest.mark.parametrize(("device", "dtype"), [("h100-sxm", "fp8"), ("a100-sxm-80gb", "bf16")])
def test_fp8_weights_multiply_in_fp8_only_where_the_device_can(generate, device, dtype):
    prefill = generate(m.LLAMA, engine="vllm", quantization="fp8", device=device).of(Gemm, stage="prefill")
    assert prefill.of(dtype=dtype, weight_dtype="fp8").flops == 2 * BATCH * PROMPT * m.LAYER_WEIGHTS


def test_the_native_engine_unpacks_weights_for_prefill_and_reads_them_packed_in_decode(generate):
    work = generate(m.LLAMA, engine="native", quantization="int8")
    # The last layer's later products have one row for each sequence, few enough to read the weights packed.
    unpacked = m.LAYER_WEIGHTS - AFTER_ATTENTION_WEIGHTS
    assert work.of(stage="prefill", role="dequantize").bytes == pytest.approx(unpacked * (1 + 2))
    assert weight_bytes(work.of(stage="decode")) == STEPS * (m.LAYER_WEIGHTS + m.HEAD_WEIGHTS)


@pytest.mark.parametrize("engine", [*SERVERS, "transformers"])
def test_one_token_reads_its_active_experts_and_a_large_batch_all(generate, engine):
    for batch, experts in ((1, m.ACTIVE), (64, m.EXPERTS)):
        decode = generate(m.MIXTRAL, engine=engine, batch=batch).of(stage="decode", role="experts")
        assert weight_bytes(decode) == STEPS * m.LAYERS * experts * m.MLP_WEIGHTS * 2


@pytest.mark.parametrize("engine", [*SERVERS, "transformers"])
def test_prefill_multiplies_each_token_by_its_active_experts(generate, engine):
    useful = 2 * BATCH * PROMPT * m.LAYERS * m.ACTIVE * m.MLP_WEIGHTS
    # A grouped kernel may be charged for partly filled tiles.
    assert useful <= generate(m.MIXTRAL, engine=engine).of(Gemm, stage="prefill", role="experts").flops < 2 * useful


@servers
def test_a_server_expands_latents_in_prefill_and_reads_them_once_in_decode(generate, engine):
    work = generate(m.LATENT, engine=engine)
    prefill, decode = work.of(stage="prefill"), work.of(stage="decode")
    weights = m.LAYERS * (m.LATENT_WEIGHTS + m.MLP_WEIGHTS)
    assert prefill.of(Gemm).flops == 2 * BATCH * (PROMPT * weights + m.HEAD_WEIGHTS)
    whole_head = m.NOPE_DIM + m.ROPE_DIM + m.V_DIM
    assert prefill.of(FusedAttention).flops == m.LAYERS * m.HEADS * PREFILL_PAIRS * 2 * whole_head
    # With kv_b_proj absorbed, a score spans the latent and the rotated key, and the value is the latent.
    assert decode.of(Gemm).flops == STEPS * 2 * BATCH * (weights + m.HEAD_WEIGHTS)
    assert decode.of(FusedAttention).flops == m.LAYERS * m.HEADS * DECODE_PAIRS * 2 * (2 * m.KV_RANK + m.ROPE_DIM)
    assert cache_bytes(decode) == m.LAYERS * DECODE_PAIRS * (m.KV_RANK + m.ROPE_DIM) * 2


def test_transformers_expands_every_cached_latent_at_every_step(generate):
    expansion = generate(m.LATENT, engine="transformers").of(Gemm, stage="decode", role="kv_b_proj")
    assert expansion.flops == 2 * DECODE_PAIRS * m.LAYERS * m.KV_UP_WEIGHTS


@pytest.mark.parametrize("engine", [*SERVERS, "transformers"])
def test_a_recurrent_step_reads_and_writes_its_state_whatever_the_prompt(generate, engine):
    short, long = (generate(m.RECURRENT, engine=engine, prompt=n).of(stage="decode") for n in (PROMPT, 10 * PROMPT))
    assert short.bytes == long.bytes
    # The state is fp32. The convolution's last inputs and the gates add a little.
    state = STEPS * BATCH * m.LAYERS * m.STATE_VALUES * 4
    assert 2 * state <= short.of(role="scan").bytes < 2.3 * state
    weights = m.LAYERS * (m.RECURRENT_WEIGHTS + m.MLP_WEIGHTS) + m.HEAD_WEIGHTS
    assert weight_bytes(short) == STEPS * 2 * weights
