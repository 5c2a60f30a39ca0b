"""The operators that a case can name, and the work that its shape fields describe."""

from collections.abc import Callable
from typing import NamedTuple

from steptime.ops.attention import FusedAttention
from steptime.ops.collective import COLLECTIVES, Collective
from steptime.ops.gemm import Gemm
from steptime.ops.operator import Operator
from steptime.ops.rowwise import ROW_WISE, rowwise
from steptime.spec.case import Op
from steptime.spec.dtypes import PRECISIONS
from steptime.spec.errors import SteptimeError, flag, suggest

SERVING_BACKENDS = ("sglang", "vllm")


class _Entry(NamedTuple):
    required: tuple[str, ...]
    optional: tuple[str, ...]
    #: Takes the case, then its required fields in order.
    lower: Callable[..., tuple[Operator, ...]]


def _gemm(case: Op, m: int, n: int, k: int) -> tuple[Gemm]:
    return (Gemm(m, n, k, PRECISIONS[case.precision].matmul, case.layout),)


def _gemv(case: Op, n: int, k: int) -> tuple[Gemm]:
    return _gemm(case, case.m or 1, n, k)


def _attention(case: Op, heads: int, head_dim: int, q_len: int) -> tuple[FusedAttention, ...]:
    kv_heads, kv_len = case.kv_heads or heads, case.kv_len or q_len
    if heads % kv_heads:
        raise SteptimeError(f"{heads} heads do not split evenly over {kv_heads} KV heads; change --kv-heads")
    if case.causal and q_len > kv_len:
        raise SteptimeError(f"causal attention needs a key for each of its {q_len} queries; raise --kv-len {kv_len}")
    dtype = "fp8" if case.precision == "fp8" else PRECISIONS[case.precision].activations
    kernel = "serving" if case.backend in SERVING_BACKENDS else "efficient" if dtype == "fp32" else "flash2"
    forward = FusedAttention(case.batch, heads, kv_heads, head_dim, q_len, kv_len, dtype, case.causal, kernel=kernel)
    return (forward,) if case.phase == "forward" else (forward, forward._replace(backward=True))


def _rowwise(case: Op, rows: int, cols: int) -> tuple[Operator]:
    if cols % (multiple := ROW_WISE[case.op].cols_multiple):
        raise SteptimeError(f"{case.op} needs --cols to be a multiple of {multiple}, not {cols}")
    return (rowwise(case.op, rows, cols, PRECISIONS[case.precision].activations),)


def _collective(case: Op, size: int) -> tuple[Collective]:
    if case.gpus < 2:
        raise SteptimeError(f"{case.op} runs between GPUs; give --gpus 2 or more")
    return (Collective(case.op, size, case.gpus, case.node_count),)


_CATALOGUE = {
    "gemm": _Entry(("m", "n", "k"), ("layout",), _gemm),
    "gemv": _Entry(("n", "k"), ("m",), _gemv),
    "attention": _Entry(("heads", "head_dim", "q_len"), ("batch", "kv_heads", "kv_len", "causal", "phase"), _attention),
    **dict.fromkeys(ROW_WISE, _Entry(("rows", "cols"), (), _rowwise)),
    **dict.fromkeys(COLLECTIVES, _Entry(("bytes",), (), _collective)),
}
OPERATOR_NAMES = tuple(_CATALOGUE)
_SHAPE_DEFAULTS = {
    name: Op.model_fields[name].default for entry in _CATALOGUE.values() for name in (*entry.required, *entry.optional)
}


def operators_for(case: Op) -> tuple[Operator, ...]:
    """The work of one call: one operator, or two when it has a backward pass. Checks the shape fields."""
    entry = _CATALOGUE.get(case.op)
    if entry is None:
        hint = suggest(case.op, OPERATOR_NAMES) or f" The operators are {', '.join(OPERATOR_NAMES)}."
        raise SteptimeError(f"unknown operator {case.op!r}.{hint}")
    own = (*entry.required, *entry.optional)
    for name, default in _SHAPE_DEFAULTS.items():
        if name not in own and getattr(case, name) != default:
            raise SteptimeError(f"{_flags(name)} does not apply to {case.op}, which takes {_flags(*own)}")
    if missing := [name for name in entry.required if getattr(case, name) is None]:
        raise SteptimeError(f"{case.op} needs {_flags(*missing)}")
    return entry.lower(case, *(getattr(case, name) for name in entry.required))


def _flags(*fields: str) -> str:
    *rest, last = map(flag, fields)
    return f"{', '.join(rest)} and {last}" if rest else last
