"""The towers of LLaVA, Mistral, InternVL, Llama 4 and Kimi."""

from dataclasses import replace

from steptime.spec.architecture import Layer, VisionTower
from steptime.spec.blocks import Linear
from steptime.spec.models.config import ModelConfig
from steptime.spec.models.families import parts
from steptime.spec.models.towers.vit import (
    clip_tower,
    image_patches,
    patch_pixels,
    plain_tower,
    two_layers,
    vit_defaults,
    vit_mlp,
)

_LLAVA_NAMES = ("linear_1", "linear_2")


def llava(outer: ModelConfig, text_hidden: int) -> VisionTower:
    """CLIP or, in Pixtral 12B, Mistral's own tower. Each patch is a token."""
    config = outer.section("vision_config", vit_defaults(768, 3072, 12, 12, patch=32, image=224))
    kind = config.get("model_type", "clip_vision_model")
    if kind == "pixtral":
        tower = _pixtral_tower(outer)
    elif kind == "clip_vision_model":
        # A class token with its position, and a LayerNorm at each end.
        other_params = (image_patches(config) + 6) * config.hidden
        tower = replace(clip_tower(config), other_params=other_params, image_tokens=image_patches(config), tiled=True)
    else:
        raise config.fault("model_type", "a vision tower that is modelled: clip_vision_model or pixtral")
    bias = outer.get("multimodal_projector_bias") is not False
    return replace(tower, projector=two_layers(_LLAVA_NAMES, tower.hidden, text_hidden, text_hidden, bias=bias))


def mistral3(outer: ModelConfig, text_hidden: int) -> VisionTower:
    tower, patches = _pixtral_tower(outer), outer.size("spatial_merge_size", 2) ** 2
    hidden, bias = tower.hidden, outer.flag("multimodal_projector_bias")
    merge = Linear("merging_layer", hidden * patches, hidden)
    projector = (merge, *two_layers(_LLAVA_NAMES, hidden, text_hidden, text_hidden, bias=bias))
    return replace(tower, patches_per_token=patches, projector=projector, other_params=tower.other_params + hidden)


def _pixtral_tower(outer: ModelConfig) -> VisionTower:
    config = outer.section("vision_config", vit_defaults(1024, 4096, 24, 16, patch=16, image=1024))
    mlp = parts.gated_mlp(config.hidden, config.size("intermediate_size"), "silu")
    return replace(plain_tower(config, Layer(parts.attention(config), mlp)), norm="rms", other_params=config.hidden)


def internvl(outer: ModelConfig, text_hidden: int) -> VisionTower:
    """An image is cut into tiles of a fixed size, and `image_tokens` are those of one tile."""
    given = outer.section("vision_config", vit_defaults(1024, 4096, 24, 16, patch=14, image=448))
    config = ModelConfig({key: given.uniform_size(key) for key in ("patch_size", "image_size")}, given.values())
    hidden = config.hidden
    attention = parts.with_qkv_bias(parts.attention(config, bias=True), config.flag("attention_bias"))
    attention = parts.with_wide_qk_norm(attention) if config.flag("use_qk_norm") else attention
    # Each of the two blocks has a learnt scale on its output.
    attention = replace(attention, rotary_dim=0, other_params=attention.other_params + 2 * hidden)
    patches = round(max(outer.fraction("downsample_ratio", 0.5), 0.01) ** -2)
    return replace(
        plain_tower(config, Layer(attention, vit_mlp(config))),
        norm="rms" if config.get("norm_type") == "rms_norm" else "layer",
        embedding=Linear("projection", patch_pixels(config), hidden, bias=True),
        patches_per_token=patches,
        projector=two_layers(_LLAVA_NAMES, hidden * patches, text_hidden, text_hidden, bias=True),
        other_params=(image_patches(config) + 2 + 2 * patches) * hidden,
        image_tokens=max(image_patches(config) // patches, 1),
        tiled=True,
    )


def llama4(outer: ModelConfig, text_hidden: int) -> VisionTower:
    """An image is cut into tiles of a fixed size, and `image_tokens` are those of one tile."""
    config = outer.section("vision_config", vit_defaults(768, 5632, 34, 16, patch=14, image=448))
    attention = parts.attention(config, bias=True)
    inner, outputs = config.size("projector_input_dim", 4096), config.size("projector_output_dim", 4096)
    patches = round(max(config.fraction("pixel_shuffle_ratio", 0.5), 0.01) ** -2)
    return replace(
        plain_tower(config, Layer(attention, vit_mlp(config))),
        patches_per_token=patches,
        projector=(
            *two_layers(("fc1", "fc2"), config.size("intermediate_size"), inner, outputs, bias=False),
            Linear("linear_1", config.size("vision_output_dim", 7680), text_hidden),
        ),
        other_params=(image_patches(config) + 6) * config.hidden,
        image_tokens=max(image_patches(config) // patches, 1),
        tiled=True,
    )


def kimi(outer: ModelConfig, text_hidden: int) -> VisionTower:
    """MoonViT. Its published configs put vt_ before the usual keys."""
    given = outer.section("vision_config").values()
    published = {key.removeprefix("vt_"): value for key, value in given.items()}
    config = ModelConfig(published, vit_defaults(1152, 4304, 27, 16, patch=14, image=0) | {"merge_kernel_size": 2})
    hidden, patches = config.hidden, config.uniform_size("merge_kernel_size") ** 2
    head_dim = max(config.size("qkv_hidden_size", hidden) // config.heads, 1)
    tower = plain_tower(config, Layer(parts.attention(config, bias=True, head_dim=head_dim), vit_mlp(config)))
    positions = config.size("init_pos_emb_height", 64) * config.size("init_pos_emb_width", 64)
    return replace(
        tower,
        embedding=tower.embedding._replace(bias=True),
        patches_per_token=patches,
        projector=two_layers(("in_proj", "out_proj"), hidden * patches, hidden * patches, text_hidden, bias=True),
        other_params=(positions + 4) * hidden,
    )
