"""Model FLOPs, as MFU counts them (PaLM, appendix B): matmuls only, causal attention at half, no recompute."""

from functools import lru_cache

from steptime.graph.weights import linear_modules
from steptime.ops.attention import visible_pairs
from steptime.spec.architecture import Architecture
from steptime.spec.blocks import Attention, Experts, LatentAttention, Recurrent


@lru_cache(maxsize=256)
def matmul_params(architecture: Architecture) -> float:
    """Weights that each token is multiplied by: the LM head and active experts, but not the embedding."""
    total = architecture.vocab * architecture.hidden
    for layer, count in architecture.layers:
        total += count * sum(linear.inputs * linear.outputs for linear in linear_modules(layer))
        if isinstance(block := layer.feed_forward, Experts):
            expert = sum(linear.inputs * linear.outputs for linear in block.expert.linears)
            total += count * (block.active * expert + block.router.params * (not block.linear_router))
    return total


def mixing_flops(architecture: Architecture, q_len: float, kv_len: float) -> float:
    """Forward FLOPs of attention and scans for the last `q_len` of one sequence's `kv_len` positions."""
    total = 0.0
    for layer, count in architecture.layers:
        mixer = layer.mixer
        if isinstance(mixer, Attention):
            pairs = visible_pairs(q_len, kv_len, True, mixer.reach(position=kv_len - q_len / 2))
            total += count * 2 * mixer.heads * (mixer.head_dim + mixer.value_dim) * pairs
        elif isinstance(mixer, LatentAttention):
            pairs = visible_pairs(q_len, kv_len, True, mixer.indexer.top_k if mixer.indexer else None)
            total += count * 2 * mixer.heads * (mixer.nope_dim + mixer.rope_dim + mixer.v_dim) * pairs
        elif isinstance(mixer, Recurrent):
            total += count * 4 * q_len * mixer.heads * mixer.head_dim * mixer.state_dim
    return total
