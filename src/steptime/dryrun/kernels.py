"""Translates one call of a torch operator into the operators that steptime has cost models for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steptime.dryrun.operands import Operands, tensor_bytes
from steptime.dryrun.products import COMPUTE_BOUND, dtype_of, on_cpu, unpack_and_multiply
from steptime.dryrun.recording import OperatorCall
from steptime.ops.rowwise import ROW_WISE
from steptime.ops.stream import Access, Stream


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


def translate(operator: Any, operands: Operands, is_gpu: bool) -> OperatorCall | None:
    """None for an operator that launches nothing."""
    name = operator._schema.name.removeprefix("aten::").removesuffix("_")
    if name in ALLOCATORS or not any(tensor.numel() for tensor in operands.outputs):
        return None
    if name == "bitsandbytes::gemm_4bit":
        return OperatorCall("mm", unpack_and_multiply(operands.inputs[0], operands.named["shapeB"]))
    formats_known = all(dtype_of(tensor) or not tensor.is_floating_point() for tensor in operands.inputs)
    if name in COMPUTE_BOUND and formats_known and dtype_of(operands.inputs[0]):
        kernels = COMPUTE_BOUND[name](name, operands)
        return OperatorCall(name, tuple(kernels if is_gpu else on_cpu(name, kernels, operands)))
    if name.startswith(("_foreach_", "_fused_ad", "_fused_sgd", "_amp_foreach")):
        return _over_lists(name, operands, is_gpu)
    stream = _stream(name, operator.tags, operands)
    return OperatorCall(name, (stream or by_bytes(operands.inputs, operands.outputs),), modelled=stream is not None)


def by_bytes(inputs: Sequence[Tensor], outputs: Sequence[Tensor] = ()) -> Stream:
    return Stream(tensor_bytes(inputs) + tensor_bytes(outputs), "strided")


def _stream(name: str, tags: Sequence[Any], operands: Operands) -> Stream | None:
    inputs, outputs = operands.inputs, operands.outputs
    read, written = tensor_bytes(inputs), tensor_bytes(outputs)
    access: Access = "strided"
    if name in _WRITERS:
        read, access = 0, "contiguous"
    elif name in _GATHERS:
        read = written
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        read = 2 * tensor_bytes(inputs[1:])
    elif name in _SCATTERS:
        if operands.in_place:
            read, written = 2 * tensor_bytes(inputs[1:]), tensor_bytes(inputs[-1:])
    elif name.startswith("bitsandbytes::"):
        access = "contiguous"
    elif name in _SOFTMAXES:
        row_bytes = inputs[0].shape[operands.named["dim"]] * inputs[0].itemsize if inputs[0].ndim else 0
        read, access = read + (tensor_bytes(inputs[:1]) if row_bytes > _SHARED_MEMORY_BYTES else 0), "reduction"
    elif name in _TWO_PASS_NORMS:
        read, access = 2 * read, "reduction"
    elif name in _REDUCTIONS or any(tag.name == "reduction" for tag in tags):
        access = "reduction"
    elif name in _COPIES or name in _ELEMENTWISE or torch.Tag.pointwise in tags:
        read = tensor_bytes(inputs[1:]) if name == "copy" else read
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
    written = tensor_bytes(operands.outputs)
    if name.startswith("_fused_"):
        # The schema marks the gradients as changed, which they are only when a loss scale is given.
        written -= tensor_bytes(operands.named["grads"])
    moved, count = tensor_bytes(operands.inputs) + written, 1 if is_gpu else len(first)
    stream = Stream(moved / count, new_share=0 if operands.in_place else written / moved)
    return OperatorCall(name, (stream,) * count, tensors=len(first))
