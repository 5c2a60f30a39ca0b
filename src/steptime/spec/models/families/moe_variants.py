"""Mixtures of experts that differ from Mixtral in a few details."""

from dataclasses import replace

from steptime.spec.architecture import Architecture, Layer
from steptime.spec.blocks import Experts, Linear
from steptime.spec.models.config import ModelConfig
from steptime.spec.models.families import parts
from steptime.spec.models.families.family import (
    QWEN_EXPERTS,
    Family,
    routing,
    shape,
)
from steptime.spec.models.families.parts import decoder


def olmoe(config: ModelConfig) -> Architecture:
    attention = parts.with_wide_qk_norm(parts.attention(config, bias=config.flag("attention_bias")))
    experts = parts.experts(config, "num_experts", parts.stacked_expert(config, "intermediate_size"))
    return decoder(config, [Layer(attention, experts)] * config.depth)


def phimoe(config: ModelConfig) -> Architecture:
    attention = replace(parts.attention(config, bias=config.flag("attention_bias")), window=parts.window(config))
    experts = parts.experts(config, "num_local_experts", parts.stacked_expert(config, "intermediate_size"))
    experts = replace(experts, router=experts.router._replace(name="router"), linear_router=True)
    model = decoder(config, [Layer(attention, experts)] * config.depth)
    return replace(model, norm="layer", other_params=model.vocab if config.flag("lm_head_bias") else 0)


def ernie4_5_moe(config: ModelConfig) -> Architecture:
    step = config.size("moe_layer_interval", 1)
    config.refuse("use_bias", "ERNIE with biases")
    first, last = config.size("moe_layer_start_index", least=0), config.size("moe_layer_end_index", least=-1)
    experts = parts.experts(config, "moe_num_experts", parts.stacked_expert(config, "moe_intermediate_size"), "moe_k")
    # The router's bias for each expert is a parameter here.
    experts = replace(parts.with_shared_experts(config, experts, "moe_num_shared_experts"), other_params=experts.count)
    attention, dense = parts.attention(config), parts.llama_mlp(config)
    sparse = [index for index in range(first, config.depth if last == -1 else last + 1) if (index + 1) % step == 0]
    return decoder(config, (Layer(attention, experts if index in sparse else dense) for index in range(config.depth)))


def hunyuan_moe(config: ModelConfig) -> Architecture:
    attention = parts.with_qk_norm(parts.attention(config, bias=config.flag("attention_bias")))
    count, active = config.uniform_size("num_experts"), config.uniform_size("moe_topk")
    if active > count:
        raise config.fault("moe_topk", f"at most the {count} experts")
    expert, router = parts.stacked_expert(config, "intermediate_size"), Linear("wg", config.hidden, count)
    experts = Experts(count, active, expert, router, shared=parts.llama_mlp(config), linear_router=True)
    return decoder(config, [Layer(attention, experts)] * config.depth)


FAMILIES = {
    "olmoe": Family(olmoe, shape(50304, 2048, 2048, 16, 16, None, 4096) | routing("num_experts", 64, 8), QWEN_EXPERTS),
    "phimoe": Family(phimoe, shape(32064, 4096, 6400, 32, 32, 8, 131072) | routing("num_local_experts", 16, 2)),
    "ernie4_5_moe": Family(
        ernie4_5_moe,
        shape(103424, 2560, 12288, 28, 20, 4, 131072, tie_word_embeddings=True, moe_intermediate_size=1536)
        | {"moe_num_experts": 64, "moe_k": 6, "moe_num_shared_experts": 2}
        | {"moe_layer_start_index": 1, "moe_layer_end_index": -1},
        {"num_experts": "moe_num_experts", "num_experts_per_tok": "moe_k"},
    ),
    "hunyuan_v1_moe": Family(
        hunyuan_moe,
        shape(290943, 4096, 11008, 32, 32, None, 2048, num_experts=1, moe_topk=1),
        QWEN_EXPERTS | {"num_experts_per_tok": "moe_topk"},
    ),
}
