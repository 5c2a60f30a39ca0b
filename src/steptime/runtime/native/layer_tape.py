"""Runs a short prefill's layers in one C call. Launching their kernels from Python would add a third to its time.

Layers make the same calls on different tensors, so the first is recorded, and its tape is repeated at their addresses.
"""

from itertools import groupby

from torch import Tensor

from steptime.runtime.cpp.library import CallTape
from steptime.runtime.native.decoder import CachedLayer, LayerForward, one_by_one
from steptime.runtime.native.weights import LinearWeights

#: A tape holds all of a layer's temporaries at once. Above this many tokens, that costs more than launches do.
TAPED_TOKENS = 256


def repeat_first_layer(forward: LayerForward, layers: list[CachedLayer], x: Tensor) -> Tensor:
    """Overwrites `x`. The window is a number on the tape, so a layer with another window is recorded afresh."""
    for _, (first, *others) in groupby(layers, lambda layer: layer.weights.window):
        tape = CallTape()
        with tape.record():
            y = forward(first, x)
        if tape.missed:
            x = one_by_one(forward, others, y)
            continue
        recorded, moves = _addresses(first, x, y), []
        for layer in others:
            # Each layer reads the output of the one before it, and writes over that one's input.
            x, y = y, x
            moves.append(dict(zip(recorded, _addresses(layer, x, y), strict=True)))
        tape.replay_moved(moves)
        x = y
    return x


def _addresses(layer: CachedLayer, x: Tensor, y: Tensor) -> list[int]:
    parts: list[object] = [x, y, layer.keys, layer.values]
    for part in layer.weights:
        parts += part if isinstance(part, LinearWeights) else [part]
    return [part.data_ptr() for part in parts if isinstance(part, Tensor)]
