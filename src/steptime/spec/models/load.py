"""Finds the model that a user names: in the catalogue, on disk, or on the Hugging Face Hub, in that order."""

import json
import os
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from steptime.spec.architecture import Architecture
from steptime.spec.errors import SteptimeError, suggest
from steptime.spec.gguf_types import names_gguf_file
from steptime.spec.models import catalogue
from steptime.spec.models.config import ModelConfig, NotModelledError
from steptime.spec.models.families.registry import NOT_IN_TRANSFORMERS
from steptime.spec.models.hub import HUB_ID, download_config
from steptime.spec.models.parse import architecture_from_config, text_config
from steptime.spec.models.quantization.checkpoint import SIDE_FILES, with_side_file, with_warning
from steptime.spec.models.quantization.headers import Tensor, read_tensors

__all__ = ["architecture_from_config", "hub_id_of", "load_architecture", "load_config"]

# Configs are a few kilobytes; anything this large is weights or a tokenizer given by mistake.
MAX_CONFIG_BYTES = 4 * 2**20


class _Model(NamedTuple):
    config: dict[str, Any]
    architecture: Architecture


def load_architecture(model: str) -> Architecture:
    """The architecture for a catalogue name, a config.json or its folder, a GGUF file, or a Hugging Face id."""
    if names_gguf_file(model):
        from steptime.spec.models.gguf.load import load_gguf

        return load_gguf(model).architecture
    return _load(model).architecture


def load_config(model: str) -> dict[str, Any]:
    """The language model's config, for `transformers.AutoConfig.for_model(**config)`. The copy is the caller's."""
    if names_gguf_file(model):
        raise SteptimeError(f"{model} is a GGUF file, which only llama.cpp runs; name the model or its config.json")
    config = _load(model).config
    if config["model_type"] in NOT_IN_TRANSFORMERS:
        raise SteptimeError(f"{model} needs code from its own repository, which is never run; it can only be predicted")
    return deepcopy(config)


def hub_id_of(model: str) -> str | None:
    """The repository that holds the weights of a catalogue name."""
    return catalogue.hub_id_of_name(model.lower())


def _load(model: str) -> _Model:
    if catalogue.has_name(model.lower()):
        return _from_catalogue(model.lower())
    # os.path answers False for a name that no file can have, where pathlib raises.
    path = os.path.expanduser(model)  # noqa: PTH111
    if os.path.exists(path):  # noqa: PTH110
        return _from_file(_config_in(Path(path)), model)
    if HUB_ID.fullmatch(model) and not model.lower().endswith(".json"):
        name = catalogue.name_of_hub_id(model)
        return _from_catalogue(name) if name else _from_file(download_config(model), model)
    if "/" in model or os.sep in model or model.lower().endswith(".json"):
        raise SteptimeError(f"there is no file or folder {model!r}; check the model's path")
    hint = suggest(model, catalogue.catalogue_names())
    raise SteptimeError(
        f"unknown model {model!r}.{hint} See `steptime models`, or give a config.json or a Hugging Face id"
    )


def _config_in(path: Path) -> Path:
    if not path.is_dir():
        return path
    if (path / "config.json").is_file():
        return path / "config.json"
    fix = "it holds an adapter, so give the base model" if (path / "adapter_config.json").is_file() else "give the file"
    raise SteptimeError(f"{path} has no config.json; {fix}")


@lru_cache(maxsize=1024)
def _from_catalogue(name: str) -> _Model:
    return _parse(catalogue.read_config(name))


def _from_file(path: Path, label: str) -> _Model:
    """A file named config.json is read with the checkpoint around it."""
    try:
        files = [path, *_checkpoint_files(path.parent)] if path.name == "config.json" else [path]
        statuses = (file.stat() for file in files)
        return _read(path, tuple((one.st_dev, one.st_ino, one.st_mtime_ns, one.st_size) for one in statuses))
    except OSError as error:
        raise SteptimeError(f"cannot read {label}: {error.strerror}") from None
    except SteptimeError as error:
        error.args = (f"{label}: {error}",)
        raise


def _checkpoint_files(folder: Path) -> list[Path]:
    candidates = (*(folder / name for name in SIDE_FILES), *sorted(folder.glob("model*.safetensors*")))
    return [path for path in candidates if path.is_file()]


@lru_cache(maxsize=1024)
def _read(path: Path, version: tuple[tuple[int, ...], ...]) -> _Model:
    """`version` only keys the cache, so that an edited file is read again."""
    config = _read_json(path)
    if path.name != "config.json" or not isinstance(config, dict):
        return _parse(config)
    config = _with_side_files(config, path.parent)
    try:
        tensors = read_tensors(path.parent)
    except SteptimeError as error:
        model = _parse(config)
        warning = f"The weights' bytes come from config.json alone, since {error}."
        return model._replace(architecture=with_warning(model.architecture, warning))
    return _parse(config, tensors)


def _with_side_files(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    for name in SIDE_FILES:
        if (folder / name).is_file():
            try:
                config = with_side_file(config, name, ModelConfig({name: _read_json(folder / name)}, {}).section(name))
            except SteptimeError as error:
                raise SteptimeError(f"in {name}, {str(error).replace('config.json', name)}") from None
    return config


def _read_json(path: Path) -> Any:
    with path.open("rb") as file:
        data = file.read(MAX_CONFIG_BYTES + 1)
    if len(data) > MAX_CONFIG_BYTES:
        raise SteptimeError("this is too large to be a config; give the model's config.json")
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        raise SteptimeError(f"not valid JSON at line {error.lineno} ({error.msg}); give a whole config.json") from None
    except UnicodeError:
        raise SteptimeError("not JSON text in UTF-8; give the model's config.json, in that encoding") from None
    except (ValueError, RecursionError):
        raise SteptimeError("not JSON text; give the model's config.json") from None


def _parse(config: dict[str, Any], tensors: list[Tensor] | None = None) -> _Model:
    try:
        return _Model(text_config(config), architecture_from_config(config, tensors))
    except NotModelledError as error:
        error.config = config
        raise
