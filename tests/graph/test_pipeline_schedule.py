"""The graph's closed forms for a pipeline, against a simulation of every pass (Narayanan et al. 2021, section 2.2).

Time is counted in the FLOPs of linear layers, so no fitted constant takes part, and sends take none.
"""

from itertools import accumulate
from typing import NamedTuple

import pytest

from steptime import Train
from steptime.graph.pipeline import in_flight
from steptime.ops.gemm import Gemm
from steptime.prediction.job import prepare

SEQ, HIDDEN, MLP = 64, 256, 1024
LAYER_WEIGHTS = 4 * HIDDEN * HIDDEN + 3 * HIDDEN * MLP


class Pass(NamedTuple):
    is_forward: bool
    stage: int
    micro_batch: int


def order_of(rank, ranks, chunks, micro_batches):
    """Megatron-LM's: some forward passes, then one of each in turn. A chunk takes `ranks` micro-batches in a row."""
    groups = [range(start, min(start + ranks, micro_batches)) for start in range(0, micro_batches, ranks)]
    stages = range(rank, ranks * chunks, ranks)
    forward = [Pass(True, stage, number) for group in groups for stage in stages for number in group]
    backward = [Pass(False, stage, number) for group in groups for stage in reversed(stages) for number in group]
    later = ranks - 1 - rank
    warm_up = later if chunks == 1 else 2 * later + (chunks - 1) * ranks
    steady = [one for pair in zip(forward[warm_up:], backward, strict=False) for one in pair]
    return forward[:warm_up] + steady + backward[len(steady) // 2 :]


def simulated_time(forward_times, ranks, micro_batches):
    """Each rank runs its passes in order, each as soon as its input is there. A backward pass takes twice as long."""
    last = len(forward_times) - 1
    queues = [order_of(rank, ranks, len(forward_times) // ranks, micro_batches) for rank in range(ranks)]
    free_at, finished = [0] * ranks, {Pass(True, -1, number): 0 for number in range(micro_batches)}

    def input_of(one):
        if one.is_forward:
            return one._replace(stage=one.stage - 1)
        return one._replace(is_forward=True) if one.stage == last else one._replace(stage=one.stage + 1)

    while any(queues):
        rank = next(rank for rank, queue in enumerate(queues) if queue and input_of(queue[0]) in finished)
        one = queues[rank].pop(0)
        start = max(free_at[rank], finished[input_of(one)])
        free_at[rank] = finished[one] = start + forward_times[one.stage] * (1 if one.is_forward else 2)
    return max(free_at)


@pytest.fixture
def pipeline(config_file):
    def job(layers, ranks, micro_batches, head_layers=0.0):
        """`layers` are those of each stage. The LM head has the work of `head_layers`."""
        vocab = max(round(head_layers * LAYER_WEIGHTS / HIDDEN), 1)
        sizes = {"hidden_size": HIDDEN, "intermediate_size": MLP, "vocab_size": vocab, "head_dim": 64}
        counts = {"num_hidden_layers": sum(layers), "num_attention_heads": 4, "num_key_value_heads": 4}
        layout = {"gpus": ranks, "pipeline_parallel": ranks, "virtual_stages": len(layers) // ranks}
        model = config_file("llama", **sizes, **counts)
        case = Train(model=model, device="h100-sxm", engine="megatron", seq=SEQ, accumulation=micro_batches, **layout)
        forward_times = [2 * SEQ * count * LAYER_WEIGHTS for count in layers]
        forward_times[-1] += 2 * SEQ * vocab * HIDDEN
        return prepare(case), simulated_time(forward_times, ranks, micro_batches)

    return job


def graph_time(job, name=None):
    stages = [stage for stage in job.graph.stages if name in (None, stage.name)]
    return sum(
        stage.repeats * calls * op.flops for stage in stages for op, _, calls in stage.launches if isinstance(op, Gemm)
    )


@pytest.mark.parametrize("head_layers", [0, 2.5])
@pytest.mark.parametrize(
    ("ranks", "chunks", "micro_batches"),
    [(2, 1, 1), (4, 1, 3), (4, 1, 16), (2, 2, 2), (4, 2, 4), (4, 5, 12), (8, 3, 16)],
)
def test_equal_stages_take_the_simulated_time(pipeline, ranks, chunks, micro_batches, head_layers):
    job, simulated = pipeline([4] * ranks * chunks, ranks, micro_batches, head_layers)
    assert graph_time(job) == pytest.approx(simulated, rel=1e-4)


@pytest.mark.parametrize(("ranks", "chunks", "micro_batches"), [(4, 1, 8), (4, 2, 8), (8, 3, 16)])
def test_the_bubble_is_the_time_that_a_rank_idles(pipeline, ranks, chunks, micro_batches):
    job, simulated = pipeline([2] * ranks * chunks, ranks, micro_batches)
    busy = micro_batches * chunks * 2 * 6 * SEQ * LAYER_WEIGHTS
    assert graph_time(job, "bubble") == pytest.approx(simulated - busy, rel=2e-3)


@pytest.mark.parametrize(("rounds", "tolerance"), [(1, 0.045), (8, 0.007)])
@pytest.mark.parametrize(
    ("layers", "ranks", "head_layers"),
    [
        ([7, 8, 8, 7], 4, 0),
        ([7, *[8] * 14, 7], 16, 0.65),
        ([3, *[4] * 13, 3, 3], 16, 1.6),
        ([3, *[4] * 13, 3, 3], 4, 1.6),
        ([2, 2, 2, 3, 3, 2, 2, 2], 4, 0),
        ([3] * 8 + [4] * 8 + [3] * 8, 8, 1.2),
    ],
)
def test_unequal_stages_come_close(pipeline, layers, ranks, head_layers, rounds, tolerance):
    """The closed form misses only in how the pipeline fills and drains, so more micro-batches bring it closer."""
    job, simulated = pipeline(layers, ranks, rounds * ranks, head_layers)
    assert graph_time(job) == pytest.approx(simulated, rel=tolerance)


@pytest.mark.parametrize(
    ("ranks", "chunks", "micro_batches"), [(4, 1, 1), (4, 1, 3), (8, 1, 16), (2, 2, 2), (4, 3, 4), (4, 5, 12)]
)
def test_micro_batches_in_flight(ranks, chunks, micro_batches):
    def most_held(rank):
        changes = (1 if one.is_forward else -1 for one in order_of(rank, ranks, chunks, micro_batches))
        return max(accumulate(changes)) / chunks

    expected = [most_held(rank) for rank in range(ranks)]
    assert [in_flight(rank, ranks, chunks, micro_batches) for rank in range(ranks)] == expected
