"""Experts, the distributed optimizer, the network and impossible layouts, derived from their papers and sources."""

from functools import partial

import pytest
import small_models as m

from steptime import SteptimeError, Train, predict
from steptime.graph.parallel import Parallelism
from steptime.ops.collective import Collective

BATCH, SEQ = 2, 256
TOKENS = BATCH * SEQ
DEEP = m.LLAMA | {"num_hidden_layers": 8}
EXPERT_PARAMS = m.LAYERS * m.EXPERTS * m.MLP_WEIGHTS
MIXTRAL_DENSE_PARAMS = m.PARAMS + m.LAYERS * (m.HIDDEN * m.EXPERTS - m.MLP_WEIGHTS)


@pytest.fixture
def train(lower):
    return partial(lower, "train", engine="megatron", batch=BATCH, seq=SEQ)


@pytest.mark.parametrize(("tp", "ep"), [(1, 2), (1, 8), (2, 4)])
@pytest.mark.parametrize(("checkpointing", "passes"), [(False, 2), (True, 3)])
def test_each_pass_sends_every_routed_row_to_its_expert_and_back(train, tp, ep, checkpointing, passes):
    work = train(m.MIXTRAL, gpus=8, tensor_parallel=tp, expert_parallel=ep, checkpointing=checkpointing)
    exchanges = work.of(Collective, op="all_to_all")
    assert exchanges.calls == m.LAYERS * 2 * passes
    # Under sequence parallelism a rank routes only its own tokens.
    assert {(op.bytes, op.gpus) for _, _, op, _ in exchanges.launches} == {(TOKENS / tp * m.ACTIVE * m.HIDDEN * 2, ep)}


