"""Gemma. From its second release it has norms on both sides of each block, and windows between global layers."""

from collections.abc import Iterable
from dataclasses import replace

from steptime.spec.architecture import Architecture, Layer
from steptime.spec.blocks import Attention, Experts, Extras, Linear, Mlp
from steptime.spec.errors import SteptimeError
from steptime.spec.models.config import MAX_POSITIONS, ModelConfig
from steptime.spec.models.families import parts
from steptime.spec.models.families.family import (
    Family,
    shape,
)
from steptime.spec.models.families.parts import FULL, SLIDING


def gemma(config: ModelConfig) -> Architecture:
    config.refuse("use_bidirectional_attention", "Bidirectional attention")
    attention = parts.attention(config, bias=config.flag("attention_bias"))
    return _decoder(config, [Layer(attention, parts.llama_mlp(config))] * config.depth)


def gemma2(config: ModelConfig) -> Architecture:
    attention = parts.attention(config, bias=config.flag("attention_bias"))
    return _dense(config, replace(attention, softcap=bool(config.number("attn_logit_softcapping"))), interval=2)


def gemma3(config: ModelConfig) -> Architecture:
    attention = parts.with_qk_norm(parts.attention(config, bias=config.flag("attention_bias")))
    return _dense(config, attention, interval=config.size("sliding_window_pattern", 6))


def _dense(config: ModelConfig, attention: Attention, interval: int) -> Architecture:
    config.refuse("use_bidirectional_attention", "Bidirectional attention")
    blocks, mlp = parts.windowed(config, attention, parts.every(config, interval, FULL, SLIDING)), _mlp(config)
    return _decoder(config, (Layer(block, mlp, norms=4) for block in blocks))


def gemma4(config: ModelConfig) -> Architecture:
    # "vision" concerns image tokens alone.
    if config.get("use_bidirectional_attention") != "vision":
        config.refuse("use_bidirectional_attention", "Bidirectional attention")
    types = config.per_layer("layer_types", (FULL, SLIDING), parts.every(config, 6, FULL, SLIDING))
    types = [*types[:-1], FULL]
    first_borrower = config.depth - config.size("num_kv_shared_layers", 0, least=0, most=config.depth - 1)
    shapes = enumerate(zip(types, _gemma4_shapes(config, types), strict=True))
    layers = [_gemma4_layer(config, kind, own, borrows_kv=index >= first_borrower) for index, (kind, own) in shapes]
    if not config.get("hidden_size_per_layer_input"):
        return _decoder(config, layers)
    return _with_layer_embeddings(config, layers)


def _gemma4_layer(config: ModelConfig, kind: str, layer_shape: ModelConfig, *, borrows_kv: bool) -> Layer:
    attention, mlp = _gemma4_attention(config, kind, layer_shape), _mlp(config)
    if borrows_kv:
        queries, *_, output = attention.linears
        attention = replace(attention, linears=(queries, output), other_params=attention.head_dim, borrows_kv=True)
        if config.flag("use_double_wide_mlp"):
            mlp = parts.gated_mlp(config.hidden, 2 * mlp.width, mlp.activation)
    if config.flag("enable_moe_block"):
        return Layer(attention, _gemma4_experts(config, mlp), norms=7)
    return Layer(attention, mlp, norms=4)


def _with_layer_embeddings(config: ModelConfig, layers: list[Layer]) -> Architecture:
    """E2B and E4B look up a narrow embedding for each layer, which gates a third residual branch."""
    hidden, width = config.hidden, config.size("hidden_size_per_layer_input")
    extras = Extras(
        whole=(Linear("per_layer_input_gate", hidden, width), Linear("per_layer_projection", width, hidden))
    )
    model = _decoder(config, (replace(layer, norms=layer.norms + 1, extras=extras) for layer in layers))
    # The table, a projection of the main embedding that is added to it, and their norm.
    rows = config.size("vocab_size_per_layer_input", 262144) + hidden
    return replace(model, other_params=rows * config.depth * width + width)


