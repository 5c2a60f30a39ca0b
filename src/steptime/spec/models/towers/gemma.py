"""Gemma's towers, which give every image the same number of tokens."""

from dataclasses import replace

from steptime.spec.architecture import Layer, VisionTower
from steptime.spec.blocks import Linear
from steptime.spec.models.config import ModelConfig
from steptime.spec.models.families import parts
from steptime.spec.models.towers.vit import (
    GELU,
    clip_tower,
    image_patches,
    patch_pixels,
    plain_tower,
    vit_defaults,
)


def gemma3(outer: ModelConfig, text_hidden: int) -> VisionTower:
    """SigLIP, whose patches are pooled to a fixed number of tokens."""
    config = outer.section(
        "vision_config", vit_defaults(768, 3072, 12, 12, patch=16, image=224) | {"vision_use_head": True}
    )
    tower, tokens = clip_tower(config), outer.size("mm_tokens_per_image", 256)
    layer, _ = tower.layers[0]
    # The pooling head is one more layer with a probe in place of its first norm. It is loaded but never run.
    head = layer.params(2 * tower.hidden) - tower.hidden if config.flag("vision_use_head") else 0
    return replace(
        tower,
        embedding=tower.embedding._replace(bias=True),
        patches_per_token=max(image_patches(config) // tokens, 1),
        projector=(Linear("mm_input_projection", tower.hidden, text_hidden),),
        other_params=(image_patches(config) + 3) * tower.hidden + head,
        image_tokens=tokens,
        tiled=True,
    )


def gemma4(outer: ModelConfig, text_hidden: int) -> VisionTower:
    config = outer.section("vision_config", vit_defaults(768, 3072, 16, 12, patch=16, image=0) | {"head_dim": 64})
    attention = replace(parts.with_qk_norm(parts.attention(config)), v_norm=True)
    mlp = parts.gated_mlp(config.hidden, config.size("intermediate_size"), GELU)
    return replace(
        plain_tower(config, Layer(attention, mlp, norms=4)),
        norm="rms",
        patches_per_token=config.size("pooling_kernel_size", 3) ** 2,
        projector=(Linear("embedding_projection", config.hidden, text_hidden),),
        other_params=2 * config.size("position_embedding_size", 10240) * config.hidden,
        image_tokens=outer.size("vision_soft_tokens_per_image", 280),
        audio_params=0 if outer.get("audio_config") is None else _conformer_params(outer, text_hidden),
    )


def _conformer_params(outer: ModelConfig, text_hidden: int) -> int:
    """Gemma 4's audio encoder, to within its norms and its two small input convolutions."""
    config = outer.section("audio_config", {"hidden_size": 1024, "num_hidden_layers": 12})
    hidden, outputs = config.hidden, config.size("output_proj_dims", 1536)
    # In units of hidden squared: two MLPs four times as wide, five attention projections, and the convolution's three.
    layer = (2 * 8 + 5 + 3) * hidden**2
    return config.depth * layer + hidden**2 + (hidden + text_hidden) * outputs


def gemma4_unified(outer: ModelConfig, text_hidden: int) -> VisionTower:
    """It has no encoder: the pixels of each token are projected straight to the language model."""
    config = outer.section("vision_config", {"patch_size": 16})
    hidden, pixels = (
        config.size("mm_embed_dim", 3840),
        patch_pixels(config) * config.size("pooling_kernel_size", 3) ** 2,
    )
    audio = 0 if outer.get("audio_config") is None else outer.section("audio_config").size("audio_embed_dim", 640)
    return VisionTower(
        hidden=hidden,
        layers=(),
        norm="layer",
        embedding=Linear("patch_dense", pixels, hidden, bias=True),
        patches_per_token=1,
        projector=(Linear("embedding_projection", hidden, text_hidden),),
        other_params=2 * config.size("mm_posemb_size", 1120) * hidden + 2 * pixels + 4 * hidden,
        image_tokens=outer.size("vision_soft_tokens_per_image", 280),
        audio_params=audio * text_hidden,
    )
