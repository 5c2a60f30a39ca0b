"""A vision tower: a stack of ordinary layers over an image's patches, and the projector to the language model."""

from dataclasses import replace
from functools import lru_cache
from math import ceil
from typing import NamedTuple

from steptime.graph.batch import Batch
from steptime.graph.blocks.layer import trace_layer
from steptime.graph.blocks.linear import trace_linears
from steptime.graph.blocks.norm import trace_norm
from steptime.graph.blocks.pointwise import trace_activation
from steptime.graph.flops import matmul_params
from steptime.graph.launches import Launches, Program
from steptime.graph.setup import PassSetup
from steptime.graph.storage import weights_in
from steptime.graph.tape import Tape
from steptime.spec.architecture import Architecture, Layer, VisionTower
from steptime.spec.blocks import Attention


class Images(NamedTuple):
    """In one pass. An image that is cut into tiles counts once for each."""

    number: int
    tokens_each: int


class _Stretch(NamedTuple):
    tape: Tape
    forward: Program
    backward: Program
    #: Rows for each of an image's tokens.
    rows_per_token: int
    #: Attention stays within windows of this many patches, each of which is then a sequence.
    window: int | None = None

    def batch(self, images: Images) -> Batch:
        rows = images.tokens_each * self.rows_per_token
        length = min(rows, self.window or rows)
        return Batch.of(images.number * ceil(rows / length), length)


class TowerPass(NamedTuple):
    layers: list[_Stretch]
    #: The patch embedding with the final norm, and the projector.
    ends: list[_Stretch]

    def forward(self, images: Images) -> Launches:
        return sum((one.forward.over(one.batch(images)) for one in self.layers + self.ends), Launches.of([]))

    def backward(self, images: Images) -> Launches:
        return sum((one.backward.over(one.batch(images)) for one in self.layers + self.ends), Launches.of([]))

    def saved_bytes(self, images: Images, residual_bytes: float | None = None) -> float:
        """With `residual_bytes`, the size of a patch between layers, each layer is checkpointed and saves only that."""
        total = sum(one.tape.footprint.saved.at(one.batch(images)) for one in self.ends)
        for one in self.layers:
            batch = one.batch(images)
            saved = batch.tokens * residual_bytes if residual_bytes else one.tape.footprint.saved.at(batch)
            total += one.tape.layers * saved
        return total


@lru_cache(maxsize=256)
def as_model(tower: VisionTower) -> Architecture:
    """The tower as a model with no vocabulary, so that its layers are traced and weighed as any others are."""
    model = Architecture("vision", tower.hidden, vocab=0, layers=tower.layers, tied=True, context=None, norm=tower.norm)
    return replace(model, other_params=tower.params - model.params)


@lru_cache(maxsize=256)
def tower_pass(tower: VisionTower, setup: PassSetup) -> TowerPass:
    layers = []
    for layer, count in tower.layers:
        attention = _attention_of(layer)
        unmasked = replace(layer, mixer=replace(attention, window=None, bidirectional=True))
        tape = trace_layer(as_model(tower), unmasked, count, setup)
        layers.append(_stretch(tape, tower.patches_per_token, attention.window))
    embedding, projector = Tape(setup), Tape(setup)
    trace_linears(embedding, (tower.embedding,), "head", embedding.weight_size)
    trace_norm(embedding, tower.norm, 1, tower.hidden, embedding.weight_size)
    for linear, following in zip(tower.projector, (*tower.projector[1:], None), strict=True):
        size = trace_linears(projector, (linear,), "head", projector.size)
        if following and following.inputs == linear.outputs:
            trace_activation(projector, "gelu", linear.outputs, size, gated=False, halves=False)
    return TowerPass(layers, [_stretch(embedding, tower.patches_per_token), _stretch(projector, 1)])


def tower_flops(tower: VisionTower, images: Images) -> float:
    """Of the forward pass, counted as `flops.py` counts a language model's."""
    patches = images.tokens_each * tower.patches_per_token
    total = 2 * patches * (matmul_params(as_model(tower)) + weights_in([tower.embedding]))
    for layer, count in tower.layers:
        attention = _attention_of(layer)
        total += count * 4 * attention.heads * attention.head_dim * patches * min(patches, attention.window or patches)
    return images.number * (total + 2 * images.tokens_each * weights_in(tower.projector))


def _stretch(tape: Tape, rows_per_token: int, window: int | None = None) -> _Stretch:
    return _Stretch(tape, Program(tape.forward.records), Program(tape.backward.records), rows_per_token, window)


def _attention_of(layer: Layer) -> Attention:
    assert isinstance(layer.mixer, Attention)
    return layer.mixer
