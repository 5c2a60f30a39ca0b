"""From the contents of a config.json to an `Architecture`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from steptime.spec.architecture import Architecture
from steptime.spec.errors import SteptimeError
from steptime.spec.models.config import ModelConfig, NotModelledError
from steptime.spec.models.families.registry import NOT_IN_TRANSFORMERS, RENAMED, family_of
from steptime.spec.models.multimodal import MULTIMODAL, Multimodal
from steptime.spec.models.quantization.checkpoint import with_checkpoint_formats, with_warning
from steptime.spec.models.quantization.headers import Tensor, stored_weights

_ENCODERS = frozenset({"albert", "bert", "deberta", "deberta-v2", "distilbert", "modernbert", "roberta", "xlm-roberta"})
_DECODER_CLASSES = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
# What a multimodal config settles for its language model.
_OUTER_KEYS = ("tie_word_embeddings", "quantization_config", "compression_config", "quantization")
_SHAPED_BY_LAYER = ("gemma4_text", "gemma4_unified_text", "step3p5")


def architecture_from_config(config: Mapping[str, Any], tensors: list[Tensor] | None = None) -> Architecture:
    """The model that `config` describes, with its checkpoint's `tensors` if they are at hand.

    Whatever is not modelled is refused by name.
    """
    text = text_config(config)
    family = family_of(text["model_type"])
    assert family
    given = text | {key: text[alias] for alias, key in family.aliases.items() if alias in text}
    values = ModelConfig(given, family.defaults)
    if config.get("text_config") is None:
        _require_width_and_depth(given)
    if text["model_type"] not in _SHAPED_BY_LAYER:
        values.refuse("per_layer_config", "A different shape for each layer")
    architecture = _with_tower(family.build(values), ModelConfig(config, {}))
    stored = stored_weights(tensors, architecture.depth, tied=architecture.tied) if tensors else None
    return with_checkpoint_formats(architecture, values, stored)


def _with_tower(architecture: Architecture, config: ModelConfig) -> Architecture:
    outer = MULTIMODAL.get(config.get("model_type"))
    if not outer or config.get("vision_config") is None:
        return architecture
    if not outer.tower:
        return with_warning(architecture, "This model's vision tower is not modelled, and its weights are left out.")
    try:
        return replace(architecture, vision=outer.tower(config, architecture.hidden))
    except SteptimeError as error:
        raise SteptimeError(f"in the vision tower, {error}") from None


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's own config, under the model_type that transformers builds it by."""
    if not isinstance(config, Mapping) or not isinstance(config.get("model_type"), str):
        raise SteptimeError("this is not a model's config: it names no model_type; give a transformers config.json")
    text = dict(config)
    if outer := MULTIMODAL.get(config["model_type"]):
        text = {"model_type": outer.text_type, "tie_word_embeddings": outer.tied} | _nested(config, outer)
        text |= {key: config[key] for key in _OUTER_KEYS if config.get(key) is not None}
        if outer.text_type in NOT_IN_TRANSFORMERS or text["model_type"] == config["model_type"]:
            text["model_type"] = outer.text_type
    model_type = str(text["model_type"])
    text["model_type"] = RENAMED.get(model_type, model_type)
    if not family_of(text["model_type"]):
        raise _unknown_family(model_type, config)
    _require_causal_head(config)
    return text


def _nested(config: Mapping[str, Any], outer: Multimodal) -> dict[str, Any]:
    nested = config.get("text_config")
    if nested is None and outer.may_be_flat:
        return {key: value for key, value in config.items() if key not in ("text_config", "vision_config")}
    if not isinstance(nested, dict):
        raise ModelConfig(config, {}).fault("text_config", "an object that describes the language model")
    return nested


def _unknown_family(model_type: str, config: Mapping[str, Any]) -> SteptimeError:
    if config.get("is_encoder_decoder") or model_type in _ENCODERS:
        return SteptimeError(f"model_type {model_type!r} has an encoder; only decoder-only models are modelled")
    return NotModelledError(
        f"model_type {model_type!r} is not modelled; `steptime models --families` lists those that are"
    )


def _require_causal_head(config: Mapping[str, Any]) -> None:
    """A classifier or an embedding model has no LM head, which is often a step's largest tensor."""
    classes = config.get("architectures")
    if isinstance(classes, list) and classes and not any(str(name).endswith(_DECODER_CLASSES) for name in classes):
        raise SteptimeError(f"{classes[0]!r} is not modelled, only models with an LM head; give its base model")
    if config.get("is_causal") is False:
        raise SteptimeError("bidirectional attention (is_causal) is not modelled; give a causal language model")


def _require_width_and_depth(given: Mapping[str, Any]) -> None:
    """transformers saves both always, except under text_config. A default would answer for some other model."""
    depth_keys = ("num_hidden_layers", "layers_block_type", "hybrid_override_pattern")
    for keys in (("hidden_size",), depth_keys):
        if not any(key in given for key in keys):
            raise SteptimeError(f"{keys[0]} is missing; give the model's whole config.json")
