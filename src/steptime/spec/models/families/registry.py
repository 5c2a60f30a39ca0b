"""Each model_type that is modelled."""

from collections.abc import Iterator
from importlib import import_module

from steptime.spec.models.families.family import Family

# Each has a `FAMILIES`. They load in turn until one has the model, so the commonest come first.
_MODULES = (
    *("dense", "moe", "gemma", "deepseek", "gated_delta", "llama_variants", "moe_variants", "glm"),
    *("local_moe", "deepseek_v4", "kimi_linear", "nemotron", "granite", "lfm2"),
)

#: A model_type that is built with another's classes.
RENAMED = {"kimi_k2": "deepseek_v3", "mimo": "qwen2", "deepseek_ref": "deepseek_v4", "minimax_m3": "minimax_m3_vl_text"}
#: Built only by code in the model's own repository, so these are predicted but cannot be measured.
NOT_IN_TRANSFORMERS = frozenset({"nemotron-nas", "kimi_k3_text"})
#: Text models that AutoModelForCausalLM does not build, and the family with the same layers that is measured instead.
MEASURED_AS = {
    "mistral4": "deepseek_v3",
    "qwen2_vl_text": "qwen2",
    "qwen2_5_vl_text": "qwen2",
    "qwen3_vl_text": "qwen3",
    "qwen3_vl_moe_text": "qwen3_moe",
}


def family_of(model_type: str) -> Family | None:
    return next((families[model_type] for families in _tables() if model_type in families), None)


def all_families() -> dict[str, Family]:
    return {model_type: family for families in _tables() for model_type, family in families.items()}


def _tables() -> Iterator[dict[str, Family]]:
    return (import_module(f"{__package__}.{module}").FAMILIES for module in _MODULES)
