"""LoRA as peft's Linear.forward has it: result + lora_B(lora_A(dropout(x))) * scaling."""

from steptime.graph.blocks.matmul import trace_matmul
from steptime.graph.footprint import Bytes
from steptime.graph.graph import Launch
from steptime.graph.tape import KernelRow, Tape
from steptime.ops.gemm import Gemm
from steptime.spec.blocks import Linear
from steptime.spec.dtypes import DTYPE_BYTES


def trace_adapter(tape: Tape, linear: Linear, input_size: float, output_size: float, unsaved: float) -> float:
    """`unsaved` is the bytes of the input that nothing has saved yet. Returns its new value."""
    setup, adapters = tape.setup, tape.setup.adapters
    assert adapters
    if adapters.fused:
        return _trace_fused(tape, linear, unsaved)
    stored_size, dropout = DTYPE_BYTES[adapters.dtype], adapters.dropout and setup.training
    autocast = setup.autocast or tape.weight_size != tape.size
    dtype = setup.plain_matmul if autocast or stored_size == tape.size else adapters.dtype
    size = DTYPE_BYTES[dtype]
    # peft casts the input to the adapter's format, and autocast casts it back.
    casts = [input_size != stored_size, stored_size != size].count(True)
    copies_input = casts > 0 or dropout
    if tape.kernels.compiled:
        _trace_compiled(tape, linear, input_size, size, output_size, copies_input)
    else:
        _trace_eager_input(tape, linear, input_size, stored_size, casts, dropout)
        _trace_eager_output(tape, linear, size, output_size)

    params = adapters.rank * (linear.inputs + linear.outputs)
    saved = Bytes(adapters.rank * size)
    if dropout:
        saved += Bytes(linear.inputs)
    if stored_size != size:
        tape.forward.tiny("lora", 2)
        tape.backward.tiny("lora", 2)
        saved += Bytes(fixed=params * size)
    saved += Bytes(linear.inputs * size if copies_input else unsaved)
    trace_matmul(tape, "lora", adapters.rank, linear.inputs, dtype, trains=True)
    # The peak is in the forward pass, which a checkpoint replays: the base output, the update and its scaled copy.
    updates = 1 if tape.kernels.compiled else 2
    inputs = linear.inputs * (input_size + size)
    scratch = max(linear.outputs * (output_size + updates * size), inputs)
    tape.hold(saved=saved, live=scratch + inputs, scratch=scratch, gradient=params * stored_size)
    trace_matmul(tape, "lora", linear.outputs, adapters.rank, dtype, trains=True)
    if adapters.dora:
        _trace_magnitude(tape, linear, dtype, recomputes_base=dropout)
    return unsaved if copies_input else 0.0


def _trace_fused(tape: Tape, linear: Linear, unsaved: float) -> float:
    """Unsloth's fast_lora.py, which Axolotl adapts: the update is added to the base output by its own matmul."""
    setup, adapters, size = tape.setup, tape.setup.adapters, tape.size
    assert adapters
    rank, dtype, dropout = adapters.rank, setup.plain_matmul, adapters.dropout and setup.training
    if DTYPE_BYTES[adapters.dtype] != size:
        tape.forward.tiny("lora", 2)
        tape.backward.tiny("lora", 2)
    if dropout:
        tape.both("lora", linear.inputs, KernelRow("drop, with a mask", size, size + 1))
    trace_matmul(tape, "lora", rank, linear.inputs, dtype, trains=True)
    trace_matmul(tape, "lora", linear.outputs, rank, dtype, trains=True)
    # Backward, the narrow product is made again. Both passes read the tensor that they add to.
    tape.backward.record("lora", Gemm(1, rank, linear.inputs, dtype))
    tape.forward.streams("lora", linear.outputs, KernelRow("read for addmm", size))
    tape.backward.streams("lora", linear.inputs, KernelRow("read for addmm", size))
    # The gated MLP's backward kernel makes the down projection's input again.
    kept = 0 if linear.name == "down_proj" else unsaved
    gradient = rank * (linear.inputs + linear.outputs) * DTYPE_BYTES[adapters.dtype]
    tape.hold(saved=kept + (linear.inputs if dropout else 0), gradient=gradient)
    return 0.0


def _trace_magnitude(tape: Tape, linear: Linear, dtype: str, *, recomputes_base: bool) -> None:
    """peft's DoraLinearLayer divides by the norm of W + BA, which it builds whole in each forward pass."""
    assert tape.setup.adapters
    size, weights = DTYPE_BYTES[dtype], linear.inputs * linear.outputs
    tape.forward.by_tokens(
        "lora", _whole_update, Gemm(linear.outputs, linear.inputs, tape.setup.adapters.rank, dtype, "nn")
    )
    building = (KernelRow("cast or scale", size, size, calls=2), KernelRow("add", 2 * size, size))
    tape.forward.on_weights("lora", weights, *building, KernelRow("norm", size, access="reduction"))
    tape.both("lora", linear.outputs, KernelRow("rescale each result, and add", 2 * size, size, calls=3))
    if recomputes_base:
        # The base layer's output is of no use, since it saw the input before dropout.
        trace_matmul(tape, "lora", linear.outputs, linear.inputs, dtype, trains=False)
    # The magnitude's gradient needs both results.
    tape.hold(saved=2 * linear.outputs * size, scratch=Bytes(2 * linear.outputs * size, fixed=3 * weights * size))


def _whole_update(tokens: float, gemm: Gemm) -> list[Launch]:
    return [Launch(gemm, "lora")]


def _trace_compiled(
    tape: Tape, linear: Linear, input_size: float, size: float, output_size: float, copies_input: bool
) -> None:
    if copies_input:
        tape.forward.streams("lora", linear.inputs, KernelRow("cast and drop", input_size, size))
    tape.forward.streams("lora", linear.outputs, KernelRow("scale and add", size, output_size))
    tape.backward.streams("lora", linear.outputs, KernelRow("scale", size, size))
    tape.backward.streams("lora", linear.inputs, KernelRow("add to the input's gradient", 2 * size, size))


def _trace_eager_input(
    tape: Tape, linear: Linear, input_size: float, stored_size: float, casts: int, dropout: bool
) -> None:
    tape.both("lora", linear.inputs, KernelRow("cast", reads=2, writes=4, access="strided", calls=casts))
    if dropout:
        tape.both("lora", linear.inputs, KernelRow("drop, with a mask", stored_size, stored_size + 1))
    tape.backward.streams("lora", linear.inputs, KernelRow("add to the input's gradient", 2 * input_size, input_size))


def _trace_eager_output(tape: Tape, linear: Linear, size: float, output_size: float) -> None:
    scale = KernelRow("scale", size, size)
    narrow = KernelRow("cast between fp32 and 16 bits", reads=4, writes=2, access="strided")
    if size == output_size:
        tape.forward.streams("lora", linear.outputs, scale, KernelRow("add", 2 * size, size))
        tape.backward.streams("lora", linear.outputs, scale)
    else:
        mixed_add = KernelRow("add 16 bits to fp32", reads=6, writes=4, access="strided")
        tape.forward.streams("lora", linear.outputs, scale, mixed_add, narrow)
        tape.backward.streams("lora", linear.outputs, scale, narrow._replace(calls=2))
