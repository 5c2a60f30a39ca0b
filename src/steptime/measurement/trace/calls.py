"""An operator's family, shapes and work, from the inputs that the profiler recorded for it."""

import math
import re
from typing import Any, NamedTuple

from steptime.measurement.trace.events import Span
from steptime.measurement.trace.records import Call, PackedWeight
from steptime.ops.attention import FusedAttention
from steptime.ops.gemm import Gemm
from steptime.ops.stream import Stream

# The profiler's names for dtypes: ours, and bytes.
_DTYPES = {
    "float": ("fp32", 4),
    "c10::BFloat16": ("bf16", 2),
    "c10::Half": ("fp16", 2),
    "double": ("fp64", 8),
    "long int": ("int64", 8),
    "long": ("int64", 8),
    "long long": ("int64", 8),
    "int": ("int32", 4),
    "signed char": ("int8", 1),
    "unsigned char": ("uint8", 1),
    "bool": ("bool", 1),
}
# Where each product's two operands start among its inputs.
_MATMULS = {"aten::mm": 0, "aten::bmm": 0, "aten::_int_mm": 0, "aten::addmm": 1, "aten::addmm_": 1, "aten::baddbmm": 1}
_FUSED_ATTENTION = re.compile(r"aten::_scaled_dot_product_(flash|efficient|cudnn)_attention")
# They move no data themselves, though some call an operator that does.
_VIEWS = re.compile(
    r"aten::(alias|as_strided_?|chunk|clone|contiguous|detach_?|(new_)?empty\w*|expand(_as)?|(un)?flatten|is_nonzero"
    r"|item|lift_fresh|_local_scalar_dense|narrow|numpy_T|mT|permute|_?reshape\w*|resize_|resolve_\w+|result_type"
    r"|select|set_|slice|split\w*|(un)?squeeze_?|t|to|_to_copy|transpose_?|type_as|unbind|(_unsafe_)?view(_as)?)"
)
# Inductor names a kernel after every operator that it feeds or takes from, attention and GEMMs among them.
_INDUCTOR_KERNEL = re.compile(r"^triton_|^(graph_\d+_)?cpp_fused")
# The first match wins. Any other operator of aten's is elementwise.
_FAMILIES = {
    "fused": _INDUCTOR_KERNEL,
    "dequantize": re.compile(r"dequant"),
    "gemm": re.compile(r"_mm$|gem[mv]|matmul|linear|::(add)?mv_?$|::dot$"),
    "norm": re.compile(r"(layer|rms|group)_norm"),
    "softmax": re.compile(r"softmax"),
    "index": re.compile(r"::_?(embedding|index|gather|scatter|nll_loss|nonzero|one_hot)"),
    "reduce": re.compile(
        r"::(sum|mean|a?max|a?min|argmax|any|all|cumsum|topk|(arg)?sort|histc|\w*norm|cross_entropy_loss)$"
    ),
    "copy": re.compile(r"::(copy_|cat|stack|repeat\w*|\w*pad\w*|fill_|zero_|(new_)?(zeros|ones|full)(_like)?)$"),
    "elementwise": re.compile(r"^aten::"),
}
# All that a kernel's name can tell when no operator launched it, as in the replay of a CUDA graph.
_KERNEL_FAMILIES = {
    "fused": _INDUCTOR_KERNEL,
    "attention": re.compile(r"flash|fmha|sdpa"),
    "dequantize": re.compile(r"[dD]equant"),
    "splitk_reduce": re.compile(r"splitKreduce"),
    "gemm": re.compile(r"gem[mv]|nvjet"),
    "elementwise": re.compile(r"elementwise"),
}


class _Input(NamedTuple):
    dims: list[int]
    strides: list[int]
    dtype: str
    size: int

    @property
    def stored(self) -> int:
        """Elements in memory, which broadcasting does not add to."""
        return math.prod(dim for dim, stride in zip(self.dims, self.strides, strict=False) if stride)

    @property
    def is_transposed(self) -> bool:
        return self.strides[-2:-1] == [1] and self.strides[-1] != 1


def working_operator(outermost: Span) -> Span:
    """The operator that does an outermost one's work on a CPU: aten::mm for aten::linear, aten::copy_ for aten::to."""
    inner = [span for span in outermost.inward() if span.is_operator]
    if fused := next((span for span in inner if _FUSED_ATTENTION.match(span.name)), None):
        return fused
    products = [span for span in inner if span.name in _MATMULS]
    candidates = products if len(products) == 1 else [span for span in inner if not _VIEWS.fullmatch(span.name)]
    return max(candidates, key=lambda span: float(span.event["dur"]), default=outermost)


