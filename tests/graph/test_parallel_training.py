"""The training graph against torch's own tensor, context, data and pipeline parallelism."""

import json
from collections import Counter
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest

from steptime import Train
from steptime.graph.workloads.train.lengths import split_context
from steptime.graph.workloads.train.run import training_run
from steptime.ops.attention import FusedAttention
from steptime.ops.collective import Collective
from steptime.ops.gemm import Gemm
from steptime.prediction.job import prepare

BATCH, SEQ, LAYERS, HIDDEN, HEADS, HEAD_DIM = 2, 32, 2, 96, 8, 16
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "num_attention_heads": HEADS,
    "num_key_value_heads": 4,
    "head_dim": HEAD_DIM,
    "intermediate_size": 176,
    "vocab_size": 200,
    "tie_word_embeddings": False,
}


@pytest.fixture(scope="session")
def torch_runs():
    pytest.importorskip("torch")
    spec = spec_from_file_location("parallel_oracle", Path(__file__).with_name("parallel_oracle.py"))
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def lower(tmp_path):
    def job(config=LLAMA, **fields):
        (path := tmp_path / "config.json").write_text(json.dumps(config))
        shape = {"batch": BATCH, "seq": SEQ, "attention": "sdpa"}
        return prepare(Train(model=str(path), device="h100-sxm", engine="torchtitan", **shape | fields))

    return job


def launches(job, operator_type):
    """The busiest rank's. torch's checkpoint does not run the tail that a reentrant one replays."""
    for stage in job.graph.stages:
        if stage.name != "bubble" and stage.scaled_by != "replay_tail_share":
            for op, role, calls in (*stage.launches, *stage.overlapped):
                if isinstance(op, operator_type):
                    yield op, role, calls * stage.repeats


def collectives(job, axis=""):
    found = Counter()
    for op, role, calls in launches(job, Collective):
        if role.startswith(axis):
            found[op.op, op.bytes] += calls
    return found


def gemms(job):
    found = Counter()
    for op, _, calls in launches(job, Gemm):
        found[(*sorted((op.m, op.n)), op.k)] += calls
    return found


def saved_bytes(job):
    traced = training_run(job.case, job.architecture, job.device).pass_over(SEQ, masked=False)
    return (traced.saved + traced.ends_saved).at(split_context(BATCH, SEQ, job.case.context_parallel))


@pytest.mark.parametrize("checkpointing", [False, True, "selective"])
@pytest.mark.parametrize(("ranks", "sequence_parallel"), [(1, False), (2, True), (4, True), (4, False)])
def test_tensor_parallelism(torch_runs, lower, ranks, sequence_parallel, checkpointing):
    job = lower(gpus=ranks, tensor_parallel=ranks, sequence_parallel=sequence_parallel, checkpointing=checkpointing)
    real = torch_runs.one_pass(LLAMA, job.case)

    assert collectives(job) == real.collectives
    assert gemms(job) == real.gemms
    # The graph leaves out the token ids, and under the selective policy attention's fp32 sum for each head.
    assert saved_bytes(job) == pytest.approx(real.saved_bytes, rel=0.025)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(("ranks", "rank"), [(2, 1), (4, 0), (4, 2)])
def test_context_parallelism(torch_runs, lower, ranks, rank, checkpointing):
    job = lower(gpus=ranks, context_parallel=ranks, checkpointing=checkpointing)
    real = torch_runs.one_pass(LLAMA, job.case, rank)

    # torch passes the keys' gradients around the ring a piece at a time, which the graph prices as one reduce-scatter.
    expected = Counter()
    for (op, size), calls in real.collectives.items():
        expected += {("reduce_scatter", size * ranks): calls / ranks} if op == "send" else {(op, size): calls}
    assert collectives(job, "cp") == expected
    assert gemms(job) == real.gemms
    attention = sum(op.flops * calls for op, _, calls in launches(job, FusedAttention) if not op.backward)
    # The graph also counts the other half of each query's pair with its own key.
    assert attention == pytest.approx(4 * HEADS * HEAD_DIM * real.pairs, rel=1.01 / SEQ)
    # Merging half a result changes its layout, so on most ranks the output projection saves a copy. The graph has none.
    copies = 0 if checkpointing or ranks == 2 else LAYERS * BATCH * SEQ // ranks * HEADS * HEAD_DIM * 2
    assert saved_bytes(job) + copies == pytest.approx(real.saved_bytes, rel=0.001)


@pytest.mark.parametrize(("sharding", "nodes"), [("fsdp", 1), ("hsdp", 2), ("hsdp", 4)])
def test_fsdp2(torch_runs, lower, sharding, nodes):
    job = lower(gpus=8, nodes=nodes, sharding=sharding, accumulation=2)
    assert collectives(job) == torch_runs.sharded_step(LLAMA, job.case).collectives


@pytest.mark.parametrize(("ranks", "chunks", "micro_batches"), [(3, 1, 5), (3, 2, 3), (3, 2, 6)])
def test_pipeline_parallelism(torch_runs, lower, ranks, chunks, micro_batches):
    config = LLAMA | {"num_hidden_layers": ranks * chunks}
    job = lower(config, gpus=ranks, pipeline_parallel=ranks, virtual_stages=chunks, accumulation=micro_batches)
    real = [torch_runs.pipelined_step(config, job.case, rank) for rank in range(ranks)]

    busiest = training_run(job.case, job.architecture, job.device)
    in_flight = {run.pipeline_rank: run.in_flight for run in (busiest, *busiest.other_ranks)}
    assert in_flight == {rank: real[rank].in_flight for rank in range(ranks)}
    assert gemms(job) == real[-1].gemms
    # A step waits for a middle rank's own sends, and for one from each other rank as the pipeline fills and drains.
    ((message, sends),) = collectives(job, "pp").items()
    assert sends == real[1].collectives[message] + 2 * (ranks - 1)
