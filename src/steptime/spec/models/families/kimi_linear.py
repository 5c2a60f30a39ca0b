"""Kimi Linear and Kimi K3: Kimi Delta Attention, a gated delta rule, between layers of latent attention."""

from dataclasses import replace

from steptime.spec.architecture import Architecture, Layer
from steptime.spec.blocks import Experts, Extras, Linear, Recurrent
from steptime.spec.models.config import ModelConfig
from steptime.spec.models.families import deepseek, parts
from steptime.spec.models.families.family import (
    QWEN_EXPERTS,
    Family,
    shape,
)
from steptime.spec.models.families.gated_delta import SCAN_CHUNK
from steptime.spec.models.families.parts import FULL, LINEAR, decoder

_K3_APPROXIMATION = (
    "Kimi K3's attention over the outputs of earlier layers is not costed, and its shape follows vLLM's code with no"
    " check against transformers."
)


def kimi_linear(config: ModelConfig) -> Architecture:
    config.refuse("routed_expert_hidden_size", "Kimi K3's language model without its own outer config")
    return _decoder(config)


def kimi_k3(config: ModelConfig) -> Architecture:
    # Its SiTU activation is a gated one with soft caps, which is costed as SiLU is.
    model = _decoder(ModelConfig(config.values() | {"hidden_act": "silu"}, {}))
    return replace(model, approximations=(_K3_APPROXIMATION,))


def _decoder(config: ModelConfig) -> Architecture:
    blocks = {LINEAR: _delta_attention(config), FULL: _latent_attention(config)}
    listed = config.section("linear_attn_config").layer_indices("full_attn_layers")
    # The published list counts layers from 1.
    full = {number - 1 for number in listed} if listed else range(4, config.depth, 4)
    types = config.per_layer(
        "layer_types", blocks, [FULL if index in full else LINEAR for index in range(config.depth)]
    )
    first_sparse = config.size("first_k_dense_replace", least=0)
    feed_forwards = parts.dense_then_sparse(config, parts.llama_mlp(config), _experts(config), first_sparse)
    layers = (replace(blocks[kind], feed_forward=block) for kind, block in zip(types, feed_forwards, strict=True))
    return decoder(config, layers)


def _latent_attention(config: ModelConfig) -> Layer:
    block = deepseek.latent_attention(config)
    gate = Linear("g_proj", config.hidden, block.heads * block.v_dim)
    return Layer(block, None, extras=Extras(split=(gate,)) if config.flag("mla_use_output_gate") else None)


def _delta_attention(config: ModelConfig) -> Layer:
    """Each channel has its own decay, from a low-rank projection; the output's gate may be low-rank too."""
    published, hidden = config.section("linear_attn_config"), config.hidden
    heads = published.size("num_heads", config.size("linear_num_heads"))
    head_dim = published.size("head_dim", config.size("linear_head_dim"))
    kernel = published.size("short_conv_kernel_size", config.size("linear_conv_kernel_dim"))
    width = heads * head_dim
    wide, low_rank = ("qkvg", "f") if published.flag("use_full_rank_gate") else ("qkv", "fg")
    inputs = (Linear(f"{name}_proj", hidden, width) for name in wide)
    linears = (*inputs, Linear("b_proj", hidden, heads), Linear("o_proj", width, hidden))
    # The convolution, dt_bias, A_log and the gated norm.
    other_params = 3 * width * kernel + width + heads + head_dim
    block = Recurrent("gated_delta", heads, head_dim, head_dim, 3 * width, kernel, SCAN_CHUNK, linears, other_params)
    extras = Extras(
        split=tuple(Linear(f"{name}_b_proj", head_dim, width) for name in low_rank),
        whole=tuple(Linear(f"{name}_a_proj", hidden, head_dim) for name in low_rank),
    )
    return Layer(block, None, extras=extras)


def _experts(config: ModelConfig) -> Experts:
    hidden, latent = config.hidden, config.optional_size("routed_expert_hidden_size")
    expert = parts.gated_mlp(latent or hidden, config.size("moe_intermediate_size"), config.activation(), fused=True)
    block = parts.experts(config, "num_experts", expert, "num_experts_per_token")
    if latent:
        linears = (Linear("routed_expert_down_proj", hidden, latent), Linear("routed_expert_up_proj", latent, hidden))
        block = replace(block, linears=linears)
    return parts.with_shared_experts(config, block, "num_shared_experts")


_DEFAULTS = (
    shape(163840, 2304, 9216, 27, 32, 32, 1048576, first_k_dense_replace=1)
    | {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    | {"linear_num_heads": 32, "linear_head_dim": 128, "linear_conv_kernel_dim": 4}
    | {"num_experts": 256, "num_experts_per_token": 8, "num_shared_experts": 1, "moe_intermediate_size": 1024}
)
_KEYS = QWEN_EXPERTS | {
    "model_max_length": "max_position_embeddings",
    "num_experts_per_tok": "num_experts_per_token",
    "n_shared_experts": "num_shared_experts",
}

FAMILIES = {"kimi_linear": Family(kimi_linear, _DEFAULTS, _KEYS), "kimi_k3_text": Family(kimi_k3, _DEFAULTS, _KEYS)}
