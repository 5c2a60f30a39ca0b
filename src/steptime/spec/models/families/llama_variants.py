"""Dense models that differ from Llama in a few details: where they norm, rotate, slide or add a bias."""

from dataclasses import replace

from steptime.spec.architecture import Architecture, Layer
from steptime.spec.models.config import ModelConfig
from steptime.spec.models.families import parts
from steptime.spec.models.families.family import (
    Family,
    shape,
)
from steptime.spec.models.families.parts import FULL, SLIDING, decoder


def smollm3(config: ModelConfig) -> Architecture:
    attention = parts.attention(config, bias=config.flag("attention_bias"))
    ropes = parts.rope_layers(config)
    slides = config.flag("use_sliding_window") and parts.window(config)
    blocks = parts.windowed(config, attention, [SLIDING if slides and not rope else FULL for rope in ropes])
    mixers = (block if rope else replace(block, rotary_dim=0) for block, rope in zip(blocks, ropes, strict=True))
    mlp = parts.llama_mlp(config, bias=config.flag("mlp_bias"))
    return decoder(config, (Layer(mixer, mlp) for mixer in mixers))


def seed_oss(config: ModelConfig) -> Architecture:
    attention = parts.attention(config, bias=config.flag("attention_out_bias"))
    attention = parts.with_qkv_bias(attention, config.flag("attention_bias"))
    layer = Layer(attention, parts.llama_mlp(config, bias=config.flag("mlp_bias")))
    return replace(decoder(config, [layer] * config.depth), residual_dropout=config.fraction("residual_dropout"))


def exaone4(config: ModelConfig) -> Architecture:
    attention, mlp = parts.with_qk_norm(parts.attention(config)), parts.llama_mlp(config)
    if not parts.window(config):
        return decoder(config, [Layer(attention, mlp)] * config.depth)
    # The published configs spell the pattern out, as in LLLG.
    pattern = config.get("sliding_window_pattern")
    interval = len(pattern) if pattern and isinstance(pattern, str) else config.size("sliding_window_pattern", 4)
    blocks = parts.windowed(config, attention, parts.every(config, interval, FULL, SLIDING))
    return decoder(config, (Layer(block, mlp) for block in parts.rope_only_in_windows(blocks)))


def cohere2(config: ModelConfig) -> Architecture:
    """Attention and the MLP read the same norm, a LayerNorm with no bias that computes in fp32 as Gemma's does."""
    attention = parts.attention(config, bias=config.flag("attention_bias"), head_dim=parts.even_head_dim(config))
    types = parts.every(config, config.size("sliding_window_pattern", 4), FULL, SLIDING)
    blocks, mlp = parts.rope_only_in_windows(parts.windowed(config, attention, types)), parts.llama_mlp(config)
    return replace(decoder(config, (Layer(block, mlp, norms=1) for block in blocks)), norm="rms_fp32", logits="scaled")


def hunyuan_dense(config: ModelConfig) -> Architecture:
    attention = parts.with_qk_norm(parts.attention(config, bias=config.flag("attention_bias")))
    return decoder(config, [Layer(attention, parts.llama_mlp(config))] * config.depth)


def apertus(config: ModelConfig) -> Architecture:
    """Its MLP has no gate, and an activation with two learnt parameters."""
    attention = parts.with_qk_norm(parts.attention(config, bias=config.flag("attention_bias")))
    activation = "xielu" if config.get("hidden_act") == "xielu" else config.activation()
    mlp = parts.plain_mlp(config.hidden, config.size("intermediate_size"), activation, ("up_proj", "down_proj"))
    mlp = replace(mlp, other_params=2 if activation == "xielu" else 0)
    return decoder(config, [Layer(attention, mlp)] * config.depth)


def olmo2(config: ModelConfig) -> Architecture:
    return _olmo(config, [FULL] * config.depth)


def olmo3(config: ModelConfig) -> Architecture:
    return _olmo(config, parts.every(config, 4, FULL, SLIDING))


def _olmo(config: ModelConfig, types: list[str]) -> Architecture:
    """Its two norms follow the blocks rather than lead them, which costs the same."""
    attention = parts.with_wide_qk_norm(parts.attention(config, bias=config.flag("attention_bias")))
    blocks, mlp = parts.windowed(config, attention, types), parts.llama_mlp(config)
    return replace(decoder(config, (Layer(block, mlp) for block in blocks)), norm="rms_fp32")


_OLMO = shape(50304, 4096, 11008, 32, 32, None, 2048)

FAMILIES = {
    "smollm3": Family(smollm3, shape(128256, 2048, 11008, 36, 16, 4, 32768, tie_word_embeddings=True)),
    "seed_oss": Family(
        seed_oss,
        shape(155136, 4096, 27648, 64, 80, 8, 524288, head_dim=128, attention_bias=True)
        | {"attention_dropout": 0.1, "residual_dropout": 0.1},
    ),
    "exaone4": Family(exaone4, shape(102400, 4096, 16384, 32, 32, 32, 2048, sliding_window=4096)),
    "cohere2": Family(
        cohere2, shape(256000, 8192, 22528, 40, 64, None, 8192, sliding_window=4096, tie_word_embeddings=True)
    ),
    "hunyuan_v1_dense": Family(hunyuan_dense, shape(290943, 4096, 11008, 32, 32, None, 2048)),
    "apertus": Family(apertus, shape(131072, 4096, 14336, 32, 32, None, 65536, hidden_act="xielu")),
    "olmo2": Family(olmo2, _OLMO),
    "olmo3": Family(olmo3, _OLMO | {"sliding_window": 4096}),
}
