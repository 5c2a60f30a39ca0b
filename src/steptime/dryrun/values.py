"""Decides which tensors hold values, and supplies stand-ins where the true ones would need the weights.

Token ids, masks and counters are computed, since models branch on them. Weights and activations are not.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steptime.dryrun.shapes import NewTensor, map_tensors
from steptime.dryrun.storages import FakeTensors, state_of

_MAX_FILLED = 2**14
# Enough for a data set of token ids, or a one-hot table of tokens by experts.
_MAX_INTEGERS = 2**25
# Floats that owe nothing to the weights may be a mask, or a table of positions or of chosen experts.
_MAX_FLOATS = 2**19
_MAX_STAND_IN_BYTES = 2**28
# The answers that let a healthy run go on: nothing overflowed, and no token ends the text.
_FALSE_BY_DEFAULT = {"isnan", "isinf", "isposinf", "isneginf", "any", "eq", "isin"}
_CHOOSERS = {"topk", "sort", "argmax", "argmin", "max", "min", "multinomial"}
_CPU = torch.device("cpu")


def is_small(dtype: torch.dtype, elements: int) -> bool:
    return elements <= (_MAX_FLOATS if dtype.is_floating_point or dtype.is_complex else _MAX_INTEGERS)


def stand_in(new: NewTensor, name: str, named: dict[str, Any], fakes: FakeTensors) -> Tensor:
    """A result that was not computed: ones for floats, zeros for counts, and an even spread for chosen indices."""
    size, stride, dtype = new.shape
    chooses = dtype is torch.int64 and name in _CHOOSERS and 0 < new.elements <= _MAX_INTEGERS
    if not chooses and new.elements > _MAX_FILLED:
        return fakes.make(new.shape, new.size_bytes)
    tensor = torch.empty_strided(size, stride, dtype=dtype, device=_CPU)
    if chooses:
        source, dim = named["self"], named.get("dim", None if name.startswith("arg") else -1)
        choices = source.numel() if dim is None or not source.ndim else source.shape[dim]
        # Taking the choices in turn routes as many tokens to each expert.
        tensor.copy_((torch.arange(new.elements, device=_CPU) % choices).view(size))
    elif dtype is torch.bool:
        tensor.fill_(name not in _FALSE_BY_DEFAULT)
    else:
        tensor.fill_(1 if dtype.is_floating_point else 0)
    return tensor


def with_values(value: Any) -> Any:
    """`value` with ones in place of its fake tensors. A mask then selects everything, which bounds a shape."""

    def filled(tensor: Tensor) -> Tensor:
        if not state_of(tensor).is_fake:
            return tensor
        return torch.ones(tensor.shape, dtype=tensor.dtype, device=_CPU)

    return map_tensors(filled, value)


def can_fill(tensors: Sequence[Tensor]) -> bool:
    return sum(tensor.nbytes for tensor in tensors if state_of(tensor).is_fake) <= _MAX_STAND_IN_BYTES


def without_masks(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Indices that select what these do, with each boolean mask as the positions that it selects."""
    plain: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype is not torch.bool:
            plain.append(index)
        elif state_of(index).is_fake:
            plain += [torch.zeros((), dtype=torch.int64, device=_CPU).expand(index.numel())] * index.ndim
        else:
            plain += index.nonzero().unbind(1)
    return plain
