"""A decoder layer: each block between its norm and its residual add."""

from steptime.graph.blocks.attention import trace_attention
from steptime.graph.blocks.collectives import trace_sum
from steptime.graph.blocks.experts import trace_experts
from steptime.graph.blocks.hyper_connection import trace_hyper_connection
from steptime.graph.blocks.latent_attention import trace_latent_attention
from steptime.graph.blocks.linear import trace_linears
from steptime.graph.blocks.mlp import trace_mlp
from steptime.graph.blocks.norm import trace_norm
from steptime.graph.blocks.pointwise import trace_dropout, trace_residual
from steptime.graph.blocks.recurrent import trace_recurrent
from steptime.graph.quirks import quirks_of
from steptime.graph.setup import PassSetup
from steptime.graph.tape import Tape
from steptime.spec.architecture import Architecture, Layer
from steptime.spec.blocks import Attention, Block, Experts, LatentAttention, Mlp, Recurrent


def trace_layer(model: Architecture, layer: Layer, count: int, setup: PassSetup) -> Tape:
    """One tape for `count` equal layers."""
    tape = Tape(setup, count)
    hidden, residual_in_norm = model.hidden, setup.kernels.residual_in_norm
    blocks = [block for block in (layer.mixer, layer.feed_forward) if block]
    later_norms = layer.norms - len(blocks)
    for block in blocks:
        size = trace_norm(tape, model.norm, 1, hidden, tape.weight_size, adds_residual=residual_in_norm)
        _trace_block(tape, block, model, size)
        for linear in layer.extras.linears if layer.extras and block is blocks[0] else ():
            trace_linears(tape, (linear,), "mixer", tape.size)
        trace_sum(tape, hidden)
        # Gemma norms each block's output too; any further norms belong to the feed-forward block.
        for _ in range(later_norms if block is blocks[-1] else min(later_norms, 1)):
            trace_norm(tape, model.norm, 1, hidden, tape.size)
            later_norms -= 1
        if model.residual_dropout:
            trace_dropout(tape, hidden, tape.size)
        if model.residual_streams > 1:
            trace_hyper_connection(tape, model.residual_streams, hidden)
        elif not residual_in_norm:
            trace_residual(tape, hidden)
    return tape


def _trace_block(tape: Tape, block: Block, model: Architecture, input_size: float) -> None:
    match block:
        case Attention():
            trace_attention(tape, block, model.norm, quirks_of(model), input_size)
        case LatentAttention():
            trace_latent_attention(tape, block, input_size)
        case Recurrent():
            trace_recurrent(tape, block, input_size)
        case Mlp():
            trace_mlp(tape, block, input_size)
        case Experts():
            trace_experts(tape, block, quirks_of(model), input_size)
