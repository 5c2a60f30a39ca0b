"""Reads the headers of a folder's safetensors files, which say what is quantised and how many bytes it takes."""

import json
import re
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import NamedTuple

from steptime.spec.errors import SteptimeError

# safetensors' own limit.
MAX_HEADER_BYTES = 100_000_000

_FLOATS = ("F16", "BF16", "F32", "F64")
_NOT_WEIGHTS = ("I64", "BOOL")
_OTHER_MODELS = re.compile(r"(?:^|\.)(?:mtp|visual|vision_\w+|audio_tower|embed_vision|embed_audio|m\w+_projector)\.")
_LAYER = re.compile(r"layers\.(\d{1,9})\.")
# A quantised weight's scales and zero points are named after it, or stand beside it in its module.
_TENSOR = re.compile(r"\.weight(?![a-z]).*|\.[^.]*$")


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int


class StoredWeights(NamedTuple):
    """The language model's tensors, without towers and layers for multi-token prediction."""

    #: Of the modules that hold anything but 16- or 32-bit floats.
    packed_bytes: int
    #: The part of `packed_bytes` that is in 8-bit floats.
    fp8_bytes: int
    #: In all other modules. An engine casts these to its own precision.
    plain_params: int
    #: The matrices among those.
    plain_matrices: tuple[str, ...]


def read_tensors(folder: Path) -> list[Tensor]:
    """Of the files that transformers would load. Empty if there are none, or if a download has left some out."""
    index = folder / "model.safetensors.index.json"
    try:
        listed = json.loads(index.read_bytes())["weight_map"].values() if index.is_file() else _unindexed(folder)
        files = [folder / Path(name).name for name in sorted(set(listed))]
        return [tensor for file in files for tensor in _read_header(file)] if all(map(Path.is_file, files)) else []
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise SteptimeError("its safetensors headers cannot be read") from None


def _unindexed(folder: Path) -> list[str]:
    shards = [path.name for path in folder.glob("model-*-of-*.safetensors")]
    is_whole = shards and all(
        int(name.removesuffix(".safetensors").rpartition("-")[2]) == len(shards) for name in shards
    )
    return shards if is_whole else ["model.safetensors"]


def _read_header(path: Path) -> Iterator[Tensor]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > MAX_HEADER_BYTES:
            raise ValueError(length)
        header = json.loads(file.read(length))
    for name, entry in header.items():
        if name != "__metadata__":
            start, end = entry["data_offsets"]
            yield Tensor(name, str(entry["dtype"]), tuple(map(int, entry["shape"])), int(end - start))


def stored_weights(tensors: list[Tensor], depth: int, *, tied: bool) -> StoredWeights:
    own = [tensor for tensor in tensors if _is_loaded(tensor, depth)]
    packed_modules = {_module(tensor) for tensor in own if tensor.dtype not in _FLOATS}
    packed = [tensor for tensor in own if _module(tensor) in packed_modules]
    plain = [one for one in own if _module(one) not in packed_modules and not (tied and "lm_head" in one.name)]
    return StoredWeights(
        packed_bytes=sum(tensor.bytes for tensor in packed),
        fp8_bytes=sum(tensor.bytes for tensor in packed if tensor.dtype.startswith("F8")),
        plain_params=sum(prod(tensor.shape) for tensor in plain),
        plain_matrices=tuple(tensor.name.removesuffix(".weight") for tensor in plain if len(tensor.shape) > 1),
    )


def _is_loaded(tensor: Tensor, depth: int) -> bool:
    layer = _LAYER.search(tensor.name)
    is_past_the_end = layer is not None and int(layer[1]) >= depth
    return tensor.dtype not in _NOT_WEIGHTS and not is_past_the_end and not _OTHER_MODELS.search(tensor.name)


def _module(tensor: Tensor) -> str:
    return _TENSOR.sub("", tensor.name, count=1)
