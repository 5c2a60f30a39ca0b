"""Each model_type that joins a language model to a vision tower."""

from collections.abc import Callable
from typing import NamedTuple

from steptime.spec.architecture import VisionTower
from steptime.spec.models.config import ModelConfig
from steptime.spec.models.towers import gemma, others, qwen


class Multimodal(NamedTuple):
    #: The model_type under text_config, if that names none.
    text_type: str
    #: Takes the outer config and the language model's width. None where the tower is not modelled.
    tower: Callable[[ModelConfig, int], VisionTower] | None
    tied: bool = False
    #: Some published configs have no text_config, and keep its keys at the top.
    may_be_flat: bool = False


MULTIMODAL = {
    "gemma3": Multimodal("gemma3_text", gemma.gemma3, tied=True),
    "gemma4": Multimodal("gemma4_text", gemma.gemma4, tied=True),
    "gemma4_unified": Multimodal("gemma4_unified_text", gemma.gemma4_unified, tied=True),
    # As with mistral3, the published configs say so when they are tied.
    "internvl": Multimodal("qwen2", others.internvl),
    "kimi_k25": Multimodal("deepseek_v3", others.kimi),
    "kimi_k3": Multimodal("kimi_k3_text", others.kimi),
    "minimax_m3_vl": Multimodal("minimax_m3_vl_text", None),
    "step3p7": Multimodal("step3p5", None, may_be_flat=True),
    "llama4": Multimodal("llama4_text", others.llama4),
    "llava": Multimodal("llama", others.llava),
    # Mistral Small 3.1 gives no tie_word_embeddings and is not tied; Ministral 3 3B gives it under text_config.
    "mistral3": Multimodal("mistral", others.mistral3),
    "qwen2_vl": Multimodal("qwen2_vl_text", qwen.qwen2_vl, may_be_flat=True),
    "qwen2_5_vl": Multimodal("qwen2_5_vl_text", qwen.qwen2_5_vl, may_be_flat=True),
    "qwen3_5": Multimodal("qwen3_5_text", qwen.qwen3_5),
    "qwen3_5_moe": Multimodal("qwen3_5_moe_text", qwen.qwen3_5),
    "qwen3_vl": Multimodal("qwen3_vl_text", qwen.qwen3_vl),
    "qwen3_vl_moe": Multimodal("qwen3_vl_moe_text", qwen.qwen3_vl),
}
