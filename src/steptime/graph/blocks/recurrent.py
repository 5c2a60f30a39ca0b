"""Mamba-2 and Gated DeltaNet, on the fused kernels of mamba-ssm and flash-linear-attention; short convolutions."""

from math import ceil

from steptime.graph.batch import Batch
from steptime.graph.blocks.linear import trace_linears
from steptime.graph.blocks.pointwise import trace_gate
from steptime.graph.cache import STATE_SIZE, state_bytes
from steptime.graph.graph import Launch
from steptime.graph.setup import PassSetup
from steptime.graph.tape import KernelRow, Tape
from steptime.ops.gemm import Gemm
from steptime.ops.stream import Stream
from steptime.spec.blocks import Recurrent

# The backward pass recomputes each product, and then takes the gradient of both its operands.
_BACKWARD_PRODUCTS = 3


def trace_recurrent(tape: Tape, block: Recurrent, input_size: float) -> None:
    *inputs, output = block.linears
    size = trace_linears(tape, inputs, "mixer", input_size, joined_name="in_proj")
    width, in_place = block.heads * block.head_dim, tape.kernels.reads_cache_in_place
    # torch transposes the channels first.
    conv_kernels = 1 if in_place else 2
    tape.forward.streams("conv", block.conv_channels, KernelRow("convolve", size, size, "strided", conv_kernels))
    tape.backward.streams("conv", block.conv_channels, KernelRow("gradient", 2 * size, size, "strided", conv_kernels))
    if block.kind == "short_conv":
        # One gate before the convolution and one after it, with no scan.
        trace_gate(tape, width, size)
        trace_gate(tape, width, size)
        tape.hold(saved=width * size, live=(inputs[0].outputs + 2 * width) * size)
        trace_linears(tape, (output,), "mixer", size)
        return
    if in_place and block.kind == "gated_delta":
        gates = KernelRow("project and activate the gates, split the heads", size / 2, size / 2, calls=3)
        tape.forward.streams("scan", block.conv_channels, gates)
    tape.forward.by_batch(_scan, tape.setup, block, 1)
    tape.backward.by_batch(_scan, tape.setup, block, _BACKWARD_PRODUCTS)
    tape.forward.streams("norm", width, KernelRow("gated norm", 2 * size, size, "reduction"))
    tape.backward.streams("norm", width, KernelRow("gradient", 3 * size, 2 * size, "reduction"))
    tensors = (sum(linear.outputs for linear in inputs) + block.conv_channels + width) * size
    # Each chunk has a state. They are not saved, but recomputed in the backward pass beside their gradients.
    states = STATE_SIZE * width * block.state_dim / block.chunk
    tape.hold(saved=tensors, live=tensors + states, scratch=tensors + 2 * states)
    trace_linears(tape, (output,), "mixer", size)


def _scan(batch: Batch, setup: PassSetup, block: Recurrent, products: int) -> list[Launch]:
    """Within a chunk the scan is attention-like matmuls; between chunks it passes a state on (Mamba-2, section 6)."""
    launches = []
    for group in batch.groups:
        if group.decodes:
            launches.append(Launch(Stream(2 * group.size * state_bytes(setup, block)), "scan"))
            continue
        chunk = min(block.chunk, group.new_tokens)
        chunk_heads = group.size * ceil(group.new_tokens / chunk) * block.heads
        within = Gemm(chunk, block.head_dim + block.state_dim, chunk, setup.plain_matmul, "nn", chunk_heads)
        between = Gemm(chunk, block.head_dim, block.state_dim, setup.plain_matmul, "nn", chunk_heads)
        # The delta rule also solves for each chunk's own corrections.
        solves = 2 if block.kind == "gated_delta" else 1
        launches += [Launch(within, "scan", products * solves), Launch(between, "scan", products * (1 + solves))]
        if setup.kernels.reads_cache_in_place:
            launches.append(Launch(Stream(chunk_heads * block.head_dim * block.state_dim * STATE_SIZE), "scan"))
    return launches
