"""A model_type: its builder, with the defaults that transformers gives its omitted keys.

A default that is false, zero or null is left out, and so is one that only its builder needs.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from steptime.spec.architecture import Architecture
from steptime.spec.models.config import ModelConfig


class Family(NamedTuple):
    build: Callable[[ModelConfig], Architecture]
    defaults: Mapping[str, Any]
    #: Other spellings of a key, and the key that they stand for.
    aliases: Mapping[str, str] = {}


def shape(
    vocab: int, hidden: int, mlp: int | None, layers: int, heads: int, kv_heads: int | None, positions: int, **more: Any
) -> dict[str, Any]:
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": positions,
        "hidden_act": "silu",
    } | more


def routing(count_key: str, count: int, active: int | None, width: int | None = None) -> dict[str, Any]:
    return {count_key: count, "num_experts_per_tok": active, "moe_intermediate_size": width}


LLAMA = shape(32000, 4096, 11008, 32, 32, None, 2048)
MISTRAL = shape(32000, 4096, 14336, 32, 32, 8, 131072)
LOCAL_EXPERTS = {"num_experts": "num_local_experts"}
QWEN_EXPERTS = {"num_local_experts": "num_experts"}
ROUTED_EXPERTS = {"num_experts": "n_routed_experts", "num_local_experts": "n_routed_experts"}
