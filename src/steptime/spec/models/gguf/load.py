"""The model in a GGUF file that a user names."""

from collections import Counter
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from gguf import LlamaFileType

from steptime.spec.architecture import Architecture
from steptime.spec.errors import SteptimeError
from steptime.spec.gguf_types import FILE_TYPES, GgufTensor, usual_spelling
from steptime.spec.models.gguf.header import GgufHeader, read_header, shards_of
from steptime.spec.models.gguf.layers import architecture_of
from steptime.spec.paths import user_path


class GgufModel(NamedTuple):
    architecture: Architecture
    tensors: tuple[GgufTensor, ...]
    file_bytes: int
    #: None for a type that we have no name for.
    file_type: str | None


def load_gguf(model: str) -> GgufModel:
    try:
        shards = shards_of(user_path(model))
        statuses = (path.stat() for path in shards)
        return _read(tuple(shards), tuple((one.st_dev, one.st_ino, one.st_mtime_ns, one.st_size) for one in statuses))
    except OSError as error:
        raise SteptimeError(f"cannot read {error.filename or model}: {error.strerror}") from None
    except SteptimeError as error:
        raise SteptimeError(f"{model}: {error}") from None


@lru_cache(maxsize=64)
def _read(shards: tuple[Path, ...], version: tuple[tuple[int, ...], ...]) -> GgufModel:
    """`version` only keys the cache, so that a changed file is read again."""
    header = read_header(list(shards))
    return GgufModel(architecture_of(header), header.tensors, header.file_bytes, _file_type(header))


def _file_type(header: GgufHeader) -> str | None:
    """As the header labels it, or else after the type that holds most of the weights."""
    labels = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
    params: Counter[str] = Counter()
    for tensor in header.tensors:
        params[tensor.type] += tensor.params
    label = header.fields.get("general.file_type")
    names = map(usual_spelling, (labels.get(label) if isinstance(label, int) else None, params.most_common(1)[0][0]))
    return next((name for name in names if isinstance(name, str) and name in FILE_TYPES), None)
