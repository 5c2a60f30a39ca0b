"""The operators of the `cpp` backend. C++ trusts its arguments, so each wrapper checks shapes and types first."""

from functools import partial
from math import prod

import torch
from torch import Tensor

from steptime.ops.rowwise import DEQUANT_GROUP
from steptime.runtime.backend import Backend
from steptime.runtime.cpp.library import DTYPES, Argument, launch, why_unavailable
from steptime.spec.errors import SteptimeError

#: From this many queries for each KV head, they fill a panel (panel.h), and attention multiplies them together.
FLASH_QUERIES = 16


def _dense(tensor: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    _check(tensor, dtype, *shape)
    return tensor.contiguous()


def _check(tensor: Tensor, dtype: torch.dtype, *shape: int) -> None:
    if tensor.dtype != dtype or tensor.shape != shape or not tensor.is_cpu:
        raise SteptimeError(
            f"backend cpp expected {dtype} {list(shape)} on the CPU, "
            f"not {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )


def _rows(x: Tensor) -> tuple[Argument, ...]:
    """The fields of Rows in rowwise.h."""
    shape, strides = x.shape, x.stride()
    # A prefill comes here hundreds of times, so the usual shapes make no new view.
    in_three = len(shape) == 3 or (len(shape) == 4 and shape[0] == 1)
    if in_three and strides[-1] == 1:
        return x, shape[-2], strides[-3], strides[-2]
    x = x.reshape(-1, shape[-2] if len(shape) > 1 else 1, shape[-1])
    if x.stride(2) != 1:
        x = x.contiguous()
    return x, x.shape[1], x.stride(0), x.stride(1)


def _heads(cache: Tensor) -> tuple[Argument, ...]:
    """The fields of Heads in attention.h."""
    if cache.stride(3) != 1:
        cache = cache.contiguous()
    return cache, *cache.stride()[:3]


def _new(like: Tensor, *shape: int) -> Tensor:
    if like.dtype not in DTYPES or not like.is_cpu:
        raise SteptimeError(f"backend cpp takes fp32, bf16 or fp16 on the CPU, not {like.dtype} on {like.device}")
    return like.new_empty(shape)


def _over_rows(kernel: str, out: Tensor, *arguments: Argument) -> Tensor:
    *rows, cols = out.shape
    launch(kernel, out.dtype, out, prod(rows), cols, *arguments)
    return out


def copy(x: Tensor) -> Tensor:
    return _over_rows("copy", _new(x, *x.shape), *_rows(x))


def _binary(kernel: str, x: Tensor, y: Tensor) -> Tensor:
    if x.shape != y.shape:
        x, y = torch.broadcast_tensors(x, y)  # type: ignore[no-untyped-call]
    _check(y, x.dtype, *x.shape)
    return _over_rows(kernel, _new(x, *x.shape), *_rows(x), *_rows(y))


def add(x: Tensor, y: Tensor) -> Tensor:
    return _binary("add", x, y)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _binary("swiglu", gate, up)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _over_rows("rms_norm", _new(x, *x.shape), *_rows(x), _dense(weight, x.dtype, x.shape[-1]), float(eps))


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    batch, tokens, heads, head_dim = x.shape
    pairs = head_dim // 2
    _check(x, x.dtype, batch, tokens, heads, 2 * pairs)
    shape = (batch, tokens, pairs) if cos.dim() == 3 else (tokens, pairs)
    cos, sin = (
        _dense(table if table.shape == shape else table.expand(shape), torch.float32, *shape) for table in (cos, sin)
    )
    return _over_rows("rope", _new(x, *x.shape), *_rows(x), cos, sin, cos.numel() // pairs)


def attention(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None = None, causal: bool = True, window: int | None = None
) -> Tensor:
    batch, tokens, heads, head_dim = q.shape
    kv_heads, capacity = k.shape[1:3]
    if heads % kv_heads:
        raise SteptimeError(f"{heads} heads do not split evenly over {kv_heads} KV heads")
    for cache in (k, v):
        _check(cache, q.dtype, batch, kv_heads, capacity, head_dim)
    lengths = None if lengths is None else _dense(lengths.long().expand(batch), torch.int64, batch)
    shape = (tokens, kv_heads, capacity, int(causal), max(window or capacity, 1))
    kernel = "flash_attention" if tokens * heads // kv_heads >= FLASH_QUERIES else "attention"
    return _over_rows(kernel, _new(q, *q.shape), *_rows(q), *_heads(k), *_heads(v), lengths, *shape)


def gather(table: Tensor, indices: Tensor) -> Tensor:
    rows, cols = table.shape
    out = _new(table, *indices.shape, cols)
    return _over_rows("gather", out, table.contiguous(), _dense(indices, torch.int64, *indices.shape), rows)


def store_kv(keys: Tensor, values: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> Tensor:
    batch, heads, capacity, head_dim = keys.shape
    tokens = k.shape[1]
    for cache, new in ((keys, k), (values, v)):
        _check(new, keys.dtype, batch, tokens, heads, head_dim)
        if _dense(cache, keys.dtype, *keys.shape) is not cache:
            raise SteptimeError("backend cpp writes only to a contiguous cache")
    positions = _dense(positions, torch.int64, batch, tokens)
    launch("store_kv", keys.dtype, keys, values, *_rows(k), *_rows(v), positions, batch, tokens, capacity, head_dim)
    return keys


def _product(kernel: str, x: Tensor, weight: Tensor, scales: Tensor | None) -> Tensor:
    (*rows, k), n = x.shape, weight.shape[0]
    out = _new(x, *rows, n)
    launch(kernel, x.dtype, out, x.contiguous(), weight, scales, prod(rows), n, k)
    return out


def gemm(x: Tensor, weight: Tensor) -> Tensor:
    return _product("gemm", x, _dense(weight, x.dtype, weight.shape[0], x.shape[-1]), None)


def dequant(packed: Tensor, scales: Tensor) -> Tensor:
    *rows, groups = scales.shape
    packed = _dense(packed, torch.uint8, *rows, groups * DEQUANT_GROUP // 2)
    return _over_rows("dequant", _new(scales, *rows, groups * DEQUANT_GROUP), packed, scales.contiguous())


def gemv(x: Tensor, weight: Tensor) -> Tensor:
    return _product("gemv", x, _dense(weight, x.dtype, weight.shape[0], x.shape[-1]), None)


def _int8_product(kernel: str, x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    n, k = weight.shape[0], x.shape[-1]
    return _product(kernel, x, _dense(weight, torch.int8, n, k), _dense(scales, x.dtype, n))


def _int4_product(kernel: str, x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    (*rows, k), n = x.shape, packed.shape[0]
    groups = k // DEQUANT_GROUP
    _check(x, x.dtype, *rows, groups * DEQUANT_GROUP)
    return _product(kernel, x, _dense(packed, torch.uint8, n, k // 2), _dense(scales, x.dtype, n, groups))


_KERNELS = (copy, add, swiglu, rms_norm, rope, attention, gather, store_kv, gemm, dequant, gemv)
BACKEND = Backend(
    kernels={
        **{kernel.__name__: kernel for kernel in _KERNELS},
        **{name: partial(_int8_product, name) for name in ("gemv_int8", "gemm_int8")},
        **{name: partial(_int4_product, name) for name in ("gemv_int4", "gemm_int4")},
    },
    device="cpu",
    unavailable=lambda device: why_unavailable(),
)
