"""Finds operators and backends by name."""

import inspect
import pkgutil
from collections.abc import Mapping
from functools import cache, partial
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points

import torch

from steptime.runtime import operators
from steptime.runtime.backend import Backend, Kernel
from steptime.runtime.definition import Definition
from steptime.spec.errors import SteptimeError, either, suggest

ENTRY_POINT_GROUP = "steptime.backends"
DEFAULT_BACKEND = "torch"
BUILT_IN = {
    "torch": "steptime.runtime.builtin_backends:TORCH",
    "compile": "steptime.runtime.builtin_backends:COMPILE",
    "triton": "steptime.runtime.builtin_backends:TRITON",
    "reference": "steptime.runtime.builtin_backends:REFERENCE",
    "cpp": "steptime.runtime.cpp.kernels:BACKEND",
}


@cache
def definitions() -> dict[str, Definition]:
    """What the modules of `runtime.operators` list in their `OPERATORS`."""
    modules = (
        import_module(found.name) for found in pkgutil.iter_modules(operators.__path__, f"{operators.__name__}.")
    )
    return {definition.name: definition for module in modules for definition in getattr(module, "OPERATORS", ())}


def load_backend(name: str) -> Backend:
    if name in BUILT_IN:
        return _load(EntryPoint(name, BUILT_IN[name], ENTRY_POINT_GROUP))
    plugins = entry_points(group=ENTRY_POINT_GROUP)
    if name not in plugins.names:
        known = [*BUILT_IN, *sorted(plugins.names)]
        raise SteptimeError(f"no backend {name!r} is installed.{suggest(name, known) or f' Use {either(known)}.'}")
    return _load(plugins[name])


def _load(entry: EntryPoint) -> Backend:
    try:
        backend = entry.load()
    except Exception as error:
        raise SteptimeError(f"backend {entry.name} failed to load from {entry.value}: {error}") from error
    if not isinstance(backend, Backend):
        raise SteptimeError(f"backend {entry.name}: {entry.value} must be a steptime.runtime.backend.Backend")
    return backend


def load_kernel(op: str, backend: str, device: torch.device, variant: str | None = None) -> Kernel:
    """`op` in `backend`, with the settings of a variant such as tile:1024+warps:4."""
    provider = load_backend(backend)
    if reason := provider.unavailable(device):
        raise SteptimeError(f"backend {backend} cannot run here: {reason}")
    if provider.device and torch.device(provider.device).type != device.type:
        raise SteptimeError(f"backend {backend} runs on {provider.device}, not on {device.type}")
    if op not in provider.kernels:
        raise SteptimeError(f"backend {backend} has no {op}; it has {', '.join(provider.kernels)}")
    kernel = provider.kernels[op]
    return partial(kernel, **_settings(variant, kernel, f"{op} in backend {backend}")) if variant else kernel


def choose_backends(backend: str | None, defaults: Mapping[str, str] | None = None) -> dict[str, str]:
    """The backend of every operator, from a choice such as `triton` or `rms_norm:triton+gemv:torch`.

    A bare name covers each operator that it has and that is not named apart. The rest take `defaults`, then torch.
    """
    chosen = dict.fromkeys(definitions(), DEFAULT_BACKEND) | dict(defaults or {})
    parts = [part.strip() for part in backend.split("+")] if backend else []
    bare = [part for part in parts if ":" not in part]
    if len(bare) > 1:
        raise SteptimeError(f"backend {backend!r} names several for all operators; write rms_norm:triton+gemv:torch")
    for name in bare:
        chosen |= {op: name for op in load_backend(name).kernels if op in chosen}
    for op, name in _pairs([part for part in parts if ":" in part], "backend").items():
        if op not in chosen:
            raise SteptimeError(f"backend {backend!r} names an unknown operator {op!r}.{suggest(op, chosen)}")
        chosen[op] = name
    return chosen


def _settings(variant: str, kernel: Kernel, owner: str) -> dict[str, int]:
    try:
        known = inspect.getfullargspec(kernel).kwonlyargs
    except TypeError:
        known = []
    settings = _pairs(variant.split("+"), "variant")
    for name, value in settings.items():
        if name not in known:
            fix = f"use {either(known)}" if known else "it has none, so remove --variant"
            raise SteptimeError(f"{owner} has no setting {name!r}; {fix}")
        if not (value.isdecimal() and len(value) < 10):
            raise SteptimeError(f"variant {variant!r} needs a whole number for {name}, as in tile:1024+warps:4")
    return {name: int(value) for name, value in settings.items()}


def _pairs(parts: list[str], field: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for part in parts:
        name, _, value = map(str.strip, part.partition(":"))
        if name in pairs:
            raise SteptimeError(f"{field} gives {name} twice; keep one")
        pairs[name] = value
    return pairs
