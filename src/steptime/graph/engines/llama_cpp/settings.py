"""A case's fields as llama.cpp takes them, with its defaults filled in."""

import re
from typing import NamedTuple

from steptime.ops.ggml import GGML_BACKENDS, NO_MATRIX_UNITS, Build
from steptime.spec.architecture import Architecture
from steptime.spec.case import Generate
from steptime.spec.device import Device
from steptime.spec.errors import SteptimeError, either
from steptime.spec.gguf_types import FILE_TYPES, PUBLISHERS_MIXES, TENSOR_TYPES, names_gguf_file

USUAL_UBATCH = 512
#: What Ollama and LM Studio download unless told otherwise.
USUAL_FILE_TYPE = "q4_k_m"
# Builds that changed the defaults or the kernels, to within a few weeks.
_FLASH_BY_DEFAULT_BUILD = 6325
_FUSED_BUILD = 6800
_QUANTIZED_MATMUL_BUILDS = {"cuda": 3218, "rocm": _FUSED_BUILD}
_BACKENDS = {"nvidia": ("cuda", "vulkan"), "amd": ("rocm", "vulkan"), "intel": ("vulkan",), "apple": ("metal",)}
_GGUF_NAMES = {"none": "f16", "fp16": "f16", "fp32": "f32"}
_NEAREST_TYPES = {"int8": "q8_0", "fp8": "q8_0", "int4": "q4_k_m", "nvfp4": "q4_k_m"}


class LoadSettings(NamedTuple):
    build: Build
    #: None for a file of a type that we have no name for.
    file_type: str | None
    cache_type: str
    flash: bool
    ubatch: int
    gpus: int
    #: As -ngl counts them: the output layer first, and then layers from the last.
    gpu_layers: int
    cpu_experts: int
    #: It writes quantised weights out in 16 bits before multiplying many rows by them.
    unpacks_first: bool


def settings_of(case: Generate, model: Architecture, device: Device) -> LoadSettings:
    backend, number = _backend(case, device), _build_number(case.engine_version)
    flash = case.attention == "flash" if case.attention else number >= _FLASH_BY_DEFAULT_BUILD
    gpu_layers = _gpu_layers(case, model, backend)
    if case.cpu_experts and not model.has_experts:
        raise SteptimeError(f"{case.model} has no experts for cpu_experts to move; lower gpu_layers instead")
    return LoadSettings(
        Build(backend, is_early=number < _FUSED_BUILD),
        _file_type(case, model, device),
        _cache_type(case, flash),
        flash,
        case.ubatch or USUAL_UBATCH,
        case.gpus,
        gpu_layers,
        cpu_experts=min(case.cpu_experts or 0, max(gpu_layers - 1, 0)),
        unpacks_first=number < _QUANTIZED_MATMUL_BUILDS.get(backend, 0) and device.generation not in NO_MATRIX_UNITS,
    )


def gguf_name(number_format: str) -> str:
    return _GGUF_NAMES.get(number_format, number_format)


def _build_number(version: str | None) -> float:
    """A commit's hash, or a release of Ollama, cannot be placed, and so counts as the newest."""
    found = re.fullmatch(r"b?(\d{4,5})(?:[- ].*)?", version or "")
    return int(found[1]) if found else float("inf")


def _backend(case: Generate, device: Device) -> str:
    if device.type == "cpu":
        possible: tuple[str, ...] = ("cpu",)
    else:
        possible = (*_BACKENDS[device.vendor], "cpu") if device.vendor else GGML_BACKENDS
    if case.backend is None and possible == GGML_BACKENDS:
        raise SteptimeError(f"the maker of {device.name} is unknown; give backend {either(possible)}")
    if case.backend not in (None, *possible):
        raise SteptimeError(f"llama.cpp's backend on {device.name} is {either(possible)}, not {case.backend!r}")
    return case.backend or possible[0]


def _gpu_layers(case: Generate, model: Architecture, backend: str) -> int:
    if backend != "cpu":
        return model.depth + 1 if case.gpu_layers is None else min(case.gpu_layers, model.depth + 1)
    if case.gpu_layers or case.gpus > 1:
        raise SteptimeError("llama.cpp's cpu backend uses no GPU; remove gpu_layers and gpus")
    return 0


def _file_type(case: Generate, model: Architecture, device: Device) -> str | None:
    asked = case.quantization and gguf_name(case.quantization)
    if names_gguf_file(case.model):
        return _type_of_file(case, asked)
    # A CPU's fp32 is a default, and not the user's choice.
    chose_precision = "precision" in case.model_fields_set and (device.type, case.precision) != ("cpu", "fp32")
    if asked is None and chose_precision:
        asked = gguf_name(case.precision)
    if asked is None:
        return "mxfp4" if model.quantization == "mxfp4" and model.has_experts else USUAL_FILE_TYPE
    if asked not in FILE_TYPES and asked not in PUBLISHERS_MIXES:
        raise SteptimeError(
            f"llama.cpp has no {asked} weights; the nearest quantization is {_NEAREST_TYPES.get(asked, 'f32')}"
        )
    if asked == "mxfp4" and not model.has_experts:
        raise SteptimeError(
            f"llama.cpp keeps only experts in mxfp4, and {case.model} has none; use quantization iq4_nl"
        )
    return asked


def _type_of_file(case: Generate, asked: str | None) -> str | None:
    from steptime.spec.models.gguf.load import load_gguf

    own = load_gguf(case.model).file_type
    if asked and own and own not in (asked, PUBLISHERS_MIXES.get(asked)):
        raise SteptimeError(
            f"{case.model} is {own}, not {asked}; remove quantization, or name the model and not a file"
        )
    return asked or own


def _cache_type(case: Generate, flash: bool) -> str:
    name = gguf_name(case.kv_dtype or "f16")
    if name not in TENSOR_TYPES:
        raise SteptimeError(f"llama.cpp has no {name} cache; the nearest kv_dtype is q8_0")
    if TENSOR_TYPES[name].coding != "plain" and not flash:
        raise SteptimeError(f"llama.cpp needs attention flash for a cache in {name}")
    return name
