"""What a model's weights take, and which of them train."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from steptime.graph.setup import Adapters, PassSetup
from steptime.graph.storage import layer_matrices, weights_in
from steptime.spec.architecture import Architecture, Layer
from steptime.spec.blocks import Attention, Experts, LatentAttention, Linear
from steptime.spec.dtypes import DTYPE_BYTES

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


class Matrices(NamedTuple):
    rows: int
    columns: int
    copies: int


class Weights(NamedTuple):
    outer: Unit
    layers: tuple[Unit, ...]
    weight_bytes: float
    trainable_params: float
    trainable_tensors: int
    #: The mean, where adapters and whole modules train in different formats.
    trainable_size: float
    largest_trainable: float
    #: In the layers.
    trained_matrices: tuple[Matrices, ...]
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
def weigh(architecture: Architecture, setup: PassSetup) -> Weights:
    size, adapters = setup.weight_size, setup.adapters
    trainable_size = DTYPE_BYTES[adapters.dtype] if adapters else size
    layers, norm_tensors = [], architecture.norm_params // architecture.hidden
    matrices: list[Matrices] = []
    modules = 0
    for layer, count in architecture.layers:
        linears, params = list(linear_modules(layer)), architecture.layer_params(layer)
        stored = params * size - _quantization_saving(layer, setup)
        stacks = 3 if isinstance(layer.feed_forward, Experts) else 0
        tensors = sum(1 + linear.bias for linear in linears) + layer.norms * norm_tensors + stacks
        modules += count * (len(linears) + layer.norms + _LAYER_MODULES)
        if adapters:
            adapted = [(linear, rank) for linear, rank in _adapted(layer, adapters) if rank]
            own = [Matrices(rank, side, count) for linear, rank in adapted for side in (linear.inputs, linear.outputs)]
            magnitudes = [linear.outputs for linear, _ in adapted] if adapters.dora else []
            trained = sum(one.rows * one.columns for one in own) + sum(magnitudes)
            layers.append(Unit(count, stored + trained * trainable_size, trained, len(own) + len(magnitudes), tensors))
            modules += count * len(adapted) * _ADAPTER_MODULES
        else:
            own = [Matrices(linear.outputs, linear.inputs, count * copies) for linear, copies in layer.matrices()]
            layers.append(Unit(count, stored, params, tensors, tensors))
        matrices += own
    outer = _outer_unit(architecture, setup)
    units = (outer, *layers)
    trainable_params = sum(unit.copies * unit.trainable_params for unit in units)
    if adapters and outer.trainable_params:
        trainable_size += (size - trainable_size) * outer.trainable_params / trainable_params
    largest = [one.rows * one.columns for one in matrices]
    if outer.trainable_params:
        largest.append(architecture.vocab * architecture.hidden)
    if not adapters:
        largest += [_routed_params(layer) * 2 // 3 for layer, _ in architecture.layers]
    return Weights(
        outer,
        tuple(layers),
        weight_bytes=sum(unit.copies * unit.weight_bytes for unit in units),
        trainable_params=trainable_params,
        trainable_tensors=sum(unit.copies * unit.trainable_tensors for unit in units),
        trainable_size=trainable_size,
        largest_trainable=max(largest, default=0),
        trained_matrices=tuple(matrices),
        modules=modules,
    )


def routed_params(architecture: Architecture) -> int:
    return sum(count * _routed_params(layer) for layer, count in architecture.layers)


def _outer_unit(architecture: Architecture, setup: PassSetup) -> Unit:
    params, size = architecture.outer_params, setup.weight_size
    if not setup.adapters:
        return Unit(1, params * size, trainable_params=params, trainable_tensors=3, tensors=3)
    # peft trains a copy, and keeps the original beside it.
    copies = len(setup.adapters.saved_modules)
    copied = copies * architecture.vocab * architecture.hidden
    return Unit(1, (params + copied) * size, trainable_params=copied, trainable_tensors=copies, tensors=3)


def _quantization_saving(layer: Layer, setup: PassSetup) -> float:
    formats = ((setup.storage.stored(part, linear), linear, copies) for part, linear, copies in layer_matrices(layer))
    return sum(
        copies * linear.inputs * linear.outputs * (setup.weight_size - stored.bytes)
        for stored, linear, copies in formats
        if stored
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
