"""Each model_type that is modelled."""

from steptime.spec.models.families import (
    deepseek,
    deepseek_v4,
    dense,
    gated_delta,
    gemma,
    glm,
    granite,
    kimi_linear,
    lfm2,
    llama_variants,
    local_moe,
    moe,
    moe_variants,
    nemotron,
)

_MODULES = (
    *(dense, llama_variants, gemma, glm),
    *(moe, moe_variants, local_moe, deepseek, deepseek_v4),
    *(gated_delta, kimi_linear, nemotron, granite, lfm2),
)
FAMILIES = {model_type: family for module in _MODULES for model_type, family in module.FAMILIES.items()}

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
