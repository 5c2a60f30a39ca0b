"""One GPU's arithmetic and traffic in a training step. A matmul costs 2 FLOPs for each weight and token."""

from functools import partial

import pytest
import small_models as m

from steptime.ops.attention import FusedAttention
from steptime.ops.gemm import Gemm
from steptime.ops.stream import Stream

BATCH, SEQ, RANK = 4, 256, 8
TOKENS = BATCH * SEQ
CAUSAL_FLOPS = m.attention_flops(BATCH * m.keys_seen(1, SEQ))
# A is [rank, inputs] and B is [outputs, rank]: q and o, k and v, then the MLP's three.
ADAPTER_PARAMS = (
    m.LAYERS * RANK * (2 * (m.HIDDEN + m.QUERY_WIDTH) + 2 * (m.HIDDEN + m.KV_WIDTH) + 3 * (m.HIDDEN + m.MLP))
)


@pytest.fixture
def train(lower):
    return partial(lower, "train", batch=BATCH, seq=SEQ)


@pytest.mark.parametrize(("phase", "matmuls"), [("forward", 1), ("forward-backward", 3), ("step", 3)])
def test_a_trained_weight_takes_one_matmul_forward_and_two_backward(train, phase, matmuls):
    work = train(m.LLAMA, phase=phase)
    assert work.of(Gemm, stage="forward backward").flops == matmuls * 2 * TOKENS * m.LAYER_WEIGHTS
    assert work.of(Gemm, role="lm_head").flops == matmuls * 2 * TOKENS * m.HEAD_WEIGHTS
    assert bool(work.of(stage="optimizer").calls) == (phase == "step")


def test_a_projection_reads_its_input_and_weight_and_writes_its_output(train):
    values = TOKENS * m.MLP + m.MLP * m.HIDDEN + TOKENS * m.HIDDEN
    for precision, size in (("bf16", 2), ("fp32", 4)):
        assert train(m.LLAMA, precision=precision).of(Gemm, stage="forward", role="down_proj").bytes == (
            m.LAYERS * values * size
        )


@pytest.mark.parametrize(("precision", "dtype"), [("amp-bf16", "bf16"), ("tf32", "tf32"), ("fp8", "fp8")])
def test_the_layers_multiply_in_the_format_of_the_precision(train, precision, dtype):
    work = train(m.LLAMA, precision=precision)
    assert work.of(Gemm, stage="forward backward", dtype=dtype).flops == 6 * TOKENS * m.LAYER_WEIGHTS


@pytest.mark.parametrize("attention", ["sdpa", "flash"])
def test_fused_attention_skips_masked_pairs_and_recomputes_scores_in_backward(train, attention):
    work = train(m.LLAMA, attention=attention)
    forward = work.of(FusedAttention, stage="forward")
    assert forward.flops == CAUSAL_FLOPS
    # Queries, output, keys and values, in 2 bytes each. The scores never reach memory.
    assert forward.bytes == m.LAYERS * TOKENS * (2 * m.QUERY_WIDTH + 2 * m.KV_WIDTH) * 2
    # The scores again and the gradients of Q, K, V and the probabilities: five products against the forward's two.
    assert work.of(FusedAttention, stage="backward").flops == CAUSAL_FLOPS * 5 / 2


def test_eager_attention_multiplies_every_pair_and_writes_the_scores(train):
    work = train(m.LLAMA, attention="eager")
    every_pair = m.attention_flops(BATCH * SEQ * SEQ)
    assert work.of(Gemm, role="attention", stage="forward").flops == every_pair
    assert work.of(Gemm, role="attention", stage="backward").flops == 2 * every_pair
    assert not work.of(FusedAttention).calls
    # Scale and mask in bf16 (4 bytes each), cast up and down (6 each), softmax in fp32 (8). Q, K and V add a little.
    scores = m.LAYERS * BATCH * m.HEADS * SEQ * SEQ
    assert 28 * scores <= work.of(Stream, role="attention", stage="forward").bytes < 35 * scores


def test_only_flash_attention_skips_the_keys_outside_a_window(train):
    flash, sdpa = (train(m.SLIDING, attention=name).of(FusedAttention, stage="forward") for name in ("flash", "sdpa"))
    assert flash.flops == m.attention_flops(BATCH * m.keys_seen(1, SEQ, m.WINDOW))
    assert sdpa.flops == m.attention_flops(BATCH * SEQ * SEQ)


