"""Multi-head latent attention (DeepSeek-V2, section 2.1), and the indexer that makes it sparse (DeepSeek-V3.2)."""

from math import ceil

from steptime.graph.batch import Batch, Sequences
from steptime.graph.blocks.attention import trace_cache_write
from steptime.graph.blocks.linear import trace_linears
from steptime.graph.blocks.matmul import packed, product_launches, trace_input_quantizing, trace_product
from steptime.graph.blocks.norm import trace_norm
from steptime.graph.blocks.pointwise import trace_rope
from steptime.graph.blocks.sdpa import Heads, trace_copy_back, trace_scores
from steptime.graph.footprint import Bytes
from steptime.graph.graph import Launch
from steptime.graph.setup import PassSetup
from steptime.graph.tape import KernelRow, Tape, stream_launches
from steptime.ops.attention import FusedAttention, visible_pairs
from steptime.ops.gemm import Gemm
from steptime.spec.blocks import Indexer, LatentAttention


def trace_latent_attention(tape: Tape, block: LatentAttention, input_size: float) -> None:
    *queries, kv_down, _, output = block.linears
    size = trace_linears(tape, (queries[0], kv_down), "mixer", input_size, joined_name="qkv_a_proj")
    if block.q_rank:
        trace_linears(tape, queries[1:], "mixer", trace_norm(tape, "rms", 1, block.q_rank, size))
    latent_size = trace_norm(tape, "rms", 1, block.kv_rank, size)
    if tape.kernels.reads_cache_in_place:
        trace_rope(tape, (block.heads + 1) * block.rope_dim, size)
        _trace_indexer(tape, block.indexer)
        tape.forward.by_batch(_over_cache, tape.setup, block)
    else:
        _trace_expanded(tape, block, latent_size, size)
    trace_linears(tape, (output,), "mixer", tape.size)


def _trace_expanded(tape: Tape, block: LatentAttention, latent_size: float, size: float) -> None:
    """The latent becomes full keys and values, and ordinary attention follows."""
    head_dim = block.nope_dim + block.rope_dim
    if tape.kernels.cache == "none":
        trace_linears(tape, block.linears[-2:-1], "mixer", latent_size)
    else:
        trace_cache_write(tape, block)
        trace_input_quantizing(tape, tape.setup.storage.format_of("mixer"), block.kv_rank)
        tape.forward.by_batch(_expand_cache, tape.setup, block)
    trace_rope(tape, (block.heads + 1) * block.rope_dim, size)
    tape.both("attention", block.heads * head_dim, KernelRow("join the rotated part", size, size, "strided", calls=2))
    if tape.kernels.attention != "eager":
        # Values are a view of kv_b_proj's output, which keeps its keys alive too.
        tape.hold(saved=block.heads * block.nope_dim * size)
    _trace_indexer(tape, block.indexer)
    if trace_scores(tape, Heads(block.heads, block.heads, head_dim, block.v_dim, sparse=block.indexer is not None)):
        trace_copy_back(tape, block.heads * block.v_dim)


def _expand_cache(batch: Batch, setup: PassSetup, block: LatentAttention) -> list[Launch]:
    """The cache holds latents, and every step expands all of them to keys and values again."""
    up, rows = block.linears[-2], sum(group.size * group.kv_len() for group in batch.groups)
    gemm = Gemm(rows, up.outputs, up.inputs, setup.matmul)
    launches = product_launches(setup, up.name, gemm, setup.storage.format_of("mixer"))
    if rows > batch.tokens:
        join = KernelRow("join the cached keys' rotated part", setup.size / 2, setup.size / 2, "strided", calls=2)
        launches += stream_launches("attention", rows * block.heads * (block.nope_dim + block.rope_dim), join)
    return launches


def _over_cache(batch: Batch, setup: PassSetup, block: LatentAttention) -> list[Launch]:
    """Expanding the latents takes fewer FLOPs than absorbing, for as long as many queries read every key."""
    launches = []
    for group in batch.groups:
        sparse = block.indexer is not None and group.kv_len() > block.indexer.top_k
        launches += (_absorbed if group.decodes or sparse else _expanded)(group, setup, block)
    return launches


