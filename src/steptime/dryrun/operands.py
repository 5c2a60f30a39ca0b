"""The tensors of one call of a torch operator."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from torch import Tensor


class Operands(NamedTuple):
    #: Every argument, by its name in the operator's schema.
    named: dict[str, Any]
    inputs: Sequence[Tensor]
    #: New tensors, and those changed in place.
    outputs: Sequence[Tensor]
    in_place: bool


def tensor_bytes(tensors: Sequence[Tensor]) -> float:
    """A broadcast dimension is read once."""
    return float(
        sum(
            tensor.itemsize * prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
            for tensor in tensors
        )
    )
