"""The indexer that chooses which keys sparse attention reads (DeepSeek-V3.2, section 2.1)."""

from math import ceil

from steptime.graph.batch import Batch
from steptime.graph.blocks.matmul import trace_input_quantizing, trace_product
from steptime.graph.footprint import Bytes
from steptime.graph.graph import Launch
from steptime.graph.setup import PassSetup
from steptime.graph.storage import usual_format
from steptime.graph.tape import KernelRow, Tape, stream_launches
from steptime.ops.attention import FusedAttention, visible_pairs
from steptime.ops.gemm import Gemm
from steptime.spec.blocks import Indexer


def trace_indexer(tape: Tape, indexer: Indexer | None, pooling: int = 1) -> None:
    """It runs without autograd, and every GPU scores every key, or one pooled key for each `pooling`."""
    if not indexer or not indexer.heads:
        return
    fused = tape.kernels.reads_cache_in_place
    for linear in indexer.linears:
        stored = tape.setup.storage.stored("mixer", linear)
        trace_input_quantizing(tape, stored, linear.inputs)
        trace_product(tape, "indexer", linear, stored)
    if fused:
        prepare = KernelRow("rotate and quantise each side, norm and store the keys", tape.size, calls=6)
        tape.forward.streams("indexer", indexer.heads * indexer.head_dim, prepare)
        tape.forward.by_batch(_fused_scores, tape.setup, indexer, pooling)
    else:
        tape.forward.by_batch(_unfused_scores, indexer, pooling)
        two_copies = Bytes(pair=2 * 4 * indexer.heads / pooling)
        tape.hold(live=two_copies, scratch=two_copies)


def _unfused_scores(batch: Batch, indexer: Indexer, pooling: int) -> list[Launch]:
    """Every head's score for every pair is written out in fp32."""
    rows = (KernelRow("ReLU, then weigh", 4, 4, calls=2), KernelRow("sum over heads", 4, access="reduction"))
    launches = []
    for group in batch.groups:
        keys = ceil(group.kv_len() / pooling)
        gemm = Gemm(group.new_tokens * indexer.heads, keys, indexer.head_dim, "fp32", batch=group.size)
        launches += [Launch(gemm, "indexer"), *stream_launches("indexer", group.size * gemm.m * gemm.n, *rows)]
    return launches


def _fused_scores(batch: Batch, setup: PassSetup, indexer: Indexer, pooling: int) -> list[Launch]:
    dtype, launches = setup.storage.multiplied_in(usual_format("fp8"), setup.matmul), []
    for group in batch.groups:
        pairs = visible_pairs(group.new_tokens, group.kv_len(), causal=True) / pooling
        # Pooled keys are fewer than the queries, so each query is costed with their mean number.
        keys = group.kv_len() if pooling == 1 else ceil(pairs / group.new_tokens)
        # Scoring has one product where attention has two, so it costs what attention with heads half as wide does.
        shape = (group.size, indexer.heads, 1, ceil(indexer.head_dim / 2), group.new_tokens, keys)
        scoring = FusedAttention(*shape, dtype, causal=pooling == 1, kv_dtype="fp8", kernel="serving")
        choosing = stream_launches("indexer", group.size * pairs, KernelRow("choose the best", 4, 4, "reduction"))
        launches += [Launch(scoring, "indexer"), *choosing]
    return launches
