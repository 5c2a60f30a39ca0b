"""The MLP, gated or not."""

from steptime.graph.blocks.linear import trace_linears
from steptime.graph.blocks.pointwise import trace_activation
from steptime.graph.tape import Tape
from steptime.spec.blocks import Mlp


def trace_mlp(tape: Tape, block: Mlp, input_size: float, *, input_saved: bool = False) -> None:
    *inputs, output = block.linears
    name = "gate_up_proj" if block.gated else "up_proj"
    size = trace_linears(tape, inputs, "mlp", input_size, input_saved=input_saved, joined_name=name)
    halves = block.gated and (len(inputs) == 1 or tape.kernels.joins_projections)
    trace_activation(tape, block.activation, block.width, size, gated=block.gated, halves=halves)
    trace_linears(tape, (output,), "mlp", size)
