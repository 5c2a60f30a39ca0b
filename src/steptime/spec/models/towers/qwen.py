"""Qwen's towers, which take an image at its own size and merge each four patches."""

from dataclasses import replace

from steptime.spec.architecture import Layer, VisionTower
from steptime.spec.blocks import Attention, Linear
from steptime.spec.models.config import MAX_LAYERS, ModelConfig
from steptime.spec.models.families import parts
from steptime.spec.models.towers.vit import (
    GELU,
    patch_pixels,
    two_layers,
)

_QWEN = {"depth": 32, "num_heads": 16, "patch_size": 14, "spatial_merge_size": 2, "temporal_patch_size": 2}


def qwen2_vl(outer: ModelConfig, text_hidden: int) -> VisionTower:
    config = outer.section("vision_config", _QWEN | {"embed_dim": 1280, "mlp_ratio": 4})
    hidden = config.size("embed_dim")
    width = int(hidden * config.number("mlp_ratio", most=100))
    layer = Layer(_qwen_attention(config, hidden), parts.plain_mlp(hidden, width, GELU, ("fc1", "fc2"), bias=True))
    tower = _qwen_tower(config, hidden, layer, text_hidden, ("0", "2"))
    return replace(tower, other_params=2 * hidden)


def qwen2_5_vl(outer: ModelConfig, text_hidden: int) -> VisionTower:
    """Most of its layers attend within square windows of pixels."""
    defaults = {"hidden_size": 3584, "intermediate_size": 3420, "fullatt_block_indexes": [7, 15, 23, 31]}
    config = outer.section("vision_config", _QWEN | defaults)
    hidden, depth = config.hidden, config.size("depth", most=MAX_LAYERS)
    attention = _qwen_attention(config, hidden)
    whole = Layer(attention, parts.gated_mlp(hidden, config.size("intermediate_size"), "silu", bias=True))
    side = max(config.size("window_size", 112) // config.size("patch_size"), 1)
    windowed = replace(whole, mixer=replace(attention, window=side**2))
    unwindowed = len(config.layer_indices("fullatt_block_indexes") & set(range(depth)))
    layers = tuple((layer, count) for layer, count in ((windowed, depth - unwindowed), (whole, unwindowed)) if count)
    tower = _qwen_tower(config, hidden, whole, text_hidden, ("0", "2"))
    return replace(tower, layers=layers, norm="rms", other_params=hidden)


def qwen3_vl(outer: ModelConfig, text_hidden: int) -> VisionTower:
    """Three layers on the way have a projector of their own, whose tokens are added in the first text layers."""
    tower = qwen3_5(outer, text_hidden)
    config = outer.section("vision_config", {"deepstack_visual_indexes": [8, 16, 24]})
    taps, merged = len(config.layer_indices("deepstack_visual_indexes")), tower.hidden * tower.patches_per_token
    return replace(tower, projector=tower.projector * (1 + taps), other_params=tower.other_params + taps * 2 * merged)


def qwen3_5(outer: ModelConfig, text_hidden: int) -> VisionTower:
    defaults = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
    config, names = outer.section("vision_config", _QWEN | defaults), ("linear_fc1", "linear_fc2")
    hidden = config.hidden
    mlp = parts.plain_mlp(hidden, config.size("intermediate_size"), GELU, names, bias=True)
    tower = _qwen_tower(config, hidden, Layer(_qwen_attention(config, hidden), mlp), text_hidden, names)
    other_params = (config.size("num_position_embeddings", 2304) + 2) * hidden
    return replace(tower, embedding=tower.embedding._replace(bias=True), other_params=other_params)


def _qwen_attention(config: ModelConfig, hidden: int) -> Attention:
    heads = config.size("num_heads", most=hidden)
    linears = (Linear("qkv", hidden, 3 * hidden, bias=True), Linear("proj", hidden, hidden, bias=True))
    return Attention(heads, heads, hidden // heads, linears, rotary_dim=hidden // heads)


def _qwen_tower(
    config: ModelConfig, hidden: int, layer: Layer, text_hidden: int, names: tuple[str, str]
) -> VisionTower:
    """A still image is repeated to fill a patch's frames."""
    patches = config.size("spatial_merge_size") ** 2
    return VisionTower(
        hidden=hidden,
        layers=((layer, config.size("depth", most=MAX_LAYERS)),),
        norm="layer",
        embedding=Linear("patch_embed", patch_pixels(config) * config.size("temporal_patch_size"), hidden),
        patches_per_token=patches,
        projector=two_layers(names, hidden * patches, hidden * patches, text_hidden, bias=True),
    )
