"""What a model's weights take, and which of them train."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from steptime.graph.quirks import quirks_of
from steptime.graph.setup import Adapters, PassSetup
from steptime.graph.storage import weights_in
from steptime.spec.architecture import Architecture, Layer
from steptime.spec.blocks import Attention, Experts, LatentAttention, Linear
from steptime.spec.dtypes import DTYPE_BYTES
from steptime.spec.errors import SteptimeError, suggest

# Beside its linear layers and norms, a layer has itself, two blocks and an activation. peft wraps each adapted weight.
_LAYER_MODULES, _ADAPTER_MODULES = 4, 10


class Unit(NamedTuple):
    """`copies` equal groups of weights that FSDP gathers as one: a layer, or all that is outside the layers."""

    copies: int
    weight_bytes: float
    trainable_params: float
    trainable_tensors: int
    #: Of the base model, whether they train or not.
    tensors: int


class Weights(NamedTuple):
    outer: Unit
    layers: tuple[Unit, ...]
    weight_bytes: float
    trainable_params: float
    trainable_tensors: int
    trainable_size: float
    largest_trainable: float
    #: Routed experts' parameters that are counted as quantised.
    quantized_expert_params: float
    #: About how many nn.Modules make up the model.
    modules: int
    #: Bytes in a gradient, where the engine keeps them wider than the weights.
    gradient_size: float | None = None

    @property
    def gradient_bytes(self) -> float:
        return self.trainable_params * (self.gradient_size or self.trainable_size)


def linear_modules(layer: Layer) -> Iterator[Linear]:
    """The layer's nn.Linear modules, which peft can adapt and bitsandbytes can quantise."""
    for block in (layer.mixer, layer.feed_forward, layer.extras):
        if isinstance(block, Experts):
            yield from block.shared.linears if block.shared else ()
            yield from (block.router,) * block.linear_router
        if block:
            yield from block.linears
        if isinstance(block, Attention | LatentAttention) and block.indexer:
            yield from block.indexer.linears


@lru_cache(maxsize=256)
def adapters_of(architecture: Architecture, lora_targets: str, rank: int, dropout: bool, dtype: str) -> Adapters:
    known = {linear.name for layer, _ in architecture.layers for linear in linear_modules(layer)}
    experts = quirks_of(architecture).expert_targets
    known.update((*experts, "gate") if experts else ())
    targets = known if lora_targets == "all-linear" else {name.strip() for name in lora_targets.split("+")}
    for name in sorted(targets - known):
        raise SteptimeError(
            f"lora_targets names {name!r}, which is not a linear layer in {architecture.family}'s blocks."
            f"{suggest(name, known)} Choose from {'+'.join(sorted(known))}, or all-linear"
        )
    # The experts' gate and up projections are one weight, which takes both their ranks.
    gate, up, down = (name in targets for name in experts or ("", "", ""))
    return Adapters(rank, frozenset(targets), dropout, dtype, (rank * (gate + up), rank * down), "gate" in targets)


@lru_cache(maxsize=256)
def weigh(architecture: Architecture, setup: PassSetup) -> Weights:
    size, adapters, quantized = setup.weight_size, setup.adapters, setup.storage.format
    trainable_size = DTYPE_BYTES[adapters.dtype] if adapters else size
    layers, expert_params, norm_tensors = [], 0, architecture.norm_params // architecture.hidden
    largest, modules = 0 if adapters else architecture.vocab * architecture.hidden, 0
    for layer, count in architecture.layers:
        linears, params = list(linear_modules(layer)), architecture.layer_params(layer)
        routed = _routed_params(layer)
        stored = params * size
        if quantized:
            stored += (weights_in(linears) + routed) * (DTYPE_BYTES[quantized] - size)
            expert_params += count * routed
        tensors = sum(1 + linear.bias for linear in linears) + layer.norms * norm_tensors + 3 * bool(routed)
        modules += count * (len(linears) + layer.norms + _LAYER_MODULES)
        if adapters:
            adapted = _adapted(layer, adapters)
            sizes = [rank * side for linear, rank in adapted if rank for side in (linear.inputs, linear.outputs)]
            layers.append(Unit(count, stored + sum(sizes) * trainable_size, sum(sizes), len(sizes), tensors))
            modules += count * len(sizes) // 2 * _ADAPTER_MODULES
        else:
            sizes = [*(linear.params for linear in linears), routed * 2 // 3]
            layers.append(Unit(count, stored, params, tensors, tensors))
        largest = max([largest, *sizes])
    outer = Unit(1, architecture.outer_params * size, trainable_params=0, trainable_tensors=0, tensors=3)
    if not adapters:
        outer = outer._replace(trainable_params=architecture.outer_params, trainable_tensors=outer.tensors)
    units = (outer, *layers)
    return Weights(
        outer,
        tuple(layers),
        weight_bytes=sum(unit.copies * unit.weight_bytes for unit in units),
        trainable_params=sum(unit.copies * unit.trainable_params for unit in units),
        trainable_tensors=sum(unit.copies * unit.trainable_tensors for unit in units),
        trainable_size=trainable_size,
        largest_trainable=largest,
        quantized_expert_params=expert_params,
        modules=modules,
    )


def _adapted(layer: Layer, adapters: Adapters) -> Iterator[tuple[Linear, int]]:
    """Each weight that has an adapter, with its rank; a stack of experts counts with the sum of its ranks."""
    yield from ((linear, adapters.rank) for linear in linear_modules(layer) if linear.name in adapters.targets)
    if isinstance(block := layer.feed_forward, Experts):
        yield from zip(block.expert.linears, (block.count * rank for rank in adapters.expert_ranks), strict=True)
        yield block.router, adapters.rank * adapters.routers


def _routed_params(layer: Layer) -> int:
    block = layer.feed_forward
    if not isinstance(block, Experts):
        return 0
    return block.count * weights_in(block.expert.linears)
