"""The models that steptime knows, and what it reads from any other."""

from dataclasses import dataclass

from steptime.graph.cache import request_cache
from steptime.graph.setup import FUSED_DECODER, PassSetup
from steptime.graph.storage import requested_storage
from steptime.spec.models.catalogue import catalogue_names
from steptime.spec.models.families.registry import RENAMED, all_families
from steptime.spec.models.load import hub_id_of, load_architecture
from steptime.spec.models.multimodal import MULTIMODAL

_SERVED_IN_BF16 = PassSetup(FUSED_DECODER._replace(cache="paged"), "bf16", "bf16", "bf16")


@dataclass(frozen=True)
class ModelSummary:
    name: str
    #: transformers' model_type of the language model.
    family: str
    #: Tied weights once.
    params: int
    #: Those that one token passes through, with the embeddings.
    active_params: int
    layers: int
    hidden: int
    vocab: int
    context: int | None
    #: The checkpoint's weight format, if it is quantised.
    quantization: str | None
    #: In a 16-bit server cache, over all layers, while the token is inside every sliding window.
    kv_bytes_per_token: int
    #: Recurrent state for each request.
    state_bytes: int
    hub_id: str | None
    #: Of the vision tower and its projector, with any audio encoder.
    vision_params: int = 0
    #: The language model as its checkpoint stores it, with unquantised weights in 16 bits.
    weight_bytes: int = 0
    #: The KV cache format that the checkpoint asks for.
    kv_dtype: str | None = None


def models(*names: str) -> list[ModelSummary]:
    """The whole catalogue, or the given catalogue names, config files, folders and Hugging Face ids."""
    return [_summarise(name) for name in names or catalogue_names()]


def model_families() -> list[str]:
    """Every model_type that a config may have."""
    return sorted({*all_families(), *MULTIMODAL, *RENAMED})


def _summarise(name: str) -> ModelSummary:
    model = load_architecture(name)
    cache = request_cache(model, _SERVED_IN_BF16)
    return ModelSummary(
        name=name,
        family=model.family,
        params=model.params,
        active_params=model.active_params,
        layers=model.depth,
        hidden=model.hidden,
        vocab=model.vocab,
        context=model.context,
        quantization=model.quantization,
        kv_bytes_per_token=round(cache.bytes_at(1) - cache.state_bytes),
        state_bytes=round(cache.state_bytes),
        hub_id=hub_id_of(name),
        vision_params=model.vision.params if model.vision else 0,
        weight_bytes=round(requested_storage(model, None).weight_bytes(model, _SERVED_IN_BF16.size)),
        kv_dtype=model.kv_format,
    )
