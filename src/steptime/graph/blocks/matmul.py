"""Products of activations and weights, however the weights are stored, and their gradients."""

from math import ceil

from steptime.graph.graph import Launch
from steptime.graph.setup import PassSetup
from steptime.graph.tape import KernelRow, Tape, stream_launches
from steptime.ops.gemm import Gemm
from steptime.spec.blocks import Linear
from steptime.spec.dtypes import DTYPE_BYTES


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


def trace_product(tape: Tape, role: str, linear: Linear, stored: str | None) -> None:
    """The forward matmul alone."""
    setup, unpacking = tape.setup, tape.setup.storage.unpacking
    gemm = Gemm(1, linear.outputs, linear.inputs, setup.matmul)
    if stored:
        tape.quantized_matmuls += 1
    if stored not in unpacking.formats:
        tape.forward.record(role, packed(setup, gemm, stored))
    elif unpacking.direct_rows:
        tape.forward.by_tokens(_product_of_tokens, setup, role, gemm, stored)
    else:
        tape.forward.record(role, gemm)


def _product_of_tokens(tokens: float, setup: PassSetup, role: str, gemm: Gemm, stored: str | None) -> list[Launch]:
    return product_launches(setup, role, gemm._replace(m=ceil(tokens)), stored)


def product_launches(setup: PassSetup, role: str, gemm: Gemm, stored: str | None) -> list[Launch]:
    """A matmul of known size, after unpacking its weights if the engine must."""
    unpacking = setup.storage.unpacking
    if stored and stored in unpacking.formats and gemm.m > unpacking.direct_rows:
        unpack = stream_launches("dequantize", gemm.batch * gemm.n * gemm.k, *unpack_rows(setup, stored))
        return [*unpack, Launch(gemm, role)]
    return [Launch(packed(setup, gemm, stored), role)]


def packed(setup: PassSetup, gemm: Gemm, stored: str | None) -> Gemm:
    """The matmul whose kernel reads `stored` weights as they are."""
    return gemm._replace(dtype=setup.storage.multiplied_in(stored, gemm.dtype), weight_dtype=stored) if stored else gemm


def unpack_rows(setup: PassSetup, stored: str) -> tuple[KernelRow, ...]:
    unpacking = setup.storage.unpacking
    return (
        KernelRow("unpack the weights", DTYPE_BYTES[stored], setup.size, unpacking.access),
        KernelRow("unpack an fp32 scale for each 64", writes=4 / 64, calls=unpacking.scale_kernels),
    )


def trace_input_quantizing(tape: Tape, stored: str | None, token_elements: float) -> None:
    if stored in tape.setup.storage.quantized_inputs:
        tape.forward.streams("quantize", token_elements, KernelRow("scale and narrow", tape.size, 1, "reduction"))
