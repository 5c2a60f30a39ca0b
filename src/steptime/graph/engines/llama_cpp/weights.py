"""A model's GGUF file, summed into the parts that llama.cpp places and reads together."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from steptime.graph.engines.llama_cpp.mixes import planned_tensors
from steptime.ops.ggml import Packing
from steptime.spec.architecture import Architecture
from steptime.spec.errors import SteptimeError
from steptime.spec.gguf_types import TENSOR_TYPES, GgufTensor, names_gguf_file

# The tokenizer in the header. Public files have 23 (Llama 2) to 61 (Llama 3) bytes for each token.
_HEADER_BYTES_PER_TOKEN = 36
# A stated size this many times larger or smaller than the type gives is another model's, or in another unit.
_MOST_SCALE = 2.5


class TensorGroup(NamedTuple):
    params: float = 0
    bytes: float = 0
    #: The weights in each coding but the plain one.
    scaled: float = 0
    nested: float = 0
    codebook: float = 0

    @property
    def packing(self) -> Packing:
        params = self.params or 1
        return Packing(self.bytes / params, self.scaled / params, self.nested / params, self.codebook / params)


def combined(groups: Iterable[TensorGroup]) -> TensorGroup:
    return TensorGroup(*map(sum, zip(*groups, strict=True)))


class LayerTensors(NamedTuple):
    #: What every token passes through.
    dense: TensorGroup
    experts: TensorGroup
    #: Norms, biases and the router.
    other_bytes: float


@dataclass(frozen=True, eq=False)
class GgufWeights:
    """Compared by identity, which makes it a cheap cache key."""

    layers: tuple[LayerTensors, ...]
    #: The tables that tokens are looked up in, which llama.cpp always leaves with the CPU.
    embedding_bytes: float
    head: TensorGroup
    #: The head is the embedding, which the file holds once.
    tied: bool
    tensor_bytes: float
    file_bytes: float


def weights_of(model: str, architecture: Architecture, file_type: str, stated_bytes: int | None) -> GgufWeights:
    if names_gguf_file(model):
        return _of_file(model, architecture)
    return _planned(architecture, file_type, stated_bytes)


@lru_cache(maxsize=64)
def _of_file(model: str, architecture: Architecture) -> GgufWeights:
    """A file that has changed has a new `architecture`, and so is summed again."""
    from steptime.spec.models.gguf.load import load_gguf

    file = load_gguf(model)
    return _summed(file.tensors, architecture.depth, file.file_bytes)


@lru_cache(maxsize=512)
def _planned(model: Architecture, file_type: str, stated_bytes: int | None) -> GgufWeights:
    tensors = planned_tensors(model, file_type)
    if stated_bytes:
        tensors = _scaled_to(stated_bytes, tensors, file_type)
    with_header = sum(tensor.bytes for tensor in tensors) + model.vocab * _HEADER_BYTES_PER_TOKEN
    return _summed(tensors, model.depth, stated_bytes or with_header)


def _scaled_to(stated_bytes: int, tensors: Sequence[GgufTensor], file_type: str) -> list[GgufTensor]:
    """Publishers' files differ from llama-quantize's own mix, in tensors that their size alone does not tell."""
    scale = stated_bytes / sum(tensor.bytes for tensor in tensors)
    if not 1 / _MOST_SCALE < scale < _MOST_SCALE:
        raise SteptimeError(
            f"weights_bytes is {stated_bytes:,}, but this model in {file_type} takes about {stated_bytes / scale:,.0f}"
            " bytes; check the unit and the quantization"
        )
    return [tensor._replace(bytes=tensor.bytes * scale) for tensor in tensors]


def _summed(tensors: Sequence[GgufTensor], depth: int, file_bytes: float) -> GgufWeights:
    parts: dict[tuple[int | None, str], list[TensorGroup]] = defaultdict(list)
    for tensor in tensors:
        parts[tensor.layer, _part_of(tensor)].append(_group(tensor))

    def total(layer: int | None, part: str) -> TensorGroup:
        return combined(parts[layer, part])

    layers = (LayerTensors(total(n, "dense"), total(n, "experts"), total(n, "other").bytes) for n in range(depth))
    tied, size = not parts[None, "output"], sum(tensor.bytes for tensor in tensors)
    embedding_bytes = sum(total(None, part).bytes for part in ("token_embd", "dense", "other"))
    return GgufWeights(
        tuple(layers), embedding_bytes, total(None, "token_embd" if tied else "output"), tied, size, file_bytes
    )


def _part_of(tensor: GgufTensor) -> str:
    if tensor.name in ("token_embd", "output"):
        return tensor.name
    if len(tensor.shape) == 1 or tensor.name.startswith("ffn_gate_inp") or tensor.name.endswith(".bias"):
        return "other"
    return "experts" if tensor.name.endswith("_exps") else "dense"


def _group(tensor: GgufTensor) -> TensorGroup:
    """A type that is newer than our table is taken to cost what a K-quant does."""
    coding = TENSOR_TYPES[tensor.type].coding if tensor.type in TENSOR_TYPES else "nested"
    return TensorGroup(tensor.params, tensor.bytes, **({} if coding == "plain" else {coding: tensor.params}))