def _gemma4_shapes(config: ModelConfig, types: list[str]) -> list[ModelConfig]:
    """Each layer's own head_dim and KV heads. transformers saves the published global_* keys as per_layer_config."""
    overrides = config.get("per_layer_config")
    if overrides is None:
        layer_shape: dict[str, int | None] = {"head_dim": config.size("global_head_dim", 512)}
        if config.flag("attention_k_eq_v"):
            layer_shape["num_key_value_heads"] = config.optional_size("num_global_key_value_heads")
        return [ModelConfig(layer_shape if kind == FULL else {}, {}) for kind in types]
    if not isinstance(overrides, dict) or not all(isinstance(layer_shape, dict) for layer_shape in overrides.values()):
        raise config.fault("per_layer_config", "an object for each layer number")
    if other := {key for layer_shape in overrides.values() for key in layer_shape} - {
        "head_dim",
        "num_key_value_heads",
    }:
        raise SteptimeError(f"per_layer_config changes {min(other)!r}, which is not modelled")
    by_index = {str(index).lstrip("0") or "0": layer_shape for index, layer_shape in overrides.items()}
    return [ModelConfig(by_index.get(str(index), {}), {}) for index in range(len(types))]


def _gemma4_attention(config: ModelConfig, kind: str, layer_shape: ModelConfig) -> Attention:
    block = parts.attention(
        config,
        bias=config.flag("attention_bias"),
        kv_heads=layer_shape.optional_size("num_key_value_heads"),
        head_dim=layer_shape.optional_size("head_dim"),
    )
    block = replace(parts.with_qk_norm(block), v_norm=True)
    if kind == SLIDING:
        return replace(block, window=config.size("sliding_window", most=MAX_POSITIONS))
    if config.flag("attention_k_eq_v"):
        return replace(block, linears=tuple(linear for linear in block.linears if linear.name != "v_proj"))
    return block


def _gemma4_experts(config: ModelConfig, dense: Mlp) -> Experts:
    """The dense MLP runs beside the routed experts, so it is their shared expert."""
    expert = parts.gated_mlp(config.hidden, config.size("moe_intermediate_size"), dense.activation, fused=True)
    block = parts.experts(config, "num_experts", expert, "top_k_experts")
    router_scales = config.hidden + block.count
    router = block.router._replace(name="proj")
    return replace(block, shared=dense, router=router, linear_router=True, other_params=router_scales)


def _mlp(config: ModelConfig) -> Mlp:
    return parts.gated_mlp(config.hidden, config.size("intermediate_size"), config.activation("hidden_activation"))


def _decoder(config: ModelConfig, layers: Iterable[Layer]) -> Architecture:
    capped = config.number("final_logit_softcapping")
    return replace(parts.decoder(config, layers), norm="rms_fp32", logits="softcap" if capped else "plain")


_GEMMA = {"head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True}
_GEMMA2_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}

FAMILIES = {
    "gemma2": Family(gemma2, shape(256000, 2304, 9216, 26, 8, 4, 8192, sliding_window=4096) | _GEMMA | _GEMMA2_CAPS),
    "gemma3_text": Family(gemma3, shape(262208, 2304, 9216, 26, 8, 4, 131072, sliding_window=4096) | _GEMMA),
    "gemma4_text": Family(
        gemma4,
        shape(262144, 2304, 9216, 30, 8, 4, 131072, sliding_window=512, hidden_size_per_layer_input=256) | _GEMMA,
    ),
    "gemma": Family(gemma, shape(256000, 3072, 24576, 28, 16, 16, 8192, hidden_act="gelu_pytorch_tanh") | _GEMMA),
    "gemma4_unified_text": Family(gemma4, shape(262144, 2304, 9216, 30, 8, 4, 262144, sliding_window=1024) | _GEMMA),
}
