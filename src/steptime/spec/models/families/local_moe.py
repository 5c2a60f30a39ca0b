"""Mixtures of experts whose attention mostly reads few keys: MiMo-V2, Step 3.5 and 3.7, and MiniMax-M3."""

import re
from collections.abc import Container
from dataclasses import replace

from steptime.spec.architecture import Architecture, Layer
from steptime.spec.blocks import Attention, Experts, Extras, FeedForward, Indexer, Linear, Mlp
from steptime.spec.models.config import MAX_POSITIONS, ModelConfig
from steptime.spec.models.families import parts
from steptime.spec.models.families.family import (
    LOCAL_EXPERTS,
    ROUTED_EXPERTS,
    Family,
    routing,
    shape,
)
from steptime.spec.models.families.parts import FULL, SLIDING, decoder

_INDEXED = "indexed_attention"
_M3_APPROXIMATION = (
    "No measurement has checked MiniMax-M3, and training it with transformers keeps somewhat more activations than are"
    " counted here."
)


def mimo_v2_flash(config: ModelConfig) -> Architecture:
    """Sliding layers have twice the KV heads, and sinks. Values are narrower than keys."""
    full = _mimo_attention(config, config.size("num_key_value_heads"))
    sliding = _mimo_attention(config, config.size("swa_num_key_value_heads", 2 * full.kv_heads))
    # The published sliding_window_size does not count the query's own position.
    earlier = config.optional_size("sliding_window_size")
    window = earlier + 1 if earlier else config.size("sliding_window", most=MAX_POSITIONS)
    mixers = {FULL: full, SLIDING: replace(sliding, window=window, sinks=True, other_params=sliding.heads)}
    default = [index > 0 and (index + 1) % 6 > 0 for index in range(config.depth)]
    types = [SLIDING if slides else FULL for slides in config.per_layer("hybrid_layer_pattern", (0, 1), default)]
    experts = parts.experts(config, "n_routed_experts", parts.stacked_expert(config, "moe_intermediate_size"))
    feed_forwards = _feed_forwards(config, parts.llama_mlp(config), experts, range(1, config.depth))
    blocks = (mixers[kind] for kind in config.per_layer("layer_types", mixers, types))
    return decoder(config, map(Layer, blocks, feed_forwards))


def _mimo_attention(config: ModelConfig, kv_heads: int) -> Attention:
    block = parts.attention(config, bias=config.flag("attention_bias"), kv_heads=kv_heads)
    (queries, keys, values, _), v_dim = block.linears, config.size("v_head_dim")
    output = Linear("o_proj", block.heads * v_dim, config.hidden)
    linears = (queries, keys, values._replace(outputs=kv_heads * v_dim), output)
    return replace(parts.with_partial_rope(config, block, 0.334), linears=linears, v_dim=v_dim)


def step3p5(config: ModelConfig) -> Architecture:
    """Sliding layers may have more query heads. A gate scales each head's output."""
    config = config.without_mtp_layers("layer_types", "mlp_layer_types", "moe_layer_freq")
    types = config.per_layer("layer_types", (FULL, SLIDING), [FULL] * config.depth)
    mixers = {FULL: _step_layer(config, config.heads, None)}
    if SLIDING in types:
        published = config.section("attention_other_setting").size("num_attention_heads", config.heads)
        heads = config.optional_size("num_sliding_attention_heads") or published
        mixers[SLIDING] = _step_layer(config, heads, config.size("sliding_window", most=MAX_POSITIONS))
    experts = parts.experts(config, "n_routed_experts", parts.stacked_expert(config, "moe_intermediate_size"))
    experts = replace(experts, shared=parts.llama_mlp(config, "share_expert_dim"))
    listed = config.get("moe_layers_enum")
    sparse = range(3, config.depth) if listed is None else {int(n) for n in re.findall(r"\d{1,9}", str(listed))}
    blocks = zip(types, _feed_forwards(config, parts.llama_mlp(config), experts, sparse), strict=True)
    model = decoder(config, (replace(mixers[kind], feed_forward=block) for kind, block in blocks))
    return replace(model, norm="rms_fp32")


