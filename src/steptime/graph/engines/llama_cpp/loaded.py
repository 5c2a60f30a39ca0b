"""A model as llama.cpp loads it: which layers and experts go to which GPU, and which stay with the CPU."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from steptime.graph.engines.llama_cpp.mixes import layers_in_order
from steptime.graph.engines.llama_cpp.settings import LoadSettings
from steptime.graph.engines.llama_cpp.weights import GgufWeights, LayerTensors, TensorGroup, combined
from steptime.graph.replica import Replica
from steptime.graph.setup import FUSED_DECODER, PassSetup
from steptime.spec.architecture import Architecture, Layer
from steptime.spec.blocks import Attention
from steptime.spec.device import Device

KERNELS = FUSED_DECODER._replace(joins_projections=False, separate_bias=True, attention="flash2", cache="contiguous")
# Activations are fp32 between kernels. `memory.py` rescales the cache for its own type.
SETUP = PassSetup(KERNELS, dtype="fp32", matmul="fp32", weight_dtype="fp32", kv_dtype="fp16")
# It ignores the sliding window of a family whose name starts so, and caches every token (its src/models/).
_NEVER_SLIDING = ("mistral", "ministral", "mixtral", "phi", "qwen", "smollm3", "starcoder2")


class PlacedLayer(NamedTuple):
    layer: Layer
    weights: LayerTensors
    #: None for the CPU.
    gpu: int | None
    experts_on_gpu: bool


class LayerGroup(NamedTuple):
    """Equal layers in equal places, with the weights of them all."""

    layer: Layer
    layers: int
    on_gpu: bool
    experts_on_gpu: bool
    dense: TensorGroup
    experts: TensorGroup


@dataclass(frozen=True, eq=False, kw_only=True)
class LoadedModel(Replica):
    """Unlike other replicas it is the whole model, since GPUs share it by layers."""

    settings: LoadSettings
    weights: GgufWeights

    @property
    def fastest_matmul(self) -> str:
        return "fp16" if self.device.supports("fp16") else "fp32"

    @property
    def cpu_layers(self) -> int:
        return self.model.depth - max(self.settings.gpu_layers - 1, 0)

    @property
    def head_gpu(self) -> int | None:
        return self._gpu_of(self.model.depth) if self.settings.gpu_layers else None

    @cached_property
    def placed(self) -> list[PlacedLayer]:
        first_with_experts = self.cpu_layers + self.settings.cpu_experts
        pairs = zip(layers_in_order(self.model), self.weights.layers, strict=True)
        return [
            PlacedLayer(layer, weights, self._gpu_of(number), experts_on_gpu=number >= first_with_experts)
            for number, (layer, weights) in enumerate(pairs)
        ]

    @cached_property
    def groups(self) -> list[LayerGroup]:
        members: dict[tuple[int, bool, bool], list[PlacedLayer]] = defaultdict(list)
        for one in self.placed:
            members[id(one.layer), one.gpu is not None, one.experts_on_gpu].append(one)
        return [
            LayerGroup(
                equal[0].layer,
                len(equal),
                on_gpu,
                experts_on_gpu,
                dense=combined(one.weights.dense for one in equal),
                experts=combined(one.weights.experts for one in equal),
            )
            for (_, on_gpu, experts_on_gpu), equal in members.items()
        ]

    @property
    def gpus_in_use(self) -> int:
        return min(self.settings.gpus, self.settings.gpu_layers)

    @property
    def is_pipelined(self) -> bool:
        """GPUs work on successive ubatches at once, but only if the CPU holds no layer and no experts."""
        return self.gpus_in_use > 1 and not (self.cpu_layers or self.settings.cpu_experts)

    def _gpu_of(self, layer: int) -> int | None:
        """Equal GPUs get equal runs of layers, of which the output layer is the last (llama-model.cpp)."""
        place = layer - self.cpu_layers
        return place * self.settings.gpus // self.settings.gpu_layers if place >= 0 else None


@lru_cache(maxsize=1024)
def load_model(model: Architecture, device: Device, settings: LoadSettings, weights: GgufWeights) -> LoadedModel:
    return LoadedModel(model, _as_run(model), device, SETUP, weights.tensor_bytes, settings=settings, weights=weights)


@lru_cache(maxsize=256)
def _as_run(model: Architecture) -> Architecture:
    if not model.family.startswith(_NEVER_SLIDING):
        return model
    return replace(model, layers=tuple((_without_window(layer), count) for layer, count in model.layers))


def _without_window(layer: Layer) -> Layer:
    return replace(layer, mixer=replace(layer.mixer, window=None)) if isinstance(layer.mixer, Attention) else layer
