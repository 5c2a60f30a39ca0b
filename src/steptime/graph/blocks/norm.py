"""RMSNorm and LayerNorm."""

from steptime.graph.tape import KernelRow, Tape


def trace_norm(
    tape: Tape, kind: str, rows: float, width: int, input_size: float, *, adds_residual: bool = False
) -> float:
    """Over `rows` rows for each token. Returns the output's element size: under autocast the weight makes it fp32."""
    trains, elements = tape.setup.trains_weights, rows * width
    output_size = max(input_size, tape.weight_size)
    if kind == "layer" or tape.kernels.norm != "eager":
        tensors = 2 if adds_residual else 1
        forward = KernelRow("normalise", tensors * input_size, tensors * output_size, "reduction")
        tape.forward.streams("norm", elements, forward)
        # One kernel for the input's gradient, and one for the weight's.
        backward = KernelRow("gradient", input_size + output_size, input_size, "reduction", calls=2 if trains else 1)
        tape.backward.streams("norm", elements, backward)
        saved, live, scratch = input_size, output_size, 2 * output_size
    else:
        _trace_eager_rms_norm(tape, elements, input_size, output_size)
        # The fp32 input, and for the weight's gradient the normalised values.
        normalised = 4 if kind == "rms_fp32" else input_size
        saved = 4 + (normalised if trains else 0)
        live, scratch = output_size + 2 * 4, 4 * 4
    # Each row keeps its fp32 scale.
    tape.hold(saved=elements * saved + rows * 4, live=elements * live, scratch=elements * scratch)
    return output_size


def _trace_eager_rms_norm(tape: Tape, elements: float, input_size: float, output_size: float) -> None:
    """LlamaRMSNorm, which works in fp32, and autograd's derivative of each of its operators."""
    casts = [] if input_size == 4 else [KernelRow("cast up or down", reads=2, writes=4, access="strided", calls=2)]
    forward = [
        KernelRow("square", reads=4, writes=4),
        KernelRow("mean", reads=4, access="reduction"),
        KernelRow("scale", reads=4, writes=4, access="strided"),
        KernelRow("weigh", input_size, output_size, "strided"),
    ]
    backward = [
        KernelRow("gradient times weight", output_size, output_size, "strided"),
        KernelRow("times the scale", reads=4, writes=4, access="strided"),
        KernelRow("times the input", reads=8, writes=4),
        KernelRow("sum for the scale's gradient", reads=4, access="reduction"),
        KernelRow("spread the mean's gradient", writes=4, access="strided"),
        KernelRow("x ** 1, and twice that", reads=4, writes=4, calls=2),
        KernelRow("times the square's gradient", reads=8, writes=4),
        KernelRow("add the two paths", reads=8, writes=4),
    ]
    if tape.setup.trains_weights:
        backward += [
            KernelRow("gradient times normalised input", 2 * output_size, output_size),
            KernelRow("sum for the weight's gradient", output_size, access="reduction"),
        ]
    tape.forward.streams("norm", elements, *forward, *casts)
    tape.backward.streams("norm", elements, *backward, *casts)
    # Adding epsilon and the inverse square root, on one value a row.
    tape.forward.tiny("norm", 2)
    tape.backward.tiny("norm", 3)
