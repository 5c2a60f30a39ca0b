"""GLM-4, and GLM-4.5 to 4.7. Those with latent attention are DeepSeek's relatives."""

from steptime.spec.architecture import Architecture, Layer
from steptime.spec.blocks import Attention
from steptime.spec.models.config import ModelConfig
from steptime.spec.models.families import deepseek, parts
from steptime.spec.models.families.family import ROUTED_EXPERTS, Family, routing, shape
from steptime.spec.models.families.parts import decoder


def glm(config: ModelConfig) -> Architecture:
    return _dense(config, norms=2)


def glm4(config: ModelConfig) -> Architecture:
    return _dense(config, norms=4)


def _dense(config: ModelConfig, norms: int) -> Architecture:
    mlp = parts.gated_mlp(config.hidden, config.size("intermediate_size"), config.activation(), fused=True)
    return decoder(config, [Layer(_attention(config), mlp, norms)] * config.depth)


def glm4_moe(config: ModelConfig) -> Architecture:
    attention = parts.with_qk_norm(_attention(config)) if config.flag("use_qk_norm") else _attention(config)
    return decoder(config, (Layer(attention, block) for block in deepseek.feed_forwards(config)))


def _attention(config: ModelConfig) -> Attention:
    block = parts.with_qkv_bias(parts.attention(config), config.flag("attention_bias"))
    return parts.with_partial_rope(config, block, 0.5)


_GLM4 = shape(151552, 4096, 13696, 40, 32, 2, 131072, head_dim=128, attention_bias=True)

FAMILIES = {
    "glm": Family(glm, _GLM4),
    "glm4": Family(glm4, _GLM4),
    "glm4_moe": Family(
        glm4_moe,
        shape(151552, 4096, 10944, 46, 96, 8, 131072, n_shared_experts=1, first_k_dense_replace=1)
        | routing("n_routed_experts", 128, 8, 1408),
        ROUTED_EXPERTS,
    ),
}
