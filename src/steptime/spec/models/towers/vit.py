"""What vision transformers have in common."""

from dataclasses import replace
from typing import Any

from steptime.spec.architecture import Layer, VisionTower
from steptime.spec.blocks import Linear, Mlp
from steptime.spec.models.config import ModelConfig
from steptime.spec.models.families import parts

_COLOURS = 3
#: Towers use several approximations of GELU, which are costed alike.
GELU = "gelu"


def vit_defaults(hidden: int, mlp: int, layers: int, heads: int, *, patch: int, image: int) -> dict[str, Any]:
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "patch_size", "image_size")
    return dict(zip(keys, (hidden, mlp, layers, heads, patch, image), strict=True))


def plain_tower(config: ModelConfig, layer: Layer) -> VisionTower:
    """With no projector yet."""
    embedding = Linear("patch_embedding", patch_pixels(config), config.hidden)
    return VisionTower(config.hidden, ((layer, config.depth),), "layer", embedding, patches_per_token=1, projector=())


def clip_tower(config: ModelConfig) -> VisionTower:
    attention = parts.attention(config, bias=True)
    attention = replace(
        attention, rotary_dim=0, linears=parts.renamed(attention.linears, "q_proj", "k_proj", "v_proj", "out_proj")
    )
    return plain_tower(config, Layer(attention, vit_mlp(config)))


def vit_mlp(config: ModelConfig) -> Mlp:
    return parts.plain_mlp(config.hidden, config.size("intermediate_size"), GELU, ("fc1", "fc2"), bias=True)


def two_layers(names: tuple[str, str], inputs: int, width: int, outputs: int, *, bias: bool) -> tuple[Linear, ...]:
    return Linear(names[0], inputs, width, bias), Linear(names[1], width, outputs, bias)


def patch_pixels(config: ModelConfig) -> int:
    return _COLOURS * config.size("patch_size") ** 2


def image_patches(config: ModelConfig) -> int:
    return max(config.size("image_size") // config.size("patch_size"), 1) ** 2
