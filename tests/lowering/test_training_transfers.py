"""What one GPU sends in a training step (ZeRO, section 7). A collective's size is that of its whole buffer."""

from functools import partial

import pytest
import small_models as m

from steptime.ops.collective import Collective, HostCopy
from steptime.ops.gemm import Gemm

GPUS, BATCH, SEQ = 4, 2, 256
# In bf16, of weights or of gradients.
MODEL_BYTES, LAYER_BYTES = 2 * m.PARAMS, 2 * m.LAYER_PARAMS
# The layers are gathered for each pass. The embedding and the head stay gathered from forward to backward.
GATHERED_BYTES = MODEL_BYTES + LAYER_BYTES


@pytest.fixture
def train(lower):
    return partial(lower, "train", m.LLAMA, batch=BATCH, seq=SEQ, gpus=GPUS)


def sent(work):
    totals = {name: work.of(Collective, op=name).bytes for name in ("all_reduce", "reduce_scatter", "all_gather")}
    return {name: total for name, total in totals.items() if total}


def test_one_gpu_sends_nothing(train):
    assert not train(gpus=1).of(Collective | HostCopy).calls


@pytest.mark.parametrize(
    ("sharding", "expected"),
    [
        ("ddp", {"all_reduce": MODEL_BYTES}),
        ("zero1", {"all_reduce": MODEL_BYTES, "all_gather": MODEL_BYTES}),
        ("zero2", {"reduce_scatter": MODEL_BYTES, "all_gather": MODEL_BYTES}),
        ("fsdp", {"reduce_scatter": MODEL_BYTES, "all_gather": GATHERED_BYTES}),
        ("zero3", {"reduce_scatter": MODEL_BYTES, "all_gather": GATHERED_BYTES}),
    ],
)
def test_every_gradient_is_reduced_once_and_every_sharded_weight_gathered(train, sharding, expected):
    work = train(sharding=sharding)
    assert sent(work) == pytest.approx(expected)
    assert work.of(Gemm).flops == 6 * BATCH * SEQ * (m.LAYER_WEIGHTS + m.HEAD_WEIGHTS)
    # Fused AdamW passes seven times over the parameters whose state this GPU holds.
    assert work.of(stage="optimizer").bytes == pytest.approx(7 * MODEL_BYTES / (1 if sharding == "ddp" else GPUS))


@pytest.mark.parametrize(
    ("sharding", "expected"),
    [
        # no_sync puts the reduction off to the last micro-step.
        ("ddp", {"all_reduce": MODEL_BYTES}),
        ("zero1", {"all_reduce": MODEL_BYTES, "all_gather": MODEL_BYTES}),
        ("fsdp", {"reduce_scatter": MODEL_BYTES, "all_gather": 3 * GATHERED_BYTES}),
        # DeepSpeed never holds whole gradients, so it reduces after each.
        ("zero2", {"reduce_scatter": 3 * MODEL_BYTES, "all_gather": MODEL_BYTES}),
        ("zero3", {"reduce_scatter": 3 * MODEL_BYTES, "all_gather": 3 * GATHERED_BYTES}),
    ],
)
def test_accumulation(train, sharding, expected):
    assert sent(train(sharding=sharding, accumulation=3)) == pytest.approx(expected)


def test_ddp_hides_all_but_its_last_buckets_behind_the_backward_pass(lower):
    deep = m.LLAMA | {"num_hidden_layers": 20 * m.LAYERS}
    work = lower("train", deep, gpus=GPUS, sharding="ddp")
    total = 2 * (m.OUTER_PARAMS + 20 * m.LAYER_PARAMS)
    assert sent(work) == pytest.approx({"all_reduce": total})
    # bucket_cap_mb is 25.
    assert work.of(Collective).calls == pytest.approx(total / (25 * 2**20), abs=1)
    hidden = sum(launch.op.bytes * launch.calls for stage in work.graph.stages for launch in stage.overlapped)
    assert total - 2 * 25 * 2**20 < hidden < total


def test_gradients_are_reduced_in_the_weights_format(train):
    assert sent(train(sharding="ddp", precision="amp-bf16")) == pytest.approx({"all_reduce": 4 * m.PARAMS})


def test_lora_reduces_only_its_adapters_but_gathers_everything(train):
    adapter_bytes = 4 * m.LAYERS * 8 * (m.HIDDEN + m.QUERY_WIDTH)
    lora = partial(train, method="lora", lora_rank=8, lora_targets="q_proj")
    assert sent(lora(sharding="ddp")) == pytest.approx({"all_reduce": adapter_bytes})
    expected = {"reduce_scatter": adapter_bytes, "all_gather": GATHERED_BYTES + 2 * adapter_bytes}
    assert sent(lora(sharding="fsdp")) == pytest.approx(expected)


def test_a_forward_pass_gathers_once_and_reduces_nothing(train):
    assert sent(train(sharding="fsdp", phase="forward")) == pytest.approx({"all_gather": MODEL_BYTES})


def test_a_replay_uses_the_weights_gathered_for_the_backward_pass(train):
    assert sent(train(sharding="fsdp", checkpointing=True))["all_gather"] == pytest.approx(GATHERED_BYTES)


@pytest.mark.parametrize("sharding", ["ddp", "zero2", "fsdp"])
def test_collectives_span_every_gpu_and_node(train, sharding):
    launches = train(sharding=sharding, gpus=16).of(Collective).launches
    assert {(op.gpus, op.nodes) for _, _, op, _ in launches} == {(16, 2)}


@pytest.mark.parametrize("gpus", [1, GPUS])
@pytest.mark.parametrize(
    ("offload", "copies"),
    [
        # Gradients go to the host, and new weights come back.
        ("optimizer", 2),
        # Weights come for each of the two passes, and gradients go.
        ("parameters", 3),
    ],
)
def test_each_gpu_offloads_its_own_shard(train, gpus, offload, copies):
    work = train(sharding="zero3", gpus=gpus, offload=offload)
    assert work.of(HostCopy).bytes == pytest.approx(copies * MODEL_BYTES / gpus)
    assert not work.of(role="optimizer").calls


def test_offloaded_checkpoints_go_out_and_come_back(train):
    work = train(gpus=1, offload="activations", checkpointing=True)
    layer_inputs = m.LAYERS * BATCH * SEQ * m.HIDDEN * 2
    assert work.of(HostCopy, stage="forward").bytes == pytest.approx(layer_inputs)
    assert work.of(HostCopy, stage="backward").bytes == pytest.approx(layer_inputs)
