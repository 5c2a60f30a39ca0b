"""A GGUF file's metadata and its list of tensors, through the `gguf` package."""

import re
import struct
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField

from steptime.spec.errors import SteptimeError
from steptime.spec.gguf_types import GgufTensor

# Real files have under a hundred keys, a few thousand tensors and a few hundred thousand tokens.
_MOST_KEYS, _MOST_TENSORS, _MOST_ITEMS = 10**4, 10**5, 10**7
# Longer arrays are the tokenizer's, and shorter ones have an item for each layer.
_LONGEST_READ_ARRAY = 1024
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.IGNORECASE)
_TENSOR_NAME = re.compile(r"(?:blk\.(\d{1,6})\.)?(.*?)(?:\.weight)?", re.DOTALL)


class GgufHeader(NamedTuple):
    fields: dict[str, Any]
    tensors: tuple[GgufTensor, ...]
    file_bytes: int


def shards_of(path: Path) -> list[Path]:
    """All the files of a split model, given any one of them."""
    found = _SHARD.fullmatch(path.name)
    if not found or not int(found[2]):
        return [path]
    return [
        path.with_name(f"{found[1]}-{number:05}-of-{found[2]}{path.suffix}") for number in range(1, int(found[2]) + 1)
    ]


def read_header(shards: list[Path]) -> GgufHeader:
    """The first shard holds the metadata, and each lists its own tensors."""
    headers = [_read_shard(path) for path in shards]
    if headers[0].fields.get("split.count", 1) not in (0, len(shards)):
        raise SteptimeError(
            "this is one part of a split model; keep the parts' names, which end in -00001-of-0000N.gguf"
        )
    tensors = tuple(tensor for header in headers for tensor in header.tensors)
    return GgufHeader(headers[0].fields, tensors, sum(header.file_bytes for header in headers))


def _read_shard(path: Path) -> GgufHeader:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise SteptimeError("not a GGUF file, which begins with the letters GGUF; download it again")
    try:
        reader = _HeaderReader(path)
        fields = {name: field.contents() for name, field in reader.fields.items() if field.data}
    except (ValueError, IndexError, KeyError, OverflowError, RecursionError, struct.error) as error:
        cause = "it ends early" if isinstance(error, IndexError | struct.error) else str(error)
        raise SteptimeError(f"its GGUF header is damaged ({cause}); download it again") from None
    size = len(reader.data)
    if reader.end > size:
        raise SteptimeError(f"{path.name} is cut short, at {size:,} of {reader.end:,} bytes; finish downloading it")
    return GgufHeader(fields, reader.listed, size)


class _HeaderReader(GGUFReader):
    """The stock reader makes arrays of every token, which takes seconds, and it believes any count."""

    listed: tuple[GgufTensor, ...]
    #: Where the last tensor's data ends.
    end: int

    def _build_fields(self, offs: int, count: int) -> int:
        return super()._build_fields(offs, _plausible(count, _MOST_KEYS, "keys"))

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        return super()._build_tensor_info(offs, _plausible(count, _MOST_TENSORS, "tensors"))

    def _get_str(self, offset: int) -> Any:
        _plausible(self._get(offset, "u8")[0], _MOST_ITEMS * 10, "letters in a string")
        return super()._get_str(offset)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + int(count) > len(self.data):
            raise IndexError
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        order, data = "<" if self.endianess.name == "LITTLE" else ">", self.data.data
        item_type, length = struct.unpack_from(f"{order}IQ", data, orig_offs)
        if _plausible(length, _MOST_ITEMS, "items in a list") <= _LONGEST_READ_ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        end = orig_offs + 12
        if item_type == GGUFValueType.STRING:
            length_at = struct.Struct(f"{order}Q").unpack_from
            for _ in range(length):
                end += 8 + length_at(data, end)[0]
        else:
            end += length * self._get(end, self.gguf_scalar_to_np[GGUFValueType(item_type)]).nbytes
        return end - orig_offs, [], [], [GGUFValueType.ARRAY]

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        tensors, self.end = [], 0
        for field in fields:
            *_, dims, raw_type, offset = field.parts
            tensors.append(_tensor(field.name, tuple(dims.tolist()), GGMLQuantizationType(raw_type[0])))
            self.end = max(self.end, int(start_offs) + int(offset[0]) + int(tensors[-1].bytes))
        self.listed = tuple(tensors)


def _tensor(name: str, shape: tuple[int, ...], kind: GGMLQuantizationType) -> GgufTensor:
    if not 1 <= len(shape) <= 4 or not all(shape):
        raise ValueError(f"the tensor {name[:60]!r} has no possible shape")
    found = _TENSOR_NAME.fullmatch(name)
    assert found
    block_weights, block_bytes = GGML_QUANT_SIZES[kind]
    layer, params = int(found[1]) if found[1] else None, prod(shape)
    return GgufTensor(found[2], layer, shape, kind.name.lower(), params, params * block_bytes // block_weights)


def _plausible(count: int, most: int, what: str) -> int:
    if count > most:
        raise ValueError(f"it claims {int(count):,} {what}")
    return int(count)