def _step_layer(config: ModelConfig, heads: int, window: int | None) -> Layer:
    own = ModelConfig(config.values() | {"num_attention_heads": heads}, {})
    block = replace(parts.with_qk_norm(parts.attention(own, bias=config.flag("attention_bias"))), window=window)
    return Layer(block, None, extras=Extras(split=(Linear("g_proj", config.hidden, heads),)))


def minimax_m3(config: ModelConfig) -> Architecture:
    """An indexer picks the blocks of keys that a query reads."""
    hidden, sparse = config.hidden, config.section("sparse_attention_config")
    full = replace(parts.with_qk_norm(parts.attention(config)), rotary_dim=config.size("rotary_dim"))
    mixers = {FULL: full, _INDEXED: replace(full, indexer=_block_indexer(config, sparse))}
    indexed = sparse.per_layer("sparse_attention_freq", (0, 1), [0] * config.depth)
    types = config.per_layer("layer_types", mixers, [_INDEXED if flag else FULL for flag in indexed])
    dense, expert, shared = (
        parts.gated_mlp(hidden, config.size(key), "clamped_silu", fused=True)
        for key in ("dense_intermediate_size", "intermediate_size", "shared_intermediate_size")
    )
    experts = replace(parts.experts(config, "num_local_experts", expert), shared=shared)
    layers = map(Layer, (mixers[kind] for kind in types), _feed_forwards(config, dense, experts, range(config.depth)))
    return replace(decoder(config, layers), norm="rms_fp32", approximations=(_M3_APPROXIMATION,))


def _block_indexer(config: ModelConfig, published: ModelConfig) -> Indexer:
    heads = published.size("sparse_num_index_heads", config.size("index_n_heads", 4))
    head_dim = published.size("sparse_index_dim", config.size("index_head_dim", 128))
    blocks = published.size("sparse_topk_blocks", config.size("index_topk_blocks", 16))
    block_size = published.size("sparse_block_size", config.size("index_block_size", 128))
    linears = (Linear("q_proj", config.hidden, heads * head_dim), Linear("k_proj", config.hidden, head_dim))
    return Indexer(heads, head_dim, blocks * block_size, linears, other_params=2 * head_dim)


def _feed_forwards(config: ModelConfig, dense: Mlp, experts: Experts, sparse: Container[int]) -> list[FeedForward]:
    """The published configs mark the layers with experts in moe_layer_freq, and transformers in mlp_layer_types."""
    blocks: dict[str, FeedForward] = {"dense": dense, "sparse": experts}
    marks = config.per_layer("moe_layer_freq", (0, 1), [index in sparse for index in range(config.depth)])
    default = ["sparse" if mark else "dense" for mark in marks]
    return [blocks[kind] for kind in config.per_layer("mlp_layer_types", blocks, default)]


_STEP_KEYS = {
    "num_attention_groups": "num_key_value_heads",
    "moe_num_experts": "n_routed_experts",
    "moe_top_k": "num_experts_per_tok",
    "share_expert_dims": "share_expert_dim",
}

FAMILIES = {
    "mimo_v2_flash": Family(
        mimo_v2_flash,
        shape(152576, 4096, 16384, 48, 64, 4, 131072, head_dim=192, v_head_dim=128, sliding_window=129)
        | routing("n_routed_experts", 256, 8, 2048),
        ROUTED_EXPERTS,
    ),
    "step3p5": Family(
        step3p5,
        shape(128815, 4096, 11264, 45, 64, 8, 128000, head_dim=128, share_expert_dim=1280)
        | routing("n_routed_experts", 288, 8, 1280),
        ROUTED_EXPERTS | _STEP_KEYS,
    ),
    "minimax_m3_vl_text": Family(
        minimax_m3,
        shape(200064, 6144, 3072, 60, 64, 4, 524288, head_dim=128, rotary_dim=64)
        | {"dense_intermediate_size": 12288, "shared_intermediate_size": 3072}
        | routing("num_local_experts", 128, 4),
        LOCAL_EXPERTS,
    ),
}
