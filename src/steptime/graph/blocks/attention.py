"""Multi-head and grouped-query attention."""

from math import ceil

from steptime.graph.batch import Batch
from steptime.graph.blocks.indexer import trace_indexer
from steptime.graph.blocks.linear import trace_linears
from steptime.graph.blocks.norm import trace_norm
from steptime.graph.blocks.pointwise import trace_gate, trace_rope
from steptime.graph.blocks.sdpa import Heads, trace_copy_back, trace_scores
from steptime.graph.cache import token_bytes
from steptime.graph.graph import Launch
from steptime.graph.quirks import Quirks
from steptime.graph.setup import PassSetup
from steptime.graph.tape import KernelRow, Tape
from steptime.ops.attention import FusedAttention
from steptime.ops.stream import Stream
from steptime.spec.blocks import Attention, LatentAttention


def trace_attention(tape: Tape, block: Attention, norm: str, quirks: Quirks, input_size: float) -> None:
    *inputs, output = block.linears
    size = trace_linears(tape, inputs, "mixer", input_size, joined_name="qkv_proj")
    own_kv_heads = 0 if block.borrows_kv else block.kv_heads
    if block.qk_norm:
        trace_norm(tape, norm, block.heads, block.head_dim, size)
    if block.qk_norm and own_kv_heads:
        trace_norm(tape, norm, own_kv_heads, block.head_dim, size)
    if block.v_norm and own_kv_heads:
        trace_norm(tape, norm, own_kv_heads, block.head_dim, size)
    if block.rotary_dim:
        trace_rope(tape, (block.heads + own_kv_heads) * block.rotary_dim, size)
        if block.fuses_qkv and tape.kernels.attention != "eager":
            # Values are a view of the fused projection, which keeps the unrotated queries and keys alive too.
            tape.hold(saved=(block.heads + block.kv_heads) * block.head_dim * size)
    if own_kv_heads:
        trace_cache_write(tape, block)
    trace_indexer(tape, block.indexer, block.compression or 1)
    if tape.kernels.reads_cache_in_place:
        tape.forward.by_batch(_over_cache, tape.setup, block)
        output_saved = False
    else:
        output_saved = _trace_scores(tape, block, quirks)
    if block.output_gate:
        trace_gate(tape, block.heads * block.head_dim, tape.size)
    trace_linears(tape, (output,), "mixer", tape.size, input_saved=output_saved and not block.output_gate)


def _trace_scores(tape: Tape, block: Attention, quirks: Quirks) -> bool:
    """Returns whether the tensor that the output projection reads is already saved."""
    heads = Heads(
        block.heads,
        block.kv_heads,
        block.head_dim,
        v_dim=block.value_dim,
        window=block.window,
        dropout=block.dropout > 0 and tape.setup.training,
        sparse=block.indexer is not None,
        bidirectional=block.bidirectional,
        softcap=block.softcap,
        sinks=block.sinks,
        narrow_softmax=quirks.narrow_softmax,
    )
    output_saved = trace_scores(tape, heads)
    if output_saved and (quirks.rope_concatenates or 0 < block.rotary_dim < block.head_dim):
        trace_copy_back(tape, block.heads * block.value_dim)
        return False
    return output_saved


def _over_cache(batch: Batch, setup: PassSetup, block: Attention) -> list[Launch]:
    launches = []
    for group in batch.groups:
        reach = block.reach(position=(kv_len := group.kv_len()) - group.new_tokens / 2)
        if reach and block.chunked:
            # A query sees half of a fixed chunk on average.
            reach = ceil(reach / 2)
        op = FusedAttention(
            group.size,
            block.heads,
            block.kv_heads,
            block.head_dim,
            group.new_tokens,
            group.kv_len(reach) if reach else kv_len,
            setup.dtype,
            window=reach,
            v_dim=block.v_dim,
            kv_dtype=setup.kv_dtype,
            kernel=setup.kernels.attention,
            shared_kv=block.keys_are_values,
        )
        launches.append(Launch(op, "attention"))
    return launches


def trace_cache_write(tape: Tape, block: Attention | LatentAttention) -> None:
    """A paged cache is written by the attention kernel, whose cost includes that."""
    size = token_bytes(tape.setup, block)
    match tape.kernels.cache:
        case "contiguous":
            tape.forward.streams("kv_cache", 1, KernelRow("write keys and values", size, size))
        case "static":
            tape.forward.streams("kv_cache", 1, KernelRow("write keys; values", size / 2, size / 2, "strided", 2))
        case "growing":
            tape.forward.by_batch(_copy_cache, size, block.window if isinstance(block, Attention) else None)


def _copy_cache(batch: Batch, size: float, window: int | None) -> list[Launch]:
    """torch.cat reads and writes all the keys, and then all the values."""
    launches = []
    for group in batch.groups:
        kept = min(group.kv_len(), window) if window and group.decodes else group.kv_len()
        launches.append(Launch(Stream(group.size * kept * size, "strided"), "kv_cache", 2))
    return launches
