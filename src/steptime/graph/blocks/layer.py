"""A decoder layer: each block between its norm and its residual add."""

from functools import lru_cache
from typing import NamedTuple

from steptime.graph.blocks.attention import trace_attention
from steptime.graph.blocks.collectives import trace_context_exchange, trace_gather, trace_sum
from steptime.graph.blocks.experts import trace_experts
from steptime.graph.blocks.hyper_connection import trace_hyper_connection
from steptime.graph.blocks.latent_attention import trace_latent_attention
from steptime.graph.blocks.linear import trace_linears
from steptime.graph.blocks.mlp import trace_mlp
from steptime.graph.blocks.norm import trace_norm
from steptime.graph.blocks.pointwise import trace_dropout, trace_residual
from steptime.graph.blocks.recurrent import trace_recurrent
from steptime.graph.quirks import Quirks, quirks_of
from steptime.graph.setup import PassSetup
from steptime.graph.tape import Tape
from steptime.spec.architecture import Architecture, Layer
from steptime.spec.blocks import Attention, Block, Experts, LatentAttention, Mlp, Recurrent


class _Surroundings(NamedTuple):
    """All that a layer needs of its model, so that the ranks of a pipeline share its trace."""

    hidden: int
    norm: str
    residual_dropout: float
    residual_streams: int
    quirks: Quirks


def trace_layer(model: Architecture, layer: Layer, count: int, setup: PassSetup) -> Tape:
    """One tape for `count` equal layers."""
    around = _Surroundings(model.hidden, model.norm, model.residual_dropout, model.residual_streams, quirks_of(model))
    return _trace_one(around, layer, setup).repeated(count)


@lru_cache(maxsize=4096)
def _trace_one(model: _Surroundings, layer: Layer, setup: PassSetup) -> Tape:
    tape = Tape(setup)
    hidden, residual_in_norm = model.hidden, setup.kernels.residual_in_norm
    blocks = [block for block in (layer.mixer, layer.feed_forward) if block]
    later_norms = layer.norms - len(blocks)
    own_tokens = setup.parallel.token_share
    for block in blocks:
        size = trace_norm(tape, model.norm, own_tokens, hidden, tape.weight_size, adds_residual=residual_in_norm)
        # Routed experts take each rank's own tokens as they are.
        joins_ranks = not (isinstance(block, Experts) and own_tokens < 1 and setup.parallel.ep > 1 and not block.shared)
        if joins_ranks:
            trace_gather(tape, hidden)
        if layer.mixer and block is layer.mixer:
            trace_context_exchange(tape, layer.mixer)
        _trace_block(tape, block, model, size)
        for linear in layer.extras.linears if layer.extras and block is blocks[0] else ():
            trace_linears(tape, (linear,), "mixer", tape.size)
        if joins_ranks:
            trace_sum(tape, hidden)
        # Gemma norms each block's output too; any further norms belong to the feed-forward block.
        for _ in range(later_norms if block is blocks[-1] else min(later_norms, 1)):
            trace_norm(tape, model.norm, own_tokens, hidden, tape.size)
            later_norms -= 1
        if model.residual_dropout:
            trace_dropout(tape, own_tokens * hidden, tape.size)
        if model.residual_streams > 1:
            trace_hyper_connection(tape, model.residual_streams, hidden)
        elif not residual_in_norm:
            trace_residual(tape, own_tokens * hidden)
    return tape


def _trace_block(tape: Tape, block: Block, model: _Surroundings, input_size: float) -> None:
    match block:
        case Attention():
            trace_attention(tape, block, model.norm, model.quirks, input_size)
        case LatentAttention():
            trace_latent_attention(tape, block, input_size)
        case Recurrent():
            trace_recurrent(tape, block, input_size)
        case Mlp():
            trace_mlp(tape, block, input_size)
        case Experts():
            trace_experts(tape, block, model.quirks, input_size)
