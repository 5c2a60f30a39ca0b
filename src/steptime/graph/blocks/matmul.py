"""Products of activations and weights, however the weights are stored, and their gradients."""

from math import ceil

from steptime.graph.graph import Launch
from steptime.graph.setup import PassSetup
from steptime.graph.tape import KernelRow, Tape, stream_launches
from steptime.ops.gemm import Gemm
from steptime.spec.blocks import Linear
from steptime.spec.dtypes import DTYPE_BYTES, WeightFormat


def trace_matmul(tape: Tape, role: str, outputs: int, inputs: int, dtype: str, *, trains: bool) -> None:
    """y = x @ W.T for an unquantised W, and its gradients."""
    forward = Gemm(1, outputs, inputs, dtype)
    tape.forward.record(role, forward)
    trace_gradients(tape, role, forward, trains=trains)


def trace_gradients(tape: Tape, role: str, forward: Gemm, *, trains: bool) -> None:
    for gemm in gradient_gemms(forward, trains=trains):
        tape.backward.record(role, gemm)


def gradient_gemms(forward: Gemm, *, trains: bool) -> list[Gemm]:
    """For y = x @ W.T: dx = dy @ W and, if W trains, dW = dy.T @ x."""
    rows, outputs, inputs = ceil(forward.m), forward.n, forward.k
    gemms = [Gemm(rows, inputs, outputs, forward.dtype, "nn", forward.batch)]
    if trains:
        gemms.append(Gemm(outputs, inputs, rows, forward.dtype, "tn", forward.batch))
    return gemms


def trace_product(tape: Tape, role: str, linear: Linear, stored: WeightFormat | None) -> None:
    """The forward matmul alone."""
    setup, unpacking = tape.setup, tape.setup.storage.unpacking
    gemm = Gemm(1, linear.outputs, linear.inputs, setup.matmul)
    if stored:
        tape.quantized_matmuls += 1
    if not unpacking.covers(stored):
        tape.forward.record(role, packed(setup, gemm, stored))
    elif unpacking.direct_rows:
        tape.forward.by_tokens(role, product_of_tokens, setup, role, gemm, stored)
    else:
        tape.forward.record(role, gemm)


def product_of_tokens(
    tokens: float, setup: PassSetup, role: str, gemm: Gemm, stored: WeightFormat | None
) -> list[Launch]:
    return product_launches(setup, role, gemm._replace(m=ceil(tokens)), stored)


def product_launches(setup: PassSetup, role: str, gemm: Gemm, stored: WeightFormat | None) -> list[Launch]:
    """A matmul of known size, after unpacking its weights if the engine must."""
    unpacking = setup.storage.unpacking
    if stored and unpacking.covers(stored) and gemm.m > unpacking.direct_rows:
        unpack = stream_launches("dequantize", gemm.batch * gemm.n * gemm.k, *unpack_rows(setup, stored))
        return [*unpack, Launch(gemm, role)]
    return [Launch(packed(setup, gemm, stored), role)]


def packed(setup: PassSetup, gemm: Gemm, stored: WeightFormat | None) -> Gemm:
    """The matmul whose kernel reads `stored` weights as they are."""
    if not stored:
        return gemm
    dtype, own_size = setup.storage.multiplied_in(stored, gemm.dtype), stored.bytes
    return gemm._replace(
        dtype=dtype,
        weight_dtype=stored.name,
        own_weight_size=None if own_size == DTYPE_BYTES[stored.name] else own_size,
    )


def unpack_rows(setup: PassSetup, stored: WeightFormat) -> tuple[KernelRow, ...]:
    unpacking = setup.storage.unpacking
    return (
        KernelRow("unpack the weights", stored.bytes, setup.size, unpacking.access),
        KernelRow("unpack an fp32 scale for each 64", writes=4 / 64, calls=unpacking.scale_kernels),
    )


def trace_input_quantizing(tape: Tape, stored: WeightFormat | None, token_elements: float) -> None:
    if stored and tape.setup.storage.quantizes_input(stored):
        tape.forward.streams("quantize", token_elements, KernelRow("scale and narrow", tape.size, 1, "reduction"))
