"""Compute-bound torch operators: matmuls, convolutions and attention."""

from collections.abc import Callable, Sequence
from itertools import compress
from math import prod
from typing import Any

import torch
from torch import Tensor

from steptime.dryrun.operands import Operands, tensor_bytes
from steptime.ops.attention import FusedAttention
from steptime.ops.gemm import Gemm
from steptime.ops.operator import Operator
from steptime.ops.stream import Stream
from steptime.spec.dtypes import DTYPE_BYTES

_DTYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}


def dtype_of(tensor: Tensor, backend: Any = None) -> str:
    if tensor.dtype is torch.float32 and (backend or torch.backends.cuda.matmul).fp32_precision == "tf32":
        return "tf32"
    return "fp8" if tensor.is_floating_point() and tensor.itemsize == 1 else _DTYPES.get(tensor.dtype, "")


def on_cpu(name: str, kernels: list[Operator], operands: Operands) -> list[Operator]:
    plain = [op._replace(dtype="fp32") if isinstance(op, Gemm) and op.dtype == "tf32" else op for op in kernels]
    if not name.startswith("convolution"):
        return plain
    # oneDNN copies each operand into its own blocked layout, and each result back.
    copied = (*operands.inputs, *operands.outputs)
    return [*plain, *(Stream(2 * tensor_bytes([tensor]), "strided") for tensor in copied)]


def _layout(left: Tensor, right: Tensor) -> str:
    if left.stride(-1) != 1:
        return "tn"
    return "nn" if right.stride(-1) == 1 else "nt"


def _matmul(name: str, operands: Operands) -> list[Operator]:
    left, right = operands.inputs[1:3] if "add" in name else operands.inputs[:2]
    if right.ndim == 1:
        return [Gemm(1, left.shape[0] if left.ndim == 2 else 1, right.shape[0], dtype_of(left))]
    (m, k), n = left.shape[-2:], right.shape[-1]
    return [Gemm(m, n, max(k, 1), dtype_of(left), _layout(left, right), prod(left.shape[:-2]))]


def unpack_and_multiply(left: Tensor, weight_shape: Sequence[int]) -> tuple[Stream, Gemm]:
    """What bitsandbytes does with all but a few rows."""
    n, k = weight_shape
    return Stream(n * k * (DTYPE_BYTES["nf4"] + left.itemsize)), Gemm(left.numel() // k, n, k, dtype_of(left))


def _grouped_matmul(name: str, operands: Operands) -> list[Operator]:
    """Offsets cut one dimension into groups, which are taken to be even."""
    left, right, *rest = operands.inputs
    (m, k), n = left.shape[-2:], right.shape[-1]
    groups = len(rest[0]) if operands.named.get("offs") is not None else len(left)
    if left.ndim == right.ndim == 2:
        k = -(-k // groups)
    elif left.ndim == 2:
        groups = min(groups, m)
        m = -(-m // groups)
    elif right.ndim == 2:
        n = -(-n // groups)
    return [Gemm(m, n, k, dtype_of(left), _layout(left, right), groups)]


def _convolution(name: str, operands: Operands) -> list[Operator]:
    """As the implicit GEMM that cuDNN runs (NVIDIA, Convolutional Layers User's Guide)."""
    named = operands.named
    image, weight, groups = named["input"], named["weight"], named["groups"]
    output = named.get("grad_output", operands.outputs[0])
    positions = (image if named["transposed"] else output).numel() // weight.shape[0]
    filters, depth, window = weight.shape[0] // groups, prod(weight.shape[1:]), prod(weight.shape[2:])
    dtype = dtype_of(image, torch.backends.cudnn.conv)  # type: ignore[attr-defined]
    # Backward gives the gradients of the input and of the weight, each only if it is wanted.
    passes = ["nt"] if name == "convolution" else list(compress(("nn", "tn"), named["output_mask"]))
    if weight.shape[1] == 1 and groups > 1:
        depthwise = Stream(tensor_bytes((image, output)), "strided", 2.0 * positions * groups * filters * depth)
        return [depthwise] * len(passes)
    # Windows overlap, so the unfolded image is never read whole. The second shape has the same FLOPs, and the true
    # bytes of the image and the output.
    shapes = ((positions, filters), (-(-positions // window), filters * window))
    rows, columns = min(shapes, key=lambda shape: Gemm(shape[0], shape[1], depth, dtype).bytes)
    sizes = {
        "nt": (rows, columns, depth),
        "nn": (rows, depth, columns),
        "tn": (columns, depth, rows),
    }
    return [Gemm(m, n, k, dtype, layout, groups) for layout, (m, n, k) in sizes.items() if layout in passes]


def _attention(name: str, operands: Operands) -> list[Operator]:
    query, key, value = (operands.named[operand] for operand in ("query", "key", "value"))
    batch, heads, q_len, head_dim = query.shape
    return [
        FusedAttention(
            batch=batch,
            heads=heads,
            kv_heads=key.shape[1],
            head_dim=head_dim,
            q_len=q_len,
            kv_len=key.shape[2],
            dtype=_DTYPES[query.dtype],
            causal=bool(operands.named.get("is_causal")),
            v_dim=value.shape[3] if value.shape[3] != head_dim else None,
            backward=name.endswith("backward"),
            kernel="efficient" if "efficient" in name else "flash2",
        )
    ]


COMPUTE_BOUND: dict[str, Callable[[str, Operands], list[Operator]]] = {
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "_scaled_mm", "_addmm_activation"), _matmul),
    "_grouped_mm": _grouped_matmul,
    **dict.fromkeys(("convolution", "convolution_backward"), _convolution),
    **{
        f"_scaled_dot_product_{kernel}{direction}": _attention
        for kernel in ("flash_attention", "efficient_attention", "flash_attention_for_cpu")
        for direction in ("", "_backward")
    },
}
