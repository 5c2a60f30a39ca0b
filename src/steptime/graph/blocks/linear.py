"""Linear layers, with autocast's copies, fp8's casts and quantised weights."""

from collections.abc import Sequence

from steptime.graph.blocks.adapters import trace_adapter
from steptime.graph.blocks.matmul import trace_gradients, trace_input_quantizing, trace_product, unpack_rows
from steptime.graph.footprint import Bytes
from steptime.graph.storage import Part
from steptime.graph.tape import KernelRow, Tape
from steptime.ops.gemm import Gemm
from steptime.spec.blocks import Linear
from steptime.spec.dtypes import WeightFormat

AUTOCAST = KernelRow("between fp32 and 16 bits", reads=4, writes=2, access="strided")
# Each operand is read for its scale and then cast. Those that both gradients use are cast again, transposed.
_FP8_CAST = KernelRow("find the scale, or cast", reads=2, writes=1, access="reduction")


def trace_linears(
    tape: Tape,
    linears: Sequence[Linear],
    part: Part,
    input_size: float,
    *,
    input_saved: bool = False,
    joined_name: str | None = None,
) -> float:
    """Layers that read one input, whose elements have `input_size` bytes. Returns the outputs' element size."""
    setup, inputs = tape.setup, linears[0].inputs
    stored = setup.storage.stored(part, linears[0])
    targets = setup.adapters.targets if setup.adapters else frozenset()
    adapted = [linear.name in targets for linear in linears]
    if tape.kernels.joins_projections and joined_name:
        linears = [linears[0]._replace(name=joined_name, outputs=sum(linear.outputs for linear in linears))]
        adapted = [any(adapted)]
    # A quantised layer hands back its input's format, even under autocast.
    output_size = input_size if stored else tape.size
    # Until something copies it, every layer saves the same input tensor.
    unsaved = 0.0 if input_saved else inputs * input_size * tape.saved_input_share
    tape.saved_input_share = 1
    for linear, has_adapter in zip(linears, adapted, strict=True):
        if _trace_base(tape, linear, stored, input_size, output_size, unsaved):
            unsaved = 0.0
        if has_adapter:
            unsaved = trace_adapter(tape, linear, input_size, output_size, unsaved)
        tape.footprint.waiting_bytes += linear.outputs * output_size
    tape.footprint.waiting_bytes = 0
    summing = KernelRow("add the input's gradients", 2 * input_size, input_size, calls=len(linears) - 1)
    tape.backward.streams("residual", inputs, summing)
    return output_size


def _trace_base(
    tape: Tape, linear: Linear, stored: WeightFormat | None, input_size: float, output_size: float, unsaved: float
) -> bool:
    """Returns whether the layer saved the input tensor itself."""
    setup, size, trains = tape.setup, tape.size, tape.setup.trains_weights
    casts_input = input_size != size and not tape.kernels.compiled
    if casts_input:
        cast = KernelRow("cast", input_size, size, "strided")
        tape.both("cast", linear.inputs, cast)
        if output_size != size:
            tape.both("cast", linear.outputs, cast)
    saved_weights, weight_copy = _trace_weight_copy(tape, linear, stored)
    if setup.matmul == "fp8":
        _trace_fp8_casts(tape, linear)
    saved_input = 0.0
    if trains:
        saved_input = linear.inputs * size if casts_input else unsaved * size / input_size
    if setup.matmul == "fp8" and tape.kernels.fp8_casts == "fused":
        saved_input /= size
    operands = Bytes(linear.inputs * input_size + linear.outputs * output_size, fixed=weight_copy)
    gradient = linear.params * tape.weight_size if trains else 0
    tape.hold(saved=Bytes(saved_input, fixed=saved_weights), live=operands, scratch=operands, gradient=gradient)
    # Autograd saves a matmul's operands before it runs.
    tape.needed_for_backward()
    trace_input_quantizing(tape, stored, linear.inputs)
    trace_product(tape, linear.name, linear, stored)
    trace_gradients(tape, linear.name, Gemm(1, linear.outputs, linear.inputs, setup.matmul), trains=trains)
    if linear.bias and tape.kernels.separate_bias:
        tape.forward.streams(linear.name, linear.outputs, KernelRow("add the bias", size, size))
    if linear.bias and trains:
        tape.backward.streams(linear.name, linear.outputs, KernelRow("sum for the bias", size, access="reduction"))
    return trains and not casts_input


def _trace_weight_copy(tape: Tape, linear: Linear, stored: WeightFormat | None) -> tuple[float, float]:
    """Unpacking or casting the weight. Returns the bytes saved for the backward pass, and those live meanwhile."""
    weights, unpacking = linear.inputs * linear.outputs, tape.setup.storage.unpacking
    copy = weights * tape.size
    if stored and unpacking.covers(stored):
        # Kernels that read a few rows directly make the choice for each batch, in `trace_product`.
        if not unpacking.direct_rows:
            for direction in (tape.forward, tape.backward):
                direction.on_weights("dequantize", weights, *unpack_rows(tape.setup, stored))
        return 0, copy
    if stored or tape.weight_size == tape.size:
        return 0, 0
    tape.forward.on_weights("cast", weights, AUTOCAST)
    if not tape.setup.trains_weights:
        return copy, 0
    tape.backward.on_weights("cast", weights, AUTOCAST)
    tape.footprint.cast_bytes += copy
    return copy, copy


def _trace_fp8_casts(tape: Tape, linear: Linear) -> None:
    """Four kernels over the input and weight, then five over those and the output's gradient, at their mean size."""
    if tape.kernels.fp8_casts == "fused":
        both_ways = KernelRow("cast, plain and transposed", reads=2, writes=2)
        tape.forward.streams("cast", linear.inputs, both_ways)
        tape.backward.streams("cast", linear.outputs, both_ways)
        return
    weights = linear.inputs * linear.outputs
    tape.forward.streams("cast", linear.inputs / 2, _FP8_CAST._replace(calls=4), fixed_elements=weights / 2)
    sides = linear.inputs + linear.outputs
    tape.backward.streams("cast", sides / 3, _FP8_CAST._replace(calls=5), fixed_elements=weights / 3)
