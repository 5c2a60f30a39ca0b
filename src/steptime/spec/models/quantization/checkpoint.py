"""Settles a model's formats from all that its folder says: config.json, a quantiser's own file, and the weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from steptime.spec.architecture import Architecture
from steptime.spec.models.config import ModelConfig
from steptime.spec.models.quantization.apply import quantized, quantized_weights, rescaled
from steptime.spec.models.quantization.headers import StoredWeights
from steptime.spec.models.quantization.scheme import QuantizationScheme, fp8, not_modelled
from steptime.spec.models.quantization.tools import read_scheme

#: Where ModelOpt, AutoGPTQ and early AutoAWQ write their settings, beside config.json.
SIDE_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")

_PLAIN_BYTES = 2
# Beyond this ratio of bytes, the files hold some other model than the config's.
_MISMATCH = 1.25


def with_side_file(config: Mapping[str, Any], name: str, settings: ModelConfig) -> dict[str, Any]:
    """`config` with the file's settings in its quantization_config."""
    given = ModelConfig(config, {}).section("quantization_config").values()
    if name == "hf_quant_config.json":
        own = settings.section("quantization") if "quantization" in settings else settings
        stated = {key: value for key, value in own.values().items() if value is not None}
        return {**config, "quantization_config": {"quant_method": "modelopt"} | given | stated}
    if given:
        return dict(config)
    if "w_bit" in settings:
        awq = {"quant_method": "awq", "bits": settings.get("w_bit"), "group_size": settings.get("q_group_size", 128)}
        return {**config, "quantization_config": settings.values() | awq}
    method = {"quant_method": "gptq"} if name == "quantize_config.json" else {}
    return {**config, "quantization_config": method | settings.values()}


def with_checkpoint_formats(
    architecture: Architecture, config: ModelConfig, stored: StoredWeights | None
) -> Architecture:
    scheme = _scheme(config, stored)
    if stored is None:
        return quantized(architecture, scheme) if scheme else architecture
    if scheme is None:
        return _checked(architecture, stored.plain_params * _PLAIN_BYTES, architecture.params * _PLAIN_BYTES)
    model = quantized(architecture, scheme.with_rule(stored.plain_matrices, None))
    weights = list(quantized_weights(model))
    expected = sum(format.bytes * count for format, count in weights)
    # A quantised LM head can no longer share the embedding's weights.
    untied = model.vocab * model.hidden if model.head_format and model.tied else 0
    plain_bytes = (model.params + untied - sum(count for _, count in weights)) * _PLAIN_BYTES
    file_bytes = stored.packed_bytes + stored.plain_params * _PLAIN_BYTES
    if expected and file_bytes > plain_bytes:
        return _checked(rescaled(model, (file_bytes - plain_bytes) / expected), file_bytes, plain_bytes + expected)
    return _checked(model, file_bytes, plain_bytes + expected)


def _scheme(config: ModelConfig, stored: StoredWeights | None) -> QuantizationScheme | None:
    # compressed-tensors once wrote to compression_config.
    for key in ("quantization_config", "compression_config"):
        if config.get(key):
            return read_scheme(config.section(key, {"expert_dtype": config.get("expert_dtype")}))
    if config.get("quantization"):
        raise not_modelled("MLX's quantization")
    if str(config.get("dtype") or config.get("torch_dtype")).startswith("float8"):
        return QuantizationScheme(fp8())
    if stored is None or stored.packed_bytes < stored.plain_params / 2:
        return None
    if stored.fp8_bytes > 0.9 * stored.packed_bytes:
        return QuantizationScheme(fp8())
    raise not_modelled("The quantisation of its safetensors files, which no quantization_config describes,")


def _checked(architecture: Architecture, file_bytes: float, expected_bytes: float) -> Architecture:
    if 1 / _MISMATCH <= file_bytes / expected_bytes <= _MISMATCH:
        return architecture
    return with_warning(
        architecture,
        f"The safetensors files hold {file_bytes / expected_bytes:.0%} of the bytes that config.json describes;"
        " check that they are the same model.",
    )


def with_warning(architecture: Architecture, warning: str) -> Architecture:
    return replace(architecture, approximations=(*architecture.approximations, warning))
