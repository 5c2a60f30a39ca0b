"""The decoder. Prefill, decoding and the reference check all run this one function, with different kernels.

Dimensions: B sequences, T tokens, H heads, D a head's width, S the cache's capacity.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from steptime.runtime.native.config import DecoderConfig
from steptime.runtime.native.kernels import DecoderKernels
from steptime.runtime.native.weights import LayerWeights, LinearWeights, Model

# Up to this many rows, a product takes as long as reading its weights.
GEMV_ROWS = 16


class Cache(NamedTuple):
    """Allocated once, so that a decode step always sees the same addresses."""

    #: For each layer, [B, KV heads, S, D].
    keys: list[Tensor]
    values: list[Tensor]
    #: RoPE's rotation at each position, [S, D / 2].
    cos: Tensor
    sin: Tensor


def new_cache(model: Model, batch: int, capacity: int, dtype: torch.dtype | None = None) -> Cache:
    config = model.config
    shape = (batch, config.kv_heads, capacity, config.head_dim)
    keys, values = ([model.embedding.new_zeros(shape, dtype=dtype) for _ in model.layers] for _ in range(2))
    angles = torch.outer(torch.arange(capacity, dtype=torch.float32), config.frequencies).to(model.device)
    return Cache(keys, values, angles.cos(), angles.sin())


class CachedLayer(NamedTuple):
    weights: LayerWeights
    keys: Tensor
    values: Tensor


LayerForward = Callable[[CachedLayer, Tensor], Tensor]


def one_by_one(forward: LayerForward, layers: list[CachedLayer], x: Tensor) -> Tensor:
    for layer in layers:
        x = forward(layer, x)
    return x


def hidden_states(
    model: Model,
    ops: DecoderKernels,
    cache: Cache,
    tokens: Tensor,
    positions: Tensor,
    lengths: Tensor | None = None,
    run_layers: Callable[[LayerForward, list[CachedLayer], Tensor], Tensor] = one_by_one,
    wanted: Tensor | None = None,
) -> Tensor:
    """Run `tokens` [B, T] at `positions` [B, T], and add them to the cache.

    They attend to the first `lengths` [B] entries of the cache, themselves included; with None, to each other only.
    The result is [B, T, hidden], or with `wanted` [N], which counts through all B * T tokens, [N, hidden].
    """
    config = model.config
    cos, sin = ops.gather(cache.cos, positions), ops.gather(cache.sin, positions)

    def attend(cached: CachedLayer, x: Tensor) -> Tensor:
        layer, keys, values = cached
        q, k, v = _queries_keys_values(config, ops, layer, ops.rms_norm(x, layer.attention_norm, config.eps), cos, sin)
        ops.store_kv(keys, values, k, v, positions)
        seen = (k.transpose(1, 2), v.transpose(1, 2)) if lengths is None else (keys, values)
        return ops.attention(q, *seen, lengths=lengths, window=layer.window).flatten(2)

    def finish(layer: LayerWeights, x: Tensor, attended: Tensor) -> Tensor:
        x = ops.add(x, project(ops, attended, layer.output))
        gate, up = project(ops, ops.rms_norm(x, layer.mlp_norm, config.eps), layer.gate_up).chunk(2, dim=-1)
        return ops.add(x, project(ops, ops.swiglu(gate, up), layer.down))

    def forward(cached: CachedLayer, x: Tensor) -> Tensor:
        return finish(cached.weights, x, attend(cached, x))

    layers = [CachedLayer(*parts) for parts in zip(model.layers, cache.keys, cache.values, strict=True)]
    if wanted is None:
        return run_layers(forward, layers, ops.gather(model.embedding, tokens))
    # Of the other tokens, only keys and values are read again, so the last layer drops them after its attention.
    *earlier, last = layers
    x = run_layers(forward, earlier, ops.gather(model.embedding, tokens))
    attended = attend(last, x)
    return finish(last.weights, ops.gather(x.flatten(0, 1), wanted), ops.gather(attended.flatten(0, 1), wanted))


def logits(model: Model, ops: DecoderKernels, hidden: Tensor) -> Tensor:
    return project(ops, ops.rms_norm(hidden, model.norm, model.config.eps), model.head)


def _queries_keys_values(
    config: DecoderConfig, ops: DecoderKernels, layer: LayerWeights, x: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each [B, T, H, D], from one fused projection."""
    heads = project(ops, x, layer.qkv).reshape(*x.shape[:2], -1, config.head_dim)
    q_and_k = (config.heads, config.kv_heads)
    rotated, v = heads.split_with_sizes((sum(q_and_k), config.kv_heads), 2)
    if layer.q_norm is None:
        q, k = ops.rope(rotated, cos, sin).split_with_sizes(q_and_k, 2)
        return q, k, v
    q, k = rotated.split_with_sizes(q_and_k, 2)
    q, k = ops.rms_norm(q, layer.q_norm, config.eps), ops.rms_norm(k, layer.k_norm, config.eps)
    return ops.rope(q, cos, sin), ops.rope(k, cos, sin), v


def project(ops: DecoderKernels, x: Tensor, linear: LinearWeights) -> Tensor:
    """x @ weight.T + bias."""
    weight, scales = linear.weight, linear.scales
    few_rows = x.numel() <= GEMV_ROWS * x.shape[-1]
    if scales is None:
        y = (ops.gemv if few_rows else ops.gemm)(x, weight)
    elif few_rows:
        y = (ops.gemv_int4 if linear.is_int4 else ops.gemv_int8)(x, weight, scales)
    elif fused := ops.gemm_int4 if linear.is_int4 else ops.gemm_int8:
        y = fused(x, weight, scales)
    else:
        y = ops.gemm(x, ops.dequant(weight, scales) if linear.is_int4 else weight * scales[:, None])
    return y if linear.bias is None else ops.add(y, linear.bias.expand_as(y))
