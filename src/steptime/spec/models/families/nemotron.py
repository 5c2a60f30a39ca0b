"""NVIDIA's Nemotron-H and Nemotron 3 (Mamba-2 hybrids), and the Llama-Nemotron models found by architecture search."""

from collections.abc import Callable
from dataclasses import replace

from steptime.spec.architecture import Architecture, Layer
from steptime.spec.blocks import Attention, Experts, Linear, Mlp, Recurrent
from steptime.spec.errors import SteptimeError, either
from steptime.spec.models.config import MAX_LAYERS, ModelConfig
from steptime.spec.models.families import parts
from steptime.spec.models.families.family import (
    LLAMA,
    ROUTED_EXPERTS,
    Family,
    routing,
    shape,
)

_LAYER_CODES = {
    "linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "mlp": "-", "moe": "E",
}  # fmt: skip


def nemotron_h(config: ModelConfig) -> Architecture:
    """Each layer is a single block behind a single norm."""
    builders: dict[str, Callable[[], Layer]] = {
        "M": lambda: Layer(_mamba(config), None, norms=1),
        "*": lambda: Layer(replace(parts.attention(config), rotary_dim=0), None, norms=1),
        "-": lambda: Layer(None, _mlp(config, "intermediate_size"), norms=1),
        "E": lambda: Layer(None, _experts(config), norms=1),
    }
    key = "layers_block_type" if config.get("layers_block_type") else "hybrid_override_pattern"
    listed = config.get(key)
    if not isinstance(listed, str | list) or not 1 <= len(listed) <= MAX_LAYERS:
        raise config.fault(key, "the kind of each layer")
    codes = [_LAYER_CODES.get(str(kind), str(kind)) for kind in listed]
    if unknown := set(codes) - set(builders):
        raise SteptimeError(f"{key} holds {min(unknown)[:40]!r}, which is not modelled; layers are {either(builders)}")
    layers = {code: builders[code]() for code in set(codes)}
    return replace(parts.decoder(config, (layers[code] for code in codes)), norm="rms_fp32")


def _mamba(config: ModelConfig) -> Recurrent:
    return parts.mamba2(
        config.hidden,
        config.size("mamba_num_heads"),
        config.size("mamba_head_dim"),
        config.size("ssm_state_size"),
        groups=config.size("n_groups"),
        conv=parts.Convolution(config.size("conv_kernel"), config.flag("use_conv_bias")),
        chunk=config.size("chunk_size"),
        bias=config.flag("use_bias"),
    )


def _mlp(config: ModelConfig, key: str) -> Mlp:
    return _plain_mlp(config, config.hidden, config.size(key), bias=config.flag("mlp_bias"))


def _plain_mlp(config: ModelConfig, outer: int, width: int, *, bias: bool) -> Mlp:
    return parts.plain_mlp(outer, width, config.activation("mlp_hidden_act"), ("up_proj", "down_proj"), bias=bias)


def _experts(config: ModelConfig) -> Experts:
    hidden, latent, bias = config.hidden, config.optional_size("moe_latent_size"), config.flag("mlp_bias")
    expert = _plain_mlp(config, latent or hidden, config.size("moe_intermediate_size"), bias=False)
    block = parts.experts(config, "n_routed_experts", expert)
    if latent:
        linears = (Linear("fc1_latent_proj", hidden, latent, bias), Linear("fc2_latent_proj", latent, hidden, bias))
        block = replace(block, linears=linears)
    return replace(block, shared=_mlp(config, "moe_shared_expert_intermediate_size"))


def nemotron_nas(config: ModelConfig) -> Architecture:
    """A Llama whose layers each have their own given. transformers has no class for it; this follows vLLM's."""
    blocks = config.get("block_configs")
    if not isinstance(blocks, list) or len(blocks) != config.depth or not all(isinstance(b, dict) for b in blocks):
        raise config.fault("block_configs", f"an object for each of the {config.depth} layers")
    return parts.decoder(config, (_searched_layer(config, ModelConfig(block, {})) for block in blocks))


def _searched_layer(config: ModelConfig, block: ModelConfig) -> Layer:
    attention, ffn = block.section("attention"), block.section("ffn")
    for part in (attention, ffn):
        part.refuse("replace_with_linear", "A block replaced by one linear layer")
        part.refuse("sparsify", "A sparsified block")
        part.refuse("window_length", "Sink attention")
    mixer = None if attention.flag("no_op") else _searched_attention(config, attention)
    mlp = None if ffn.flag("no_op") else _searched_mlp(config, ffn)
    return Layer(mixer, mlp, norms=(mixer is not None) + (mlp is not None))


def _searched_attention(config: ModelConfig, given: ModelConfig) -> Attention:
    kv_heads = config.heads // given.size("n_heads_in_group", most=config.heads)
    return parts.attention(config, bias=config.flag("attention_bias"), kv_heads=kv_heads)


def _searched_mlp(config: ModelConfig, given: ModelConfig) -> Mlp:
    width = int(2 * given.number("ffn_mult", most=1000) * config.hidden / 3)
    if not width:
        raise given.fault("ffn_mult", "a positive number")
    return parts.gated_mlp(config.hidden, -(-width // 256) * 256, config.activation(), bias=config.flag("mlp_bias"))


_NEMOTRON_H = {
    "head_dim": 128,
    "hybrid_override_pattern": "ME*-",
    "mlp_hidden_act": "relu2",
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
    "use_conv_bias": True,
    "chunk_size": 128,
    "moe_shared_expert_intermediate_size": 7688,
}
_NEMOTRON_KEYS = {
    "layer_types": "layers_block_type",
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_chunk_size": "chunk_size",
}

FAMILIES = {
    "nemotron_h": Family(
        nemotron_h,
        shape(131072, 4096, 21504, 4, 32, 8, 4096) | _NEMOTRON_H | routing("n_routed_experts", 8, 2, 7688),
        _NEMOTRON_KEYS | ROUTED_EXPERTS,
    ),
    "nemotron-nas": Family(nemotron_nas, LLAMA),
}