def launching_operator(runtime_call: Span) -> Span | None:
    """The operator whose inputs describe a GPU kernel."""
    around = [span for span in runtime_call.outward() if span.is_operator]
    # Flash attention launches from a helper operator, which takes its tensors in another order.
    if around and "attention" in around[0].name:
        return next((span for span in around if _FUSED_ATTENTION.match(span.name)), around[0])
    return next(iter(around), None)


def describe(operator: Span, packed: PackedWeight | None = None) -> Call:
    name, inputs = operator.name, _inputs(operator)
    tensors = [tensor for tensor in inputs if tensor]
    if name in _MATMULS:
        return _matmul(*inputs[_MATMULS[name] :][:2]) if tensors else Call("gemm")
    if name.startswith("aten::") and "scaled_dot_product" in name:
        return _attention(tensors, "backward" in name)
    family = "view" if _VIEWS.fullmatch(name) else _first_match(_FAMILIES, name)
    if not tensors:
        return Call(family, numel=_listed_numel(operator))
    if family == "gemm" and packed:
        x, (n, k, stored) = tensors[0], packed
        return Call(family, x.dtype, work=Gemm(math.prod(x.dims) // k, n, k, _costed(x.dtype), weight_dtype=stored))
    largest = max(tensors, key=lambda tensor: (math.prod(tensor.dims), tensor.size))
    numel = math.prod(largest.dims)
    return Call(family, largest.dtype, numel, _traffic(name, family, tensors, numel * largest.size))


def describe_by_name(kernel_name: str) -> Call:
    return Call(_first_match(_KERNEL_FAMILIES, kernel_name))


def _matmul(a: _Input | None, b: _Input | None) -> Call:
    if a is None or b is None:
        return Call("gemm")
    *batch, m, k = a.dims
    layout = "".join("t" if operand.is_transposed else "n" for operand in (a, b))
    return Call("gemm", a.dtype, work=Gemm(m, b.dims[-1], k, _costed(a.dtype), layout, math.prod(batch)))


def _attention(tensors: list[_Input], backward: bool) -> Call:
    # The backward pass takes the output's gradient first.
    operands = tensors[1:4] if backward else tensors[:3]
    if [len(tensor.dims) for tensor in operands] != [4, 4, 4]:
        return Call("attention")
    (batch, heads, q_len, head_dim), (_, kv_heads, kv_len, _), (*_, v_dim) = (tensor.dims for tensor in operands)
    dtype = operands[0].dtype
    # A language model's attention is causal, whether a flag or a mask says so.
    work = FusedAttention(
        batch, heads, kv_heads, head_dim, q_len, kv_len, _costed(dtype), v_dim=v_dim, backward=backward
    )
    return Call("attention", dtype, work=work)


def _traffic(name: str, family: str, tensors: list[_Input], output_bytes: int) -> Stream | None:
    """Each input once, and an output like the largest. None where the inputs do not tell how much is touched."""
    read = sum(tensor.stored * tensor.size for tensor in tensors)
    if family == "view":
        return Stream(0)
    if family == "reduce" or name in ("aten::copy_", "aten::fill_", "aten::zero_"):
        return Stream(read)
    return (
        Stream(read + output_bytes) if family in ("elementwise", "norm", "softmax") and "_fused" not in name else None
    )


def _inputs(operator: Span) -> list[_Input | None]:
    """None for each that is not a single tensor."""
    columns = (operator.args.get(key, ()) for key in ("Input Dims", "Input Strides", "Input type"))
    return [
        _Input(dims, strides, *_DTYPES[kind]) if kind in _DTYPES else None
        for dims, strides, kind in zip(*columns, strict=False)
    ]


def _listed_numel(operator: Span) -> int | None:
    """Of a first input that is a list of tensors, as in aten::cat. The profiler leaves out a long list's shapes."""
    shapes: list[Any] = next(iter(operator.args.get("Input Dims", ())), [])
    return sum(map(math.prod, shapes)) if shapes and all(isinstance(shape, list) for shape in shapes) else None


def _costed(dtype: str) -> str:
    return dtype if dtype in ("bf16", "fp16", "int8") else "fp32"


def _first_match(families: dict[str, re.Pattern[str]], name: str) -> str:
    return next((family for family, pattern in families.items() if pattern.search(name)), "other")
