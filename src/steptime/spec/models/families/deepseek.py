"""Latent attention with experts: DeepSeek V2 to V3.2, Kimi K2, GLM-4.7-Flash, GLM-5 and Mistral Small 4.

Layers for multi-token prediction are left out, as transformers and servers leave them unloaded by default.
"""

from collections.abc import Sequence
from dataclasses import replace

from steptime.spec.architecture import Architecture, Layer
from steptime.spec.blocks import FeedForward, Indexer, LatentAttention, Linear
from steptime.spec.models.config import ModelConfig
from steptime.spec.models.families import parts
from steptime.spec.models.families.family import (
    ROUTED_EXPERTS,
    Family,
    routing,
    shape,
)


def deepseek(config: ModelConfig) -> Architecture:
    attention = latent_attention(config)
    return parts.decoder(config, (Layer(attention, block) for block in feed_forwards(config)))


def deepseek_v32(config: ModelConfig) -> Architecture:
    return _sparse(config, ["full"] * config.depth)


def glm_moe_dsa(config: ModelConfig) -> Architecture:
    config.refuse("index_topk_pattern", "A pattern of shared indexers without indexer_types")
    every, offset = config.size("index_topk_freq", 1), config.size("index_skip_topk_offset", 2, least=0)
    default = ["shared" if max(index - offset + 1, 0) % every else "full" for index in range(config.depth)]
    return _sparse(config, config.per_layer("indexer_types", ("full", "shared"), default))


def _sparse(config: ModelConfig, indexer_types: Sequence[str]) -> Architecture:
    hidden, heads, head_dim = config.hidden, config.size("index_n_heads"), config.size("index_head_dim")
    linears = (
        Linear("wq_b", config.size("q_lora_rank"), heads * head_dim),
        Linear("wk", hidden, head_dim),
        Linear("weights_proj", hidden, heads),
    )
    own = Indexer(heads, head_dim, config.size("index_topk"), linears, other_params=2 * head_dim)
    indexers = {"full": own, "shared": Indexer(0, 0, own.top_k, (), 0)}
    attention = latent_attention(config)
    mixers = (replace(attention, indexer=indexers[kind]) for kind in indexer_types)
    return parts.decoder(config, map(Layer, mixers, feed_forwards(config)))


def latent_attention(config: ModelConfig) -> LatentAttention:
    hidden, heads, bias = config.hidden, config.heads, config.flag("attention_bias")
    q_rank, kv_rank = config.optional_size("q_lora_rank"), config.size("kv_lora_rank")
    nope_dim, rope_dim, v_dim = (config.size(key) for key in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    q_width = heads * (nope_dim + rope_dim)
    queries = (
        (Linear("q_a_proj", hidden, q_rank, bias), Linear("q_b_proj", q_rank, q_width))
        if q_rank
        else (Linear("q_proj", hidden, q_width),)
    )
    linears = (
        *queries,
        Linear("kv_a_proj_with_mqa", hidden, kv_rank + rope_dim, bias),
        Linear("kv_b_proj", kv_rank, heads * (nope_dim + v_dim)),
        Linear("o_proj", heads * v_dim, hidden, bias),
    )
    norm_params, dropout = (q_rank or 0) + kv_rank, config.fraction("attention_dropout")
    return LatentAttention(heads, q_rank, kv_rank, nope_dim, rope_dim, v_dim, linears, norm_params, dropout=dropout)


def feed_forwards(config: ModelConfig) -> list[FeedForward]:
    if config.size("moe_layer_freq", 1) != 1:
        config.refuse("moe_layer_freq", "Experts in only some of the later layers")
    bias, first_sparse = config.flag("mlp_bias"), config.size("first_k_dense_replace", least=0)
    experts = parts.experts(config, "n_routed_experts", parts.stacked_expert(config, "moe_intermediate_size"))
    experts = parts.with_shared_experts(config, experts, "n_shared_experts", bias=bias)
    return parts.dense_then_sparse(config, parts.llama_mlp(config, bias=bias), experts, first_sparse)


_LATENT = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_V3 = _LATENT | routing("n_routed_experts", 256, 8, 2048) | {"n_shared_experts": 1, "first_k_dense_replace": 3}
_INDEXER = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
_GLM = {"q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256, "index_n_heads": 32}

FAMILIES = {
    "deepseek_v2": Family(
        deepseek,
        shape(102400, 4096, 11008, 32, 32, None, 2048, n_shared_experts=2, first_k_dense_replace=0)
        | _LATENT
        | routing("n_routed_experts", 64, None, 1407),
        ROUTED_EXPERTS,
    ),
    "deepseek_v3": Family(deepseek, shape(129280, 7168, 18432, 61, 128, 128, 4096) | _V3, ROUTED_EXPERTS),
    "deepseek_v32": Family(
        deepseek_v32, shape(129280, 7168, 18432, 61, 128, 128, 163840) | _V3 | _INDEXER, ROUTED_EXPERTS
    ),
    "glm_moe_dsa": Family(
        glm_moe_dsa, shape(154880, 6144, 12288, 78, 64, 64, 202752) | _V3 | _INDEXER | _GLM, ROUTED_EXPERTS
    ),
    "glm4_moe_lite": Family(
        deepseek,
        shape(154880, 2048, 10240, 47, 20, 20, 202752, n_shared_experts=1, first_k_dense_replace=1)
        | _LATENT
        | {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256}
        | routing("n_routed_experts", 64, 4, 1536),
        ROUTED_EXPERTS,
    ),
    "mistral4": Family(
        deepseek,
        shape(131072, 4096, 12288, 36, 32, 32, 1048576, n_shared_experts=1, first_k_dense_replace=0)
        | _LATENT
        | {"q_lora_rank": 1024, "kv_lora_rank": 256, "qk_nope_head_dim": 64}
        | routing("n_routed_experts", 128, 4, 2048),
        ROUTED_EXPERTS,
    ),
}
