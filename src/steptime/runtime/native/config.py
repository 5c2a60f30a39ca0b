"""What the decoder needs from a config.json. Anything that it would get wrong is refused by name.

Shapes come from the reader that predictions use. Only what costs no time is read here: the norms' epsilon and RoPE.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from steptime.spec.blocks import Attention, Mlp
from steptime.spec.errors import SteptimeError, either
from steptime.spec.models.load import architecture_from_config

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# The settings that each type of RoPE needs besides rope_theta.
ROPE_TYPES = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
# transformers' defaults, which are the same in all of FAMILIES.
_DEFAULT_EPS, _DEFAULT_ROPE_THETA = 1e-6, 10_000.0


@dataclass(frozen=True)
class DecoderConfig:
    vocab: int
    hidden: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    #: Each layer's sliding window, or None.
    windows: tuple[int | None, ...]
    context: int
    eps: float
    #: Radians that each pair of a head turns from one position to the next.
    frequencies: Tensor
    tied: bool
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool


def decoder_config(fields: dict[str, Any]) -> DecoderConfig:
    family = fields.get("model_type")
    if family not in FAMILIES:
        raise SteptimeError(f"the native engine runs {either(FAMILIES)} models, and this one is {family}")
    model = architecture_from_config(fields)
    layers = [model.layers[place][0] for place in model.order]
    # In these families, layers differ only in their window.
    attention, mlp = layers[0].mixer, layers[0].feed_forward
    assert isinstance(attention, Attention)
    assert isinstance(mlp, Mlp)
    if model.context is None:
        raise SteptimeError("max_position_embeddings is null, and the native engine needs it to limit a reply")
    rope = _rope_settings(fields, model.context)
    _check_supported(fields, rope, attention, mlp)
    eps = fields.get("rms_norm_eps", _DEFAULT_EPS)
    if not (eps == 0 or _is_positive(eps)):
        raise SteptimeError(f"rms_norm_eps is {eps!r}; it should be a small positive number")
    return DecoderConfig(
        vocab=model.vocab,
        hidden=model.hidden,
        mlp_width=mlp.width,
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        head_dim=attention.head_dim,
        windows=tuple(layer.mixer.window for layer in layers if isinstance(layer.mixer, Attention)),
        context=model.context,
        eps=float(eps),
        frequencies=_checked_frequencies(rope, attention.head_dim),
        tied=model.tied,
        qk_norm=attention.qk_norm,
        qkv_bias=attention.linears[0].bias,
        output_bias=attention.linears[-1].bias,
        mlp_bias=mlp.linears[0].bias,
    )


def _rope_settings(fields: dict[str, Any], context: int) -> dict[str, Any]:
    """As transformers 5 gathers them. Older configs have rope_scaling and type, and rope_theta at the top."""
    given = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    kind = given.get("rope_type", given.get("type", "default")) if isinstance(given, dict) else given
    if not isinstance(given, dict) or kind not in tuple(ROPE_TYPES):
        raise SteptimeError(f"the native engine has {either(ROPE_TYPES)} RoPE, and this model's is {kind}")
    defaults = {
        "rope_theta": fields.get("rope_theta", _DEFAULT_ROPE_THETA),
        "partial_rotary_factor": fields.get("partial_rotary_factor"),
        "original_max_position_embeddings": context,
    }
    rope = defaults | given | {"rope_type": kind}
    if missing := [key for key in ROPE_TYPES[kind] if key not in rope]:
        family = fields["model_type"]
        raise SteptimeError(f"the config is not a valid {family} config: {kind} RoPE needs {', '.join(missing)}")
    return rope


def _check_supported(fields: dict[str, Any], rope: dict[str, Any], attention: Attention, mlp: Mlp) -> None:
    unsupported = {
        f"hidden_act {mlp.activation}": mlp.activation != "silu",
        "partial_rotary_factor": rope["partial_rotary_factor"] not in (None, 1),
        "rope_interleaved": fields.get("rope_interleaved"),
        f"the odd head_dim {attention.head_dim}": attention.head_dim % 2,
    }
    for feature, present in unsupported.items():
        if present:
            raise SteptimeError(f"the native engine does not support {feature}")


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def _checked_frequencies(rope: dict[str, Any], head_dim: int) -> Tensor:
    used = {key: rope[key] for key in ("rope_theta", *ROPE_TYPES[rope["rope_type"]])}
    if all(map(_is_positive, used.values())) and (frequencies := _frequencies(rope, head_dim)).isfinite().all():
        return frequencies
    raise SteptimeError(f"the config's RoPE settings must be positive numbers, and are {used}")


def _frequencies(rope: dict[str, Any], head_dim: int) -> Tensor:
    plain: Tensor = 1 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    if rope["rope_type"] == "default":
        return plain
    slowed: Tensor = plain / rope["factor"]
    if rope["rope_type"] == "linear":
        return slowed
    # Llama 3.1 slows the pairs that turn few times in the original context, keeps those that turn often, and blends
    # between the two (apply_scaling in Meta's llama-models).
    turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
    kept = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
    return torch.lerp(slowed, plain, kept.clamp(0, 1))
