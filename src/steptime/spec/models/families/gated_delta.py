"""Qwen3-Next and Qwen3.5: Gated DeltaNet layers between layers of gated attention."""

from collections.abc import Sequence
from dataclasses import replace

from steptime.spec.architecture import Architecture, Layer
from steptime.spec.blocks import Attention, FeedForward, Linear, Mixer, Recurrent
from steptime.spec.models.config import ModelConfig
from steptime.spec.models.families import moe, parts
from steptime.spec.models.families.family import (
    Family,
    routing,
    shape,
)
from steptime.spec.models.families.parts import FULL, LINEAR

# Fixed in transformers and in flash-linear-attention.
SCAN_CHUNK = 64


def qwen3_next(config: ModelConfig) -> Architecture:
    return _hybrid(
        config, _delta_net(config, fused=True), moe.qwen_feed_forwards(config, moe.qwen_shared_experts(config))
    )


def qwen3_5(config: ModelConfig) -> Architecture:
    return _hybrid(config, _delta_net(config, fused=False), [parts.llama_mlp(config)] * config.depth)


def qwen3_5_moe(config: ModelConfig) -> Architecture:
    return _hybrid(config, _delta_net(config, fused=False), [moe.qwen_shared_experts(config)] * config.depth)


def _hybrid(config: ModelConfig, delta_net: Recurrent, feed_forwards: Sequence[FeedForward]) -> Architecture:
    mixers: dict[str, Mixer] = {LINEAR: delta_net, FULL: _gated_attention(config)}
    default = parts.every(config, config.size("full_attention_interval", 4), FULL, LINEAR)
    layers = map(Layer, (mixers[kind] for kind in config.per_layer("layer_types", mixers, default)), feed_forwards)
    return replace(parts.decoder(config, layers), norm="rms_fp32")


def _gated_attention(config: ModelConfig) -> Attention:
    block = parts.with_qk_norm(parts.attention(config, bias=config.flag("attention_bias")))
    queries, *others = block.linears
    return replace(
        block,
        linears=(queries._replace(outputs=2 * queries.outputs), *others),
        rotary_dim=int(block.head_dim * parts.rotary_fraction(config, 0.25)),
        output_gate=True,
    )


def _delta_net(config: ModelConfig, *, fused: bool) -> Recurrent:
    hidden, heads = config.hidden, config.size("linear_num_value_heads")
    key_dim, value_dim = config.size("linear_key_head_dim"), config.size("linear_value_head_dim")
    values, kernel = heads * value_dim, config.size("linear_conv_kernel_dim")
    channels = 2 * config.size("linear_num_key_heads") * key_dim + values
    widths = (
        {"qkvz": channels + values, "ba": 2 * heads}
        if fused
        else {"qkv": channels, "z": values, "b": heads, "a": heads}
    )
    inputs = (Linear(f"in_proj_{name}", hidden, width) for name, width in widths.items())
    linears = (*inputs, Linear("out_proj", values, hidden))
    # The convolution, each head's dt_bias and A_log, and the gated norm.
    other_params = channels * kernel + 2 * heads + value_dim
    return Recurrent("gated_delta", heads, value_dim, key_dim, channels, kernel, SCAN_CHUNK, linears, other_params)


_DELTA = {
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "shared_expert_intermediate_size": 512,
}

FAMILIES = {
    "qwen3_next": Family(
        qwen3_next,
        shape(151936, 2048, 5632, 48, 16, 2, 32768) | _DELTA | routing("num_experts", 512, 10, 512),
    ),
    "qwen3_5_text": Family(qwen3_5, shape(248320, 4096, 12288, 32, 16, 4, 32768) | _DELTA),
    "qwen3_5_moe_text": Family(
        qwen3_5_moe,
        shape(248320, 2048, None, 40, 16, 2, 32768) | _DELTA | routing("num_experts", 256, 8, 512),
    ),
}
