"""Translates one call of a torch operator into the operators that steptime has cost models for."""

from collections.abc import Callable, Sequence
from itertools import compress
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steptime.dryrun.recording import OperatorCall
from steptime.ops.attention import FusedAttention
from steptime.ops.gemm import Gemm
from steptime.ops.operator import Operator
from steptime.ops.rowwise import ROW_WISE
from steptime.ops.stream import Access, Stream
from steptime.spec.dtypes import DTYPE_BYTES


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ALLOCATORS = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
# They write their output and read nothing of its size.
_WRITERS = _names(
    "zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full fill zero arange linspace eye rand"
    " randn randint rand_like randn_like randint_like normal uniform bernoulli random exponential scalar_tensor"
    " nll_loss_backward nll_loss2d_backward"
)
# They read only what they output.
_GATHERS = _names("embedding index index_select gather take masked_select")
# In place, they touch only the elements that they are given.
_SCATTERS = _names("index_put _index_put_impl index_add index_copy scatter scatter_add scatter_reduce masked_scatter")
_COPIES = _names(
    "_to_copy copy cat stack constant_pad_nd flip roll repeat tril triu slice_backward select_backward slice_scatter"
    " select_scatter embedding_dense_backward max_pool2d_with_indices max_pool2d_with_indices_backward avg_pool2d"
    " avg_pool2d_backward upsample_nearest2d upsample_nearest2d_backward"
)
_ELEMENTWISE = _names(
    "native_dropout native_dropout_backward gelu gelu_backward masked_fill floor_divide where softplus_backward"
    " hardtanh_backward leaky_relu_backward hardswish hardswish_backward mse_loss_backward _amp_update_scale"
)
_SOFTMAXES = _names("_softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data")
# The statistics take a pass of their own over the inputs.
_TWO_PASS_NORMS = _names(
    "native_batch_norm native_batch_norm_backward _native_batch_norm_legit native_group_norm"
    " native_group_norm_backward native_layer_norm_backward"
)
_REDUCTIONS = _names("native_layer_norm sum mean max min amax any all argmax linalg_vector_norm mse_loss cumsum")
# For each element, forward or backward. They matter on a CPU, where arithmetic can outlast the traffic.
_FLOPS = {
    **{name: ROW_WISE[name].flops for name in ("gelu", "silu")},
    **dict.fromkeys(("_softmax", "_safe_softmax", "_log_softmax"), ROW_WISE["softmax"].flops),
    **dict.fromkeys(("native_layer_norm", "native_batch_norm", "native_group_norm"), ROW_WISE["layer_norm"].flops),
    # A random number takes a few dozen integer operations.
    **dict.fromkeys(("bernoulli", "normal", "uniform", "rand", "randn", "rand_like", "randn_like"), 40),
}
# A longer row does not fit in a block's shared memory, so a softmax reads it twice.
_SHARED_MEMORY_BYTES = 48 * 1024
_DTYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}


class Operands(NamedTuple):
    #: Every argument, by its name in the operator's schema.
    named: dict[str, Any]
    inputs: Sequence[Tensor]
    #: New tensors, and those changed in place.
    outputs: Sequence[Tensor]
    in_place: bool


def translate(operator: Any, operands: Operands, is_gpu: bool) -> OperatorCall | None:
    """None for an operator that launches nothing."""
    name = operator._schema.name.removeprefix("aten::").removesuffix("_")
    if name in ALLOCATORS or not any(tensor.numel() for tensor in operands.outputs):
        return None
    if name == "bitsandbytes::gemm_4bit":
        return OperatorCall("mm", _unpack_and_multiply(operands.inputs[0], operands.named["shapeB"]))
    formats_known = all(_dtype(tensor) or not tensor.is_floating_point() for tensor in operands.inputs)
    if name in _COMPUTE_BOUND and formats_known and _dtype(operands.inputs[0]):
        kernels = _COMPUTE_BOUND[name](name, operands)
        return OperatorCall(name, tuple(kernels if is_gpu else _on_cpu(name, kernels, operands)))
    if name.startswith(("_foreach_", "_fused_ad", "_fused_sgd", "_amp_foreach")):
        return _over_lists(name, operands, is_gpu)
    stream = _stream(name, operator.tags, operands)
    return OperatorCall(name, (stream or by_bytes(operands.inputs, operands.outputs),), modelled=stream is not None)


def by_bytes(inputs: Sequence[Tensor], outputs: Sequence[Tensor] = ()) -> Stream:
    return Stream(_bytes(inputs) + _bytes(outputs), "strided")


def _bytes(tensors: Sequence[Tensor]) -> float:
    """A broadcast dimension is read once."""
    return float(
        sum(
            tensor.itemsize * prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
            for tensor in tensors
        )
    )