def test_checkpointing_runs_the_layers_forward_once_more(train):
    work = train(m.LLAMA, checkpointing=True)
    assert work.of(Gemm, stage="backward").flops == (2 + 4) * TOKENS * m.LAYER_WEIGHTS
    assert work.of(FusedAttention, stage="backward", backward=False).flops == CAUSAL_FLOPS
    assert work.of(Gemm, role="lm_head").flops == 6 * TOKENS * m.HEAD_WEIGHTS


def test_only_the_end_of_a_layer_may_be_left_out_of_a_replay(train):
    """Checkpointing can stop at the last saved tensor, which is the input of down_proj."""
    stages = train(m.LLAMA, checkpointing=True).graph.stages
    always = [stage for stage in stages if stage.name == "backward" and not stage.scaled_by]
    flops = sum(
        stage.repeats * launch.calls * launch.op.flops
        for stage in always
        for launch in stage.launches
        if isinstance(launch.op, Gemm)
    )
    assert flops == 6 * TOKENS * m.LAYER_WEIGHTS - 2 * TOKENS * m.LAYERS * m.MLP * m.HIDDEN


@pytest.mark.parametrize("checkpointing", [False, True])
def test_model_flops_count_all_gpus_and_no_recomputation(train, checkpointing):
    graph = train(m.LLAMA, checkpointing=checkpointing, gpus=2, accumulation=3).graph
    assert graph.tokens == 2 * 3 * TOKENS
    assert graph.model_flops == pytest.approx(
        2 * 3 * (6 * TOKENS * (m.LAYER_WEIGHTS + m.HEAD_WEIGHTS) + 3 * CAUSAL_FLOPS)
    )


def test_accumulation_repeats_the_passes_but_not_the_optimizer(train):
    work = train(m.LLAMA, accumulation=5)
    assert work.of(Gemm).flops == 5 * 6 * TOKENS * (m.LAYER_WEIGHTS + m.HEAD_WEIGHTS)
    assert work.of(stage="optimizer").bytes == pytest.approx(7 * 2 * m.PARAMS)
    # Every micro-step but the first reads two gradients and writes their sum.
    assert work.of(role="accumulate").bytes == pytest.approx(4 * 3 * 2 * m.PARAMS)


@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_a_frozen_weight_needs_no_gradient_and_an_adapter_does(train, method):
    work = train(m.LLAMA, method=method, lora_rank=RANK)
    assert work.of(Gemm, role="lora").flops == 6 * TOKENS * ADAPTER_PARAMS
    assert work.of(Gemm).flops == 4 * TOKENS * (m.LAYER_WEIGHTS + m.HEAD_WEIGHTS) + 6 * TOKENS * ADAPTER_PARAMS
    # peft keeps adapters in fp32.
    assert work.of(stage="optimizer").bytes == pytest.approx(7 * 4 * ADAPTER_PARAMS)


def test_only_the_targets_get_adapters(train):
    params = m.LAYERS * RANK * ((m.HIDDEN + m.QUERY_WIDTH) + (m.HIDDEN + m.KV_WIDTH))
    work = train(m.LLAMA, method="lora", lora_rank=RANK, lora_targets="q_proj+v_proj")
    assert work.of(Gemm, role="lora").flops == 6 * TOKENS * params


@pytest.mark.parametrize(("checkpointing", "passes"), [(False, 2), (True, 3)])
def test_qlora_unpacks_every_weight_in_every_pass(train, checkpointing, passes):
    # Half a byte read and two written for each weight. Its scales add a few percent.
    least = passes * m.LAYER_WEIGHTS * 2.5
    assert least < train(m.LLAMA, method="qlora", checkpointing=checkpointing).of(role="dequantize").bytes < 1.1 * least


def test_autocast_copies_each_weight_down_and_its_gradient_up(train):
    """The copies of activations grow with the batch, so two batches give what is left at none."""
    one, two = (train(m.LLAMA, precision="amp-bf16", batch=batch).of(role="cast").bytes for batch in (1, 2))
    assert 2 * one - two == pytest.approx(2 * (4 + 2) * (m.LAYER_WEIGHTS + m.HEAD_WEIGHTS))


