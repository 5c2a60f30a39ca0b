"""Liquid AI's LFM2: most layers mix tokens with a short gated convolution in place of attention."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil

from steptime.spec.architecture import Architecture, Layer
from steptime.spec.blocks import FeedForward, Linear, Mixer, Mlp, Recurrent
from steptime.spec.models.config import ModelConfig
from steptime.spec.models.families import parts
from steptime.spec.models.families.family import Family, routing, shape
from steptime.spec.models.families.parts import FULL, decoder

_CONV = "conv"


def lfm2(config: ModelConfig) -> Architecture:
    width = config.size("intermediate_size")
    if config.flag("block_auto_adjust_ff_dim"):
        width = max(2 * width // 3, 1)
        if multiplier := config.number("block_ffn_dim_multiplier", most=1000):
            multiple = config.size("block_multiple_of")
            width = max(ceil(int(multiplier * width) / multiple), 1) * multiple
    return _decoder(config, [_mlp(config, width)] * config.depth)


def lfm2_moe(config: ModelConfig) -> Architecture:
    dense, first_sparse = _mlp(config, config.size("intermediate_size")), config.size("num_dense_layers", least=0)
    experts = parts.experts(config, "num_experts", parts.stacked_expert(config, "moe_intermediate_size"))
    return _decoder(config, parts.dense_then_sparse(config, dense, experts, first_sparse))


def _decoder(config: ModelConfig, feed_forwards: Sequence[FeedForward]) -> Architecture:
    attention = parts.with_qk_norm(parts.attention(config))
    attention = replace(attention, linears=parts.renamed(attention.linears, "q_proj", "k_proj", "v_proj", "out_proj"))
    mixers: dict[str, Mixer] = {FULL: attention, _CONV: _convolution(config)}
    listed = range(config.depth) if config.get("full_attn_idxs") is None else config.layer_indices("full_attn_idxs")
    types = config.per_layer(
        "layer_types", mixers, [FULL if index in listed else _CONV for index in range(config.depth)]
    )
    return decoder(config, map(Layer, (mixers[kind] for kind in types), feed_forwards))


def _convolution(config: ModelConfig) -> Recurrent:
    hidden, conv = config.hidden, parts.Convolution(config.size("conv_L_cache"), config.flag("conv_bias"))
    return Recurrent(
        "short_conv",
        heads=hidden,
        head_dim=1,
        state_dim=0,
        conv_channels=hidden,
        conv_kernel=conv.kernel,
        chunk=1,
        linears=(Linear("in_proj", hidden, 3 * hidden, conv.bias), Linear("out_proj", hidden, hidden, conv.bias)),
        other_params=conv.params(hidden),
    )


def _mlp(config: ModelConfig, width: int) -> Mlp:
    block = parts.gated_mlp(config.hidden, width, "silu")
    return replace(block, linears=parts.renamed(block.linears, "w1", "w3", "w2"))


_COMMON = {"tie_word_embeddings": True, "conv_L_cache": 3}
_ADJUSTMENT = {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256}
_TIE_KEY = {"tie_embedding": "tie_word_embeddings"}

FAMILIES = {
    "lfm2": Family(
        lfm2,
        shape(65536, 2560, 12288, 32, 32, 8, 128000) | _COMMON | _ADJUSTMENT,
        _TIE_KEY | {"block_ff_dim": "intermediate_size"},
    ),
    "lfm2_moe": Family(
        lfm2_moe,
        shape(65536, 2048, 7168, 32, 32, 8, 128000, num_dense_layers=2) | _COMMON | routing("num_experts", 32, 4, 1792),
        _TIE_KEY,
    ),
}
