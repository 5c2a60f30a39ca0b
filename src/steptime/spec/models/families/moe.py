"""Mixtures of experts with ordinary attention."""

from dataclasses import replace

from steptime.spec.architecture import Architecture, Layer
from steptime.spec.blocks import Experts, FeedForward, Linear
from steptime.spec.models.config import MAX_POSITIONS, ModelConfig
from steptime.spec.models.families import parts
from steptime.spec.models.families.family import (
    LOCAL_EXPERTS,
    MISTRAL,
    QWEN_EXPERTS,
    Family,
    routing,
    shape,
)
from steptime.spec.models.families.parts import FULL, SLIDING, decoder

CHUNKED = "chunked_attention"


def mixtral(config: ModelConfig) -> Architecture:
    attention = replace(parts.attention(config), window=parts.window(config))
    return decoder(config, [Layer(attention, _mixtral_experts(config))] * config.depth)


def _mixtral_experts(config: ModelConfig, *, bias: bool = False) -> Experts:
    return parts.experts(config, "num_local_experts", parts.stacked_expert(config, "intermediate_size", bias=bias))


def minimax_m2(config: ModelConfig) -> Architecture:
    config.refuse("shared_intermediate_size", "A shared expert in MiniMax")
    attention = parts.attention(config)
    # The published config gives rotary_dim.
    rotary_dim = config.optional_size("rotary_dim") or int(attention.head_dim * parts.rotary_fraction(config))
    attention = replace(parts.with_wide_qk_norm(attention), rotary_dim=rotary_dim)
    return decoder(config, [Layer(attention, _mixtral_experts(config))] * config.depth)


def gpt_oss(config: ModelConfig) -> Architecture:
    attention = parts.attention(config, bias=config.flag("attention_bias"))
    attention = replace(attention, sinks=True, other_params=attention.heads)
    experts = _mixtral_experts(config, bias=True)
    experts = replace(experts, router=Linear("router", config.hidden, experts.count, bias=True))
    blocks = parts.windowed(config, attention, parts.every(config, 2, FULL, SLIDING))
    return replace(decoder(config, (Layer(block, experts) for block in blocks)), norm="rms_fp32")


def qwen2_moe(config: ModelConfig) -> Architecture:
    attention = parts.with_qkv_bias(parts.attention(config), config.flag("qkv_bias"))
    sliding = config.size("max_window_layers", 28, least=0) if config.flag("use_sliding_window") else 0
    types = [SLIDING if index % 2 == 0 and index < sliding else FULL for index in range(config.depth)]
    feed_forwards = qwen_feed_forwards(config, qwen_shared_experts(config))
    return decoder(config, map(Layer, parts.windowed(config, attention, types), feed_forwards))


def qwen3_moe(config: ModelConfig) -> Architecture:
    attention = parts.with_qk_norm(parts.attention(config, bias=config.flag("attention_bias")))
    if config.flag("use_sliding_window"):
        attention = replace(attention, window=parts.window(config))
    return decoder(config, (Layer(attention, block) for block in qwen_feed_forwards(config, qwen_experts(config))))


def qwen_experts(config: ModelConfig) -> Experts:
    return parts.experts(config, "num_experts", parts.stacked_expert(config, "moe_intermediate_size"))


def qwen_shared_experts(config: ModelConfig) -> Experts:
    shared = parts.llama_mlp(config, "shared_expert_intermediate_size")
    return replace(qwen_experts(config), shared=shared, linears=(Linear("shared_expert_gate", config.hidden, 1),))


def qwen_feed_forwards(config: ModelConfig, experts: Experts) -> list[FeedForward]:
    dense, step = config.layer_indices("mlp_only_layers"), config.size("decoder_sparse_step", 1)
    return [
        parts.llama_mlp(config) if index in dense or (index + 1) % step else experts for index in range(config.depth)
    ]


def llama4(config: ModelConfig) -> Architecture:
    attention, ropes = parts.attention(config, bias=config.flag("attention_bias")), parts.rope_layers(config)
    chunk = config.optional_size("attention_chunk_size", most=MAX_POSITIONS)
    types = config.per_layer("layer_types", (FULL, CHUNKED), [CHUNKED if rope and chunk else FULL for rope in ropes])
    mixers = (
        replace(
            attention,
            rotary_dim=attention.head_dim if rope else 0,
            qk_norm=bool(rope) and config.flag("use_qk_norm"),
            window=chunk if kind == CHUNKED else None,
            chunked=kind == CHUNKED,
        )
        for rope, kind in zip(ropes, types, strict=True)
    )
    return decoder(config, map(Layer, mixers, _llama4_feed_forwards(config)))


def _llama4_feed_forwards(config: ModelConfig) -> list[FeedForward]:
    step = config.size("interleave_moe_layer_step", 1)
    listed = config.get("moe_layers") is not None
    sparse = config.layer_indices("moe_layers") if listed else range(step - 1, config.depth, step)
    experts = _mixtral_experts(config)
    router = experts.router._replace(name="router")
    experts = replace(experts, shared=parts.llama_mlp(config), router=router, linear_router=True)
    dense = parts.llama_mlp(config, "intermediate_size_mlp")
    return [experts if index in sparse else dense for index in range(config.depth)]


FAMILIES = {
    "mixtral": Family(mixtral, MISTRAL | routing("num_local_experts", 8, 2), LOCAL_EXPERTS),
    "qwen3_moe": Family(
        qwen3_moe,
        shape(151936, 2048, 6144, 24, 32, 4, 32768, sliding_window=4096) | routing("num_experts", 128, 8, 768),
        QWEN_EXPERTS,
    ),
    "qwen3_vl_moe_text": Family(
        qwen3_moe,
        shape(151936, 2048, 5632, 24, 16, 16, 128000, tie_word_embeddings=True) | routing("num_experts", 60, 4, 1408),
        QWEN_EXPERTS,
    ),
    "llama4_text": Family(
        llama4,
        shape(202048, 5120, 8192, 48, 40, 8, 131072, head_dim=128, intermediate_size_mlp=16384)
        | routing("num_local_experts", 16, 1)
        | {"attention_chunk_size": 8192, "use_qk_norm": True},
    ),
    "minimax_m2": Family(
        minimax_m2,
        shape(200064, 3072, 1536, 62, 48, 8, 196608, head_dim=128) | routing("num_local_experts", 256, 8),
        LOCAL_EXPERTS,
    ),
    "gpt_oss": Family(
        gpt_oss,
        shape(201088, 2880, 2880, 36, 64, 8, 131072, head_dim=64, sliding_window=128, attention_bias=True)
        | routing("num_local_experts", 128, 4),
        LOCAL_EXPERTS,
    ),
    "qwen2_moe": Family(
        qwen2_moe,
        shape(151936, 2048, 5632, 24, 16, 16, 32768, sliding_window=4096, qkv_bias=True)
        | routing("num_experts", 60, 4, 1408)
        | {"shared_expert_intermediate_size": 5632},
    ),
}
