"""Multi-head latent attention (DeepSeek-V2, section 2.1)."""

from steptime.graph.batch import Batch, Sequences
from steptime.graph.blocks.attention import trace_cache_write
from steptime.graph.blocks.indexer import trace_indexer
from steptime.graph.blocks.linear import trace_linears
from steptime.graph.blocks.matmul import packed, product_launches, trace_input_quantizing
from steptime.graph.blocks.norm import trace_norm
from steptime.graph.blocks.pointwise import trace_rope
from steptime.graph.blocks.sdpa import Heads, trace_copy_back, trace_scores
from steptime.graph.graph import Launch
from steptime.graph.setup import PassSetup
from steptime.graph.tape import KernelRow, Tape, stream_launches
from steptime.ops.attention import FusedAttention
from steptime.ops.gemm import Gemm
from steptime.spec.blocks import LatentAttention


def trace_latent_attention(tape: Tape, block: LatentAttention, input_size: float) -> None:
    *queries, kv_down, _, output = block.linears
    size = trace_linears(tape, (queries[0], kv_down), "mixer", input_size, joined_name="qkv_a_proj")
    if block.q_rank:
        trace_linears(tape, queries[1:], "mixer", trace_norm(tape, "rms", 1, block.q_rank, size))
    latent_size = trace_norm(tape, "rms", 1, block.kv_rank, size)
    if tape.kernels.reads_cache_in_place:
        trace_rope(tape, (block.heads + 1) * block.rope_dim, size)
        trace_indexer(tape, block.indexer)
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
        trace_input_quantizing(tape, tape.setup.storage.stored("mixer", block.linears[-2]), block.kv_rank)
        tape.forward.by_batch(_expand_cache, tape.setup, block)
    trace_rope(tape, (block.heads + 1) * block.rope_dim, size)
    tape.both("attention", block.heads * head_dim, KernelRow("join the rotated part", size, size, "strided", calls=2))
    if tape.kernels.attention != "eager":
        # Values are a view of kv_b_proj's output, which keeps its keys alive too.
        tape.hold(saved=block.heads * block.nope_dim * size)
    trace_indexer(tape, block.indexer)
    if trace_scores(tape, Heads(block.heads, block.heads, head_dim, block.v_dim, sparse=block.indexer is not None)):
        trace_copy_back(tape, block.heads * block.v_dim)


def _expand_cache(batch: Batch, setup: PassSetup, block: LatentAttention) -> list[Launch]:
    """The cache holds latents, and every step expands all of them to keys and values again."""
    up, rows = block.linears[-2], sum(group.size * group.kv_len() for group in batch.groups)
    gemm = Gemm(rows, up.outputs, up.inputs, setup.matmul)
    launches = product_launches(setup, up.name, gemm, setup.storage.stored("mixer", up))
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
        Launch(packed(setup, expand, setup.storage.stored("mixer", up)), up.name),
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
