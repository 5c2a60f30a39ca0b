"""Activations, RoPE, gates, dropout and residual adds. Sizes are for each token."""

from typing import NamedTuple

from steptime.graph.tape import KernelRow, Tape
from steptime.ops.stream import Access


class _EagerActivation(NamedTuple):
    forward_kernels: int = 1
    backward_kernels: int = 1
    saved_tensors: int = 1


# Those that transformers spells out in several torch operators.
_COMPOSITE = {
    "gelu_new": _EagerActivation(8, 11, 4),
    "gelu_fast": _EagerActivation(9, 13, 7),
    "quick_gelu": _EagerActivation(3, 5, 2),
    "xielu": _EagerActivation(12, 20, 4),
    "relu2": _EagerActivation(2, 4, 1),
    "clamped_silu": _EagerActivation(6, 16, 4),
}


def trace_activation(tape: Tape, name: str, elements: float, size: float, *, gated: bool, halves: bool) -> None:
    """act(x), or act(gate) * up. With `halves`, gate and up are halves of one tensor."""
    if tape.kernels.activation == "eager":
        _trace_eager_activation(tape, _COMPOSITE.get(name, _EagerActivation()), elements, size, gated, halves)
        return
    inputs = (2 if gated else 1) * size
    tape.forward.streams("activation", elements, KernelRow(name, inputs, size))
    tape.backward.streams("activation", elements, KernelRow("gradient", inputs + size, inputs))
    tape.hold(saved=elements * inputs, live=elements * (inputs + size), scratch=2 * elements * size)


def _trace_eager_activation(
    tape: Tape, activation: _EagerActivation, elements: float, size: float, gated: bool, halves: bool
) -> None:
    access: Access = "strided" if halves else "contiguous"
    forward = [KernelRow("activate", size, size, access, activation.forward_kernels)]
    backward = [KernelRow("activation's gradient", 2 * size, size, access, activation.backward_kernels)]
    saved, live, scratch = activation.saved_tensors, 2, 2
    if gated:
        forward.append(KernelRow("times up", 2 * size, size, access))
        backward.append(KernelRow("gradient of each factor", 2 * size, size, access, calls=2))
        saved, live, scratch = saved + 2, 3, 3
    if halves:
        backward.append(KernelRow("join the halves' gradients", 2 * size, 2 * size))
    if halves or activation.forward_kernels > 1:
        live += 1
    tape.forward.streams("activation", elements, *forward)
    tape.backward.streams("activation", elements, *backward)
    tensor = elements * size
    tape.hold(saved=saved * tensor, live=live * tensor, scratch=scratch * tensor)


def trace_rope(tape: Tape, elements: float, size: float) -> None:
    """x * cos + rotate_half(x) * sin for queries and for keys; `elements` counts both. Only cos and sin are saved."""
    size = max(size, tape.weight_size)
    if tape.kernels.rope == "fused":
        tape.both("rope", elements, KernelRow("rotate both in place", size, size))
        return
    if tape.kernels.rope == "compiled":
        forward = backward = [KernelRow("rotate", size, size)]
    else:
        products = KernelRow("times cos, times sin", size, size, calls=2)
        negate = KernelRow("negate half", size / 2, size / 2)
        add = KernelRow("add", 2 * size, size)
        forward = [products, negate, KernelRow("join the halves", size, size), add]
        zeros = KernelRow("zeros for each half's gradient", writes=size, calls=2)
        copies = KernelRow("copy each half in", size / 2, size / 2, calls=2)
        backward = [products, negate, zeros, copies, add._replace(calls=2)]
    # Each runs once for queries and once for keys, on transposed views.
    for direction, rows in ((tape.forward, forward), (tape.backward, backward)):
        direction.streams("rope", elements / 2, *(row._replace(access="strided", calls=2 * row.calls) for row in rows))
    tape.hold(live=4 * elements * size, scratch=4 * elements * size)


def trace_gate(tape: Tape, elements: float, size: float) -> None:
    """x * sigmoid(gate)."""
    product = KernelRow("multiply", 2 * size, size, "contiguous" if tape.kernels.activation == "fused" else "strided")
    if tape.kernels.activation == "eager":
        tape.forward.streams("activation", elements, KernelRow("sigmoid", size, size, "strided"), product)
        tape.backward.streams("activation", elements, product._replace(calls=3))
    else:
        tape.forward.streams("activation", elements, product)
        tape.backward.streams("activation", elements, product._replace(calls=2))
    tape.hold(saved=elements * size, live=3 * elements * size, scratch=3 * elements * size)


def trace_dropout(tape: Tape, elements: float, size: float) -> None:
    """One fused kernel that keeps a mask of one byte an element."""
    if not tape.setup.training:
        return
    if not tape.kernels.compiled:
        tape.both("dropout", elements, KernelRow("drop", size, size + 1))
    tape.hold(saved=elements, scratch=2 * elements * size)


def trace_residual(tape: Tape, elements: float) -> None:
    """Compiled, the add joins the next norm's kernel, and costs only its extra operand and output."""
    size = tape.weight_size
    tape.both("residual", elements, KernelRow("add", size if tape.kernels.compiled else 2 * size, size))
