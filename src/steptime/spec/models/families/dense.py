"""Llama and its dense relatives, and the GPT-2 line."""

from dataclasses import replace

from steptime.spec.architecture import Architecture, Layer
from steptime.spec.blocks import Attention, Linear
from steptime.spec.models.config import ModelConfig
from steptime.spec.models.families import parts
from steptime.spec.models.families.family import (
    LLAMA,
    MISTRAL,
    Family,
    shape,
)
from steptime.spec.models.families.parts import FULL, SLIDING, decoder


def llama(config: ModelConfig) -> Architecture:
    attention = parts.attention(config, bias=config.flag("attention_bias"))
    return decoder(config, [Layer(attention, parts.llama_mlp(config, bias=config.flag("mlp_bias")))] * config.depth)


def granite(config: ModelConfig) -> Architecture:
    return replace(llama(config), logits="scaled")


def mistral(config: ModelConfig) -> Architecture:
    # transformers loads a Mistral config that lists layer_types as Ministral, which honours them.
    types = [SLIDING if parts.window(config) else FULL] * config.depth
    mlp = parts.llama_mlp(config)
    return decoder(config, (Layer(block, mlp) for block in parts.windowed(config, parts.attention(config), types)))


def qwen2(config: ModelConfig) -> Architecture:
    return _qwen(config, parts.with_qkv_bias(parts.attention(config)))


def qwen3(config: ModelConfig) -> Architecture:
    return _qwen(config, parts.with_qk_norm(parts.attention(config, bias=config.flag("attention_bias"))))


def _qwen(config: ModelConfig, attention: Attention) -> Architecture:
    slides = config.flag("use_sliding_window") and parts.window(config)
    first_sliding = config.size("max_window_layers", 28, least=0) if slides else config.depth
    types = [FULL if index < first_sliding else SLIDING for index in range(config.depth)]
    mlp = parts.llama_mlp(config)
    return decoder(config, (Layer(block, mlp) for block in parts.windowed(config, attention, types)))


def phi3(config: ModelConfig) -> Architecture:
    attention = parts.attention(config)
    *inputs, output = attention.linears
    attention = replace(
        attention,
        linears=(Linear("qkv_proj", config.hidden, sum(linear.outputs for linear in inputs)), output),
        rotary_dim=int(attention.head_dim * parts.rotary_fraction(config)),
        window=parts.window(config),
    )
    mlp = parts.gated_mlp(config.hidden, config.size("intermediate_size"), config.activation(), fused=True)
    return replace(
        decoder(config, [Layer(attention, mlp)] * config.depth), residual_dropout=config.fraction("resid_pdrop")
    )


def gpt2(config: ModelConfig) -> Architecture:
    return _gpt(config, config.heads)


def gpt_bigcode(config: ModelConfig) -> Architecture:
    return _gpt(config, 1 if config.flag("multi_query") else config.heads)


def _gpt(config: ModelConfig, kv_heads: int) -> Architecture:
    config.refuse("add_cross_attention", "Cross-attention")
    hidden, head_dim = config.hidden, parts.even_head_dim(config)
    projections = (
        Linear("c_attn", hidden, hidden + 2 * kv_heads * head_dim, bias=True),
        Linear("c_proj", hidden, hidden, bias=True),
    )
    attention = Attention(config.heads, kv_heads, head_dim, projections, dropout=config.fraction("attn_pdrop", 0.1))
    width = config.optional_size("n_inner") or 4 * hidden
    mlp = parts.plain_mlp(hidden, width, config.activation("activation_function"), ("c_fc", "c_proj"), bias=True)
    return replace(
        decoder(config, [Layer(attention, mlp)] * config.depth),
        norm="layer",
        learned_positions=config.size("max_position_embeddings"),
        residual_dropout=config.fraction("resid_pdrop", 0.1),
        embedding_dropout=config.fraction("embd_pdrop", 0.1),
    )


def starcoder2(config: ModelConfig) -> Architecture:
    bias, width = config.flag("use_bias"), config.size("intermediate_size")
    attention = replace(parts.attention(config, bias=bias), window=parts.window(config))
    mlp = parts.plain_mlp(config.hidden, width, config.activation(), ("c_fc", "c_proj"), bias=bias)
    return replace(
        decoder(config, [Layer(attention, mlp)] * config.depth),
        norm="layer",
        residual_dropout=config.fraction("residual_dropout"),
        embedding_dropout=config.fraction("embedding_dropout"),
    )


_QWEN = shape(151936, 4096, 22016, 32, 32, 32, 32768, sliding_window=4096)
_QWEN2_VL = shape(152064, 8192, 29568, 80, 64, 8, 32768, sliding_window=4096, max_window_layers=80)
_GPT = shape(50257, 768, None, 12, 12, None, 1024, tie_word_embeddings=True)
_GPT_KEYS = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
}

FAMILIES = {
    "llama": Family(llama, LLAMA),
    "granite": Family(granite, LLAMA),
    "mistral": Family(mistral, MISTRAL | {"sliding_window": 4096}),
    "qwen2": Family(qwen2, _QWEN),
    "qwen3": Family(qwen3, _QWEN | {"head_dim": 128}),
    "qwen3_vl_text": Family(qwen3, _QWEN | {"head_dim": 128, "max_position_embeddings": 128000}),
    "phi3": Family(phi3, shape(32064, 3072, 8192, 32, 32, None, 4096)),
    "gpt2": Family(gpt2, _GPT | {"activation_function": "gelu_new"}, _GPT_KEYS),
    "gpt_bigcode": Family(
        gpt_bigcode, _GPT | {"activation_function": "gelu_pytorch_tanh", "multi_query": True}, _GPT_KEYS
    ),
    "starcoder2": Family(
        starcoder2,
        shape(
            49152, 3072, 12288, 30, 24, 2, 4096, hidden_act="gelu_pytorch_tanh", use_bias=True, tie_word_embeddings=True
        ),
    ),
    "ministral": Family(mistral, MISTRAL | {"sliding_window": 4096}),
    "ministral3": Family(mistral, shape(131072, 4096, 14336, 34, 32, 8, 262144, head_dim=128)),
    "qwen2_vl_text": Family(qwen2, _QWEN2_VL),
    "qwen2_5_vl_text": Family(qwen2, _QWEN2_VL),
}
