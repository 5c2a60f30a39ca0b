"""Hyper-connections (DeepSeek-V4): several residual streams, which each block reads and writes with learnt weights."""

from steptime.graph.blocks.matmul import trace_matmul
from steptime.graph.blocks.norm import trace_norm
from steptime.graph.tape import KernelRow, Tape

# Twenty rounds of Sinkhorn's normalisation, each a sum, an epsilon and a division by rows and then by columns.
_EAGER_SINKHORN_KERNELS = 20 * 6


def trace_hyper_connection(tape: Tape, streams: int, hidden: int) -> None:
    """Around one block. The weights come from a narrow fp32 matmul over all the streams, after a norm."""
    size, width, is_eager = tape.size, streams * hidden, tape.kernels.norm == "eager"
    if is_eager:
        trace_norm(tape, "rms_fp32", 1, width, size)
    dtype = "fp32" if is_eager else tape.setup.plain_matmul
    trace_matmul(tape, "residual", (2 + streams) * streams, width, dtype, trains=tape.setup.trains_weights)
    for direction in (tape.forward, tape.backward):
        direction.tiny("residual", _EAGER_SINKHORN_KERNELS if is_eager else 1)
    collapse = KernelRow("weigh and sum the streams", size, size / streams, "reduction")
    spread = KernelRow("mix the streams and add the block's output", size + size / streams, size)
    tape.both("residual", width, collapse, spread)
    tape.hold(saved=(width + hidden) * size, live=2 * width * size, scratch=2 * width * size)
