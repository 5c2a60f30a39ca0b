"""IBM's Granite with experts, and Granite 4.0, which puts Mamba-2 layers between its attention layers."""

from dataclasses import replace

from steptime.spec.architecture import Architecture, Layer
from steptime.spec.blocks import Experts, Mixer, Recurrent
from steptime.spec.models.config import ModelConfig
from steptime.spec.models.families import parts
from steptime.spec.models.families.family import (
    LLAMA,
    Family,
    routing,
)
from steptime.spec.models.families.parts import FULL, LINEAR, decoder


def granitemoe(config: ModelConfig) -> Architecture:
    layer = Layer(parts.attention(config, bias=config.flag("attention_bias")), _experts(config))
    return replace(decoder(config, [layer] * config.depth), logits="scaled")


def granitemoehybrid(config: ModelConfig) -> Architecture:
    attention = parts.attention(config, bias=config.flag("attention_bias"))
    if config.get("position_embedding_type") != "rope":
        attention = replace(attention, rotary_dim=0)
    mamba = _mamba(config)
    mixers: dict[str, Mixer] = {LINEAR: mamba, "mamba": mamba, FULL: attention, "attention": attention}
    shared = parts.gated_mlp(config.hidden, config.size("shared_intermediate_size"), config.activation(), fused=True)
    shared = replace(shared, linears=parts.renamed(shared.linears, "input_linear", "output_linear"))
    block = replace(_experts(config), shared=shared) if config.size("num_local_experts", least=0) else shared
    types = config.per_layer("layer_types", mixers, [LINEAR] * config.depth)
    return replace(decoder(config, (Layer(mixers[kind], block) for kind in types)), logits="scaled")


def _experts(config: ModelConfig) -> Experts:
    block = parts.experts(config, "num_local_experts", parts.stacked_expert(config, "intermediate_size"))
    return replace(block, router=block.router._replace(name="router"))


def _mamba(config: ModelConfig) -> Recurrent:
    heads, inner = config.size("mamba_n_heads"), config.size("mamba_expand") * config.hidden
    return parts.mamba2(
        config.hidden,
        heads,
        inner // heads if config.get("mamba_d_head") == "auto" else config.size("mamba_d_head"),
        config.size("mamba_d_state"),
        groups=config.size("mamba_n_groups"),
        conv=parts.Convolution(config.size("mamba_d_conv"), config.flag("mamba_conv_bias")),
        chunk=config.size("mamba_chunk_size"),
        bias=config.flag("mamba_proj_bias"),
    )


_MOE = LLAMA | routing("num_local_experts", 8, 2)
_MAMBA = {
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_head": "auto",
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_chunk_size": 256,
    "mamba_conv_bias": True,
}

FAMILIES = {
    "granitemoe": Family(granitemoe, _MOE),
    "granitemoehybrid": Family(
        granitemoehybrid, _MOE | _MAMBA | {"shared_intermediate_size": 1024}, {"layers_block_type": "layer_types"}
    ),
}