@pytest.mark.parametrize(
    ("optimizer", "precision", "bytes_a_param"),
    [
        # Read the weight and the gradient, and write the weight.
        ("sgd", "bf16", 3 * 2),
        # Also read and write two moments.
        ("adamw-fused", "bf16", 7 * 2),
        ("adamw-fused", "amp-bf16", 7 * 4),
        # On fp32 master weights, with the gradient cast up before and the weight cast down after.
        ("adamw-fused", "mixed-bf16", 7 * 4 + 2 * (4 + 2)),
        # torch's _multi_tensor_adam: mul_, lerp_, mul_, addcmul_, sqrt, div_, add_ and addcdiv_.
        ("adamw", "bf16", (2 + 3 + 2 + 3 + 2 + 2 + 2 + 4) * 2),
        # Two moments of one byte, each with an fp32 scale for 256 values, read and written.
        ("adamw-8bit", "bf16", 3 * 2 + 2 * 2 * (1 + 4 / 256)),
        ("paged-adamw-8bit", "bf16", 3 * 2 + 2 * 2 * (1 + 4 / 256)),
    ],
)
def test_an_optimizers_traffic(train, optimizer, precision, bytes_a_param):
    work = train(m.LLAMA, optimizer=optimizer, precision=precision)
    assert work.of(stage="optimizer").bytes == pytest.approx(bytes_a_param * m.PARAMS)


@pytest.mark.parametrize(("loss", "matmuls"), [("plain", 3), ("fused", 3), ("chunked", 4)])
def test_only_a_chunked_loss_computes_its_logits_twice(train, loss, matmuls):
    assert train(m.LLAMA, loss=loss).of(Gemm, role="lm_head").flops == matmuls * 2 * TOKENS * m.HEAD_WEIGHTS


def test_a_losss_traffic(train):
    plain, fused = (train(m.LLAMA, loss=loss).of(role="loss").bytes / (TOKENS * m.VOCAB) for loss in ("plain", "fused"))
    # Cast up (6), log-softmax (8), its zeroed gradient (4), its backward (12) and cast down (6). Each softmax kernel
    # may read a long row once more (4).
    assert 36 <= plain <= 44.01
    # Two reads of the bf16 logits, and their gradient written over them.
    assert fused == pytest.approx(6, rel=0.01)


def test_a_gated_mlp_and_the_residual_stream_move_their_tensors(train):
    forward = train(m.LLAMA).of(Stream, stage="forward")
    # silu reads one tensor and writes one, and the product reads two and writes one.
    assert forward.of(role="activation").bytes == m.LAYERS * TOKENS * m.MLP * 5 * 2
    assert forward.of(role="residual").bytes == m.LAYERS * 2 * TOKENS * m.HIDDEN * 3 * 2


def test_rms_norm_moves_what_its_eager_kernels_do(train):
    # Cast up (6), square (8), mean (4), scale (8), cast down (6), and the weight's product (4).
    moved = train(m.LLAMA).of(role="norm", stage="forward").bytes
    assert moved == pytest.approx(m.LAYERS * 2 * TOKENS * m.HIDDEN * 36, rel=0.02)


def test_a_token_passes_through_only_its_active_experts(train):
    work = train(m.MIXTRAL)
    assert work.of(Gemm, role="experts").flops == 6 * TOKENS * m.LAYERS * m.ACTIVE * m.MLP_WEIGHTS
    assert work.of(Gemm, role="router").flops == 6 * TOKENS * m.LAYERS * m.HIDDEN * m.EXPERTS
    # The optimizer updates all of them.
    params = m.PARAMS + m.LAYERS * ((m.EXPERTS - 1) * m.MLP_WEIGHTS + m.HIDDEN * m.EXPERTS)
    assert work.of(stage="optimizer").bytes == pytest.approx(7 * 2 * params)


def test_latent_attention_expands_to_whole_heads(train):
    work = train(m.LATENT)
    assert work.of(Gemm, stage="forward backward").flops == 6 * TOKENS * m.LAYERS * (m.LATENT_WEIGHTS + m.MLP_WEIGHTS)
    pairs = m.LAYERS * m.HEADS * BATCH * m.keys_seen(1, SEQ)
    assert work.of(FusedAttention, stage="forward").flops == pairs * 2 * (m.NOPE_DIM + m.ROPE_DIM + m.V_DIM)


def test_a_recurrent_layers_work_is_linear_in_the_length(train):
    work, longer = train(m.RECURRENT), train(m.RECURRENT, seq=4 * SEQ)
    scan = work.of(Gemm, role="scan", stage="forward").flops
    assert work.of(Gemm, stage="forward").flops - scan == 2 * TOKENS * m.LAYERS * (m.RECURRENT_WEIGHTS + m.MLP_WEIGHTS)
    # The delta rule reads the state with the key, updates it, and reads it with the query. Chunks add to that.
    recurrence = 3 * 2 * TOKENS * m.LAYERS * m.STATE_VALUES
    assert recurrence <= scan < 4 * recurrence
    assert work.of(Gemm, role="scan", stage="backward").flops >= 2 * scan
    assert longer.of(Gemm).flops == 4 * work.of(Gemm).flops