@pytest.mark.parametrize("ep", [2, 4, 8])
def test_an_experts_gradient_is_reduced_only_among_its_copies(train, ep):
    work = train(m.MIXTRAL, gpus=8, expert_parallel=ep)
    assert work.of(Collective, op="reduce_scatter", gpus=8).bytes == pytest.approx(4 * MIXTRAL_DENSE_PARAMS)
    among_copies = work.of(Collective, op="reduce_scatter", gpus=8 // ep).bytes
    assert among_copies == pytest.approx(4 * EXPERT_PARAMS / ep if ep < 8 else 0)
    parts = work.graph.memory.parts
    assert parts["weights"] == pytest.approx(2 * (MIXTRAL_DENSE_PARAMS + EXPERT_PARAMS / ep))
    # Fewer copies share each expert's state, so expert parallelism saves none of it.
    assert parts["optimizer"] == pytest.approx(12 * (MIXTRAL_DENSE_PARAMS + EXPERT_PARAMS) / 8)


@pytest.mark.parametrize(("gpus", "cp"), [(2, 1), (16, 1), (8, 2)])
def test_the_distributed_optimizer(train, gpus, cp):
    """Megatron-LM's guide gives 6 + 12 / d bytes a parameter, for bf16 weights and fp32 gradients."""
    work = train(m.LLAMA, gpus=gpus, context_parallel=cp, accumulation=4)
    assert work.of(role="reduce_scatter", gpus=gpus).bytes == pytest.approx(4 * m.PARAMS)
    assert work.of(role="all_gather", gpus=gpus).bytes == pytest.approx(2 * m.PARAMS)
    parts = work.graph.memory.parts
    assert parts["weights"] + parts["optimizer"] == pytest.approx((2 + 12 / gpus) * m.PARAMS)
    # A table's 16-bit gradient may be on its way into the sum.
    assert 4 * m.PARAMS <= parts["gradients"] <= 4 * m.PARAMS + 2 * m.HEAD_WEIGHTS


def test_without_it_every_replica_sums_and_holds_everything(train):
    work = train(m.LLAMA, gpus=4, sharding="ddp", accumulation=4)
    assert work.of(Collective).bytes == work.of(Collective, op="all_reduce").bytes == pytest.approx(4 * m.PARAMS)
    assert work.graph.memory.parts["optimizer"] == pytest.approx(12 * m.PARAMS)


def test_hsdp_crosses_nodes_only_with_its_shard_of_the_gradients(train):
    work = train(m.LLAMA, engine="torchtitan", gpus=32, sharding="hsdp")
    places = {(op.op, op.gpus, op.nodes) for _, _, op, _ in work.of(Collective).launches}
    assert places == {("all_gather", 8, 1), ("reduce_scatter", 8, 1), ("all_reduce", 4, 4)}
    assert work.of(Collective, op="all_reduce").bytes == pytest.approx(4 * m.PARAMS / 8)
    # fp32 weights and two moments.
    parts = work.graph.memory.parts
    assert parts["weights"] + parts["optimizer"] == pytest.approx(12 * m.PARAMS / 8)


@pytest.mark.parametrize(
    "layout",
    [{"tp": 8, "dp": 4}, {"tp": 16}, {"tp": 2, "cp": 2, "dp": 2, "pp": 4}, {"tp": 4, "cp": 4, "dp": 2}, {"pp": 16}],
    ids=str,
)
def test_the_nodes_of_each_axis_follow_the_numbering_of_ranks(layout):
    parallel = Parallelism(**layout)
    places = [
        {"pp": stage, "dp": (replica, piece), "tp": shard}
        for stage in range(parallel.pp)
        for replica in range(parallel.dp)
        for piece in range(parallel.cp)
        for shard in range(parallel.tp)
    ]
    for axis in ("tp", "dp", "pp"):
        peers = [rank for rank, place in enumerate(places) if place | {axis: places[0][axis]} == places[0]]
        group = parallel.group(axis)
        assert (group.ranks, group.nodes) == (len(peers), len({rank // 8 for rank in peers}))


def test_each_collective_spans_the_nodes_of_its_own_axis(train):
    moe = m.MIXTRAL | {"num_hidden_layers": 8, "num_local_experts": 16}
    work = train(moe, gpus=64, tensor_parallel=2, context_parallel=2, expert_parallel=16, pipeline_parallel=2)
    spans = {(role.split()[0], op.gpus, op.nodes) for _, role, op, _ in work.of(Collective).launches if " " in role}
    assert spans == {("tp", 2, 1), ("cp", 2, 1), ("ep", 16, 2), ("pp", 2, 2)}


@pytest.mark.parametrize(("sequence_parallel", "tokens"), [(True, TOKENS / 2), (False, TOKENS)])
def test_a_stage_sends_the_tokens_that_it_holds(train, sequence_parallel, tokens):
    work = train(DEEP, gpus=4, tensor_parallel=2, pipeline_parallel=2, sequence_parallel=sequence_parallel)
    assert {op.bytes for _, _, op, _ in work.of(Collective, op="send").launches} == {tokens * m.HIDDEN * 2}


def predicted(**fields):
    return predict(Train(**{"model": "llama-3.1-8b", "device": "h100-sxm", "engine": "megatron", "seq": 512} | fields))


def step_ms(**fields):
    return predicted(**fields).metrics["step_ms"]


def test_a_slow_network_takes_the_time_of_its_bytes():
    """Two nodes all-reduce 8.03e9 fp32 gradients: each sends half of them twice, through eight adapters."""
    line_ms = 1e3 * 8.03e9 * 4 * 8 / (8 * 1e9)
    # NCCL reaches most of the line rate, and never more.
    assert line_ms < step_ms(gpus=16, sharding="ddp", network_gbit=1) < 1.4 * line_ms
    assert "1 Gbit/s" in " ".join(predicted(gpus=16, network_gbit=1).warnings)


@pytest.mark.parametrize(
    ("layout", "uses_network"),
    [
        ({"gpus": 8}, False),
        ({"gpus": 16}, True),
        ({"gpus": 16, "nvlink_domain": 16}, False),
        ({"gpus": 32, "nvlink_domain": 16}, True),
        ({"gpus": 72, "device": "gb200"}, False),
        ({"gpus": 144, "device": "gb200"}, True),
        # Few ranks, far apart.
        ({"gpus": 128, "device": "gb200", "tensor_parallel": 8}, True),
        ({"gpus": 32, "nvlink_domain": 16, "tensor_parallel": 8, "pipeline_parallel": 4}, True),
        ({"gpus": 32, "nvlink_domain": 32, "tensor_parallel": 8, "pipeline_parallel": 4}, False),
    ],
    ids=str,
)
def test_only_what_leaves_the_nvlink_domain_uses_the_network(layout, uses_network):
    assert (step_ms(**layout, network_gbit=1) > step_ms(**layout, network_gbit=400)) == uses_network


def test_geforce_nodes_are_joined_by_ethernet_unless_told_otherwise():
    rig = {"device": "rtx-5090", "engine": "transformers", "gpus": 64}
    assert "Ethernet" in " ".join(predicted(**rig).warnings)
    # Eight cards behind 20 Gbit/s fetch 16 GB of weights twice, and send as much in gradients.
    assert step_ms(**rig) > 1e3 * 3 * 16e9 * 8 / 20e9 * 7 / 8 > 2 * step_ms(**rig, network_gbit=400)


@pytest.mark.parametrize(
    ("config", "fields", "rule"),
    [
        (DEEP, {"gpus": 6, "tensor_parallel": 2, "pipeline_parallel": 2}, "gpus 6 must be a multiple of"),
        (DEEP, {"gpus": 3, "tensor_parallel": 3, "seq": 192}, "8 heads are not divisible"),
        (DEEP, {"gpus": 2, "virtual_stages": 2}, "needs pipeline_parallel above 1"),
        (DEEP, {"gpus": 2, "pipeline_parallel": 2, "virtual_stages": 2}, "accumulation must be a multiple of"),
        (DEEP, {"gpus": 16, "pipeline_parallel": 16}, "16 stages, more than the model's 8 layers"),
        (DEEP, {"gpus": 4, "context_parallel": 4, "seq": 100}, "seq must be a multiple of 8"),
        (DEEP, {"gpus": 2, "tensor_parallel": 2, "seq": 101}, "with sequence_parallel, seq must be a multiple"),
        (DEEP, {"gpus": 2, "expert_parallel": 2}, "has no experts"),
        (DEEP, {"gpus": 12, "nodes": 5}, "do not split evenly over 5 nodes"),
        (DEEP, {"gpus": 16, "device": "rtx-5090", "nvlink_domain": 16}, "has no NVLink"),
        (DEEP, {"gpus": 4, "pipeline_parallel": 2, "sharding": "fsdp"}, "fsdp does not run in a pipeline"),
        (DEEP, {"gpus": 2, "sharding": "zero3"}, "megatron has no sharding zero3"),
        (DEEP, {"gpus": 2, "pipeline_parallel": 2, "engine": "transformers"}, "has no pipeline_parallel"),
        (
            DEEP,
            {"gpus": 2, "pipeline_parallel": 2, "virtual_stages": 2, "accumulation": 2, "engine": "nanotron"},
            "no interleaved schedule",
        ),
        (DEEP, {"gpus": 4, "tensor_parallel": 4, "engine": "torchtitan"}, "divide the model's 2 KV heads"),
        (DEEP | {"tie_word_embeddings": True}, {"gpus": 2, "pipeline_parallel": 2, "engine": "torchtitan"}, "tied"),
        (m.MIXTRAL, {"gpus": 2, "tensor_parallel": 2, "engine": "torchtitan"}, "at least tensor_parallel"),
        (m.MIXTRAL, {"gpus": 2, "expert_parallel": 2, "sharding": "ddp", "engine": "torchtitan"}, "share one copy"),
        (m.MIXTRAL, {"gpus": 4, "expert_parallel": 8}, "must divide the 4 GPUs"),
        (m.MIXTRAL, {"gpus": 3, "expert_parallel": 3}, "must divide the model's 8 experts"),
        (m.MIXTRAL, {"gpus": 2, "tensor_parallel": 2, "sequence_parallel": False}, "needs sequence_parallel"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_impossible_layout_gets_one_line_that_names_the_rule(train, config, fields, rule):
    with pytest.raises(SteptimeError, match=rule) as raised:
        train(config, **fields)
    assert "\n" not in str(raised.value)