def _stream(name: str, tags: Sequence[Any], operands: Operands) -> Stream | None:
    inputs, outputs = operands.inputs, operands.outputs
    read, written = _bytes(inputs), _bytes(outputs)
    access: Access = "strided"
    if name in _WRITERS:
        read, access = 0, "contiguous"
    elif name in _GATHERS:
        read = written
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        read = 2 * _bytes(inputs[1:])
    elif name in _SCATTERS:
        if operands.in_place:
            read, written = 2 * _bytes(inputs[1:]), _bytes(inputs[-1:])
    elif name.startswith("bitsandbytes::"):
        access = "contiguous"
    elif name in _SOFTMAXES:
        row_bytes = inputs[0].shape[operands.named["dim"]] * inputs[0].itemsize if inputs[0].ndim else 0
        read, access = read + (_bytes(inputs[:1]) if row_bytes > _SHARED_MEMORY_BYTES else 0), "reduction"
    elif name in _TWO_PASS_NORMS:
        read, access = 2 * read, "reduction"
    elif name in _REDUCTIONS or any(tag.name == "reduction" for tag in tags):
        access = "reduction"
    elif name in _COPIES or name in _ELEMENTWISE or torch.Tag.pointwise in tags:
        read = _bytes(inputs[1:]) if name == "copy" else read
        access = "contiguous" if _is_vectorised(inputs, outputs[0]) else "strided"
    else:
        return None
    flops = _FLOPS.get(name.removesuffix("_data").removesuffix("_backward"), 0) * outputs[0].numel()
    return Stream(read + written, access, flops, new_share=0 if operands.in_place else written / (read + written))


def _is_vectorised(inputs: Sequence[Tensor], output: Tensor) -> bool:
    """torch vectorises a kernel whose operands all lie in memory alike and need no cast (CUDALoops.cuh)."""

    def arrangement(tensor: Tensor) -> list[tuple[int, int]]:
        return [(size, stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]

    arrays = [tensor for tensor in (*inputs, output) if tensor.ndim]
    dtypes = {tensor.dtype for tensor in arrays} - {torch.bool}
    return len(dtypes) <= 1 and all(arrangement(tensor) == arrangement(output) for tensor in arrays)


def _over_lists(name: str, operands: Operands, is_gpu: bool) -> OperatorCall:
    """One kernel walks many tensors on a GPU. A CPU runs one for each."""
    first = next(iter(operands.named.values()))
    written = _bytes(operands.outputs)
    if name.startswith("_fused_"):
        # The schema marks the gradients as changed, which they are only when a loss scale is given.
        written -= _bytes(operands.named["grads"])
    moved, count = _bytes(operands.inputs) + written, 1 if is_gpu else len(first)
    stream = Stream(moved / count, new_share=0 if operands.in_place else written / moved)
    return OperatorCall(name, (stream,) * count, tensors=len(first))


def _dtype(tensor: Tensor, backend: Any = None) -> str:
    if tensor.dtype is torch.float32 and (backend or torch.backends.cuda.matmul).fp32_precision == "tf32":
        return "tf32"
    return "fp8" if tensor.is_floating_point() and tensor.itemsize == 1 else _DTYPES.get(tensor.dtype, "")


def _on_cpu(name: str, kernels: list[Operator], operands: Operands) -> list[Operator]:
    plain = [op._replace(dtype="fp32") if isinstance(op, Gemm) and op.dtype == "tf32" else op for op in kernels]
    if not name.startswith("convolution"):
        return plain
    # oneDNN copies each operand into its own blocked layout, and each result back.
    return [*plain, *(Stream(2 * _bytes([tensor]), "strided") for tensor in (*operands.inputs, *operands.outputs))]


def _layout(left: Tensor, right: Tensor) -> str:
    if left.stride(-1) != 1:
        return "tn"
    return "nn" if right.stride(-1) == 1 else "nt"


def _matmul(name: str, operands: Operands) -> list[Operator]:
    left, right = operands.inputs[1:3] if "add" in name else operands.inputs[:2]
    if right.ndim == 1:
        return [Gemm(1, left.shape[0] if left.ndim == 2 else 1, right.shape[0], _dtype(left))]
    (m, k), n = left.shape[-2:], right.shape[-1]
    return [Gemm(m, n, max(k, 1), _dtype(left), _layout(left, right), prod(left.shape[:-2]))]


def _unpack_and_multiply(left: Tensor, weight_shape: Sequence[int]) -> tuple[Stream, Gemm]:
    """What bitsandbytes does with all but a few rows."""
    n, k = weight_shape
    return Stream(n * k * (DTYPE_BYTES["nf4"] + left.itemsize)), Gemm(left.numel() // k, n, k, _dtype(left))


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
    return [Gemm(m, n, k, _dtype(left), _layout(left, right), groups)]


def _convolution(name: str, operands: Operands) -> list[Operator]:
    """As the implicit GEMM that cuDNN runs (NVIDIA, Convolutional Layers User's Guide)."""
    named = operands.named
    image, weight, groups = named["input"], named["weight"], named["groups"]
    output = named.get("grad_output", operands.outputs[0])
    positions = (image if named["transposed"] else output).numel() // weight.shape[0]
    filters, depth, window = weight.shape[0] // groups, prod(weight.shape[1:]), prod(weight.shape[2:])
    dtype = _dtype(image, torch.backends.cudnn.conv)  # type: ignore[attr-defined]
    # Backward gives the gradients of the input and of the weight, each only if it is wanted.
    passes = ["nt"] if name == "convolution" else list(compress(("nn", "tn"), named["output_mask"]))
    if weight.shape[1] == 1 and groups > 1:
        depthwise = Stream(_bytes((image, output)), "strided", 2.0 * positions * groups * filters * depth)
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


_COMPUTE_BOUND: dict[str, Callable[[str, Operands], list[Operator]]] = {
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "_scaled_mm", "_addmm_activation"), _matmul),
    "_grouped_mm": _grouped_matmul,
    **dict.fromkeys(("convolution", "convolution_backward"), _convolution),
    **{
        f"_scaled_dot_product_{kernel}{direction}": _attention
        for kernel in ("flash_attention", "efficient_attention", "flash_attention_for_cpu")
        for direction in ("", "_backward")
    },
}