def _expanded(group: Sequences, setup: PassSetup, block: LatentAttention) -> list[Launch]:
    up, head_dim, kv_len = block.linears[-2], block.nope_dim + block.rope_dim, group.kv_len()
    expand = Gemm(group.size * kv_len, up.outputs, up.inputs, setup.matmul)
    join = KernelRow("join the keys' rotated part", setup.size, setup.size, "strided")
    shape = (group.size, block.heads, block.heads, head_dim, group.new_tokens, kv_len)
    return [
        Launch(packed(setup, expand, setup.storage.format_of("mixer")), up.name),
        *stream_launches("attention", group.size * kv_len * block.heads * head_dim, join),
        Launch(FusedAttention(*shape, setup.dtype, v_dim=block.v_dim, kernel="serving"), "attention"),
    ]


def _absorbed(group: Sequences, setup: PassSetup, block: LatentAttention) -> list[Launch]:
    """kv_b_proj is folded into the queries and the output, so every head reads one latent (DeepSeek-V2, 2.1.2)."""
    heads, rank, top_k = block.heads, block.kv_rank, block.indexer.top_k if block.indexer else None
    shape = (group.size, heads, 1, rank + block.rope_dim, group.new_tokens, group.kv_len(top_k))
    attention = FusedAttention(
        *shape, setup.dtype, window=top_k, v_dim=rank, kv_dtype=setup.kv_dtype, kernel="serving", shared_kv=True
    )
    return [
        Launch(Gemm(group.tokens, rank, block.nope_dim, setup.matmul, "nn", heads), "kv_b_proj"),
        Launch(attention, "attention"),
        Launch(Gemm(group.tokens, block.v_dim, rank, setup.matmul, "nn", heads), "kv_b_proj"),
    ]


def _trace_indexer(tape: Tape, indexer: Indexer | None) -> None:
    """It runs without autograd, and every GPU scores every key."""
    if not indexer or not indexer.heads:
        return
    fused = tape.kernels.reads_cache_in_place
    stored = tape.setup.storage.format_of("mixer")
    for linear in indexer.linears:
        trace_input_quantizing(tape, stored, linear.inputs)
        trace_product(tape, "indexer", linear, stored)
    if fused:
        prepare = KernelRow("rotate and quantise each side, norm and store the keys", tape.size, calls=6)
        tape.forward.streams("indexer", indexer.heads * indexer.head_dim, prepare)
        tape.forward.by_batch(_fused_scores, tape.setup, indexer)
    else:
        tape.forward.by_batch(_unfused_scores, indexer)
        two_copies = Bytes(pair=2 * 4 * indexer.heads)
        tape.hold(live=two_copies, scratch=two_copies)


def _unfused_scores(batch: Batch, indexer: Indexer) -> list[Launch]:
    """Every head's score for every pair is written out in fp32."""
    rows = (KernelRow("ReLU, then weigh", 4, 4, calls=2), KernelRow("sum over heads", 4, access="reduction"))
    launches = []
    for group in batch.groups:
        gemm = Gemm(group.new_tokens * indexer.heads, group.kv_len(), indexer.head_dim, "fp32", batch=group.size)
        launches += [Launch(gemm, "indexer"), *stream_launches("indexer", group.size * gemm.m * gemm.n, *rows)]
    return launches


def _fused_scores(batch: Batch, setup: PassSetup, indexer: Indexer) -> list[Launch]:
    dtype, launches = setup.storage.multiplied_in("fp8", setup.matmul), []
    for group in batch.groups:
        # Scoring has one product where attention has two, so it costs what attention with heads half as wide does.
        shape = (group.size, indexer.heads, 1, ceil(indexer.head_dim / 2), group.new_tokens, group.kv_len())
        launches.append(Launch(FusedAttention(*shape, dtype, kv_dtype="fp8", kernel="serving"), "indexer"))
        scores = group.size * visible_pairs(group.new_tokens, group.kv_len(), causal=True)
        launches += stream_launches("indexer", scores, KernelRow("choose the best", 4, 4, "reduction"))
    return launches
