"""Where a family's code in transformers or peft does more than its architecture requires."""

from typing import NamedTuple

from steptime.spec.architecture import Architecture


class Quirks(NamedTuple):
    #: The names that peft maps to the routed experts' stacked weights, as (gate, up, down). all-linear includes them.
    expert_targets: tuple[str, str, str] | None = None
    #: Every expert runs on every token, and the router only weighs the results.
    dense_experts: bool = False
    #: The router multiplies an fp32 copy of its input.
    fp32_router: bool = False
    #: The router has a norm and a scale of its own.
    normed_router: bool = False
    #: Replaces the experts' activation.
    expert_activation: str | None = None
    #: RoPE ends by concatenating, which lays queries out by head, so attention's output must be copied back.
    rope_concatenates: bool = False
    #: Eager attention takes its softmax in the activations' own format, not in fp32.
    narrow_softmax: bool = False


_MIXTRAL = ("w1", "w3", "w2")
_QWEN = ("gate_proj", "up_proj", "down_proj")
_DEEPSEEK = Quirks(expert_targets=_QWEN, fp32_router=True, rope_concatenates=True)
_QUIRKS = {
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK,
    "glm_moe_dsa": _DEEPSEEK,
    "gemma4_text": Quirks(normed_router=True),
    "glm4_moe": _DEEPSEEK,
    "glm4_moe_lite": _DEEPSEEK,
    "ernie4_5_moe": Quirks(expert_targets=_QWEN, fp32_router=True),
    "hunyuan_v1_moe": Quirks(expert_targets=_QWEN),
    "mimo_v2_flash": Quirks(fp32_router=True, narrow_softmax=True),
    "qwen2_moe": Quirks(expert_targets=_QWEN),
    "olmoe": Quirks(expert_targets=_QWEN),
    "gpt2": Quirks(narrow_softmax=True),
    "gpt_oss": Quirks(expert_activation="clamped_silu", narrow_softmax=True),
    "llama4_text": Quirks(dense_experts=True, narrow_softmax=True),
    "minimax_m2": Quirks(expert_targets=_MIXTRAL, rope_concatenates=True),
    "mixtral": Quirks(expert_targets=_MIXTRAL),
    "nemotron_h": Quirks(fp32_router=True),
    "phi3": Quirks(rope_concatenates=True),
    "qwen3_moe": Quirks(expert_targets=_QWEN),
    "qwen3_next": Quirks(expert_targets=_QWEN),
}
_NONE = Quirks()


def quirks_of(architecture: Architecture) -> Quirks:
    return _QUIRKS.get(architecture.family, _NONE)
