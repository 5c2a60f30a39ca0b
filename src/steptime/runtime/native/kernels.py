"""Chooses the backend of each operator that the decoder calls, for prefill and for decoding."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from steptime.runtime.backend import Kernel
from steptime.runtime.native import indexing, quantized
from steptime.runtime.registry import choose_backends, load_backend, load_kernel
from steptime.spec.errors import SteptimeError


class DecoderKernels(NamedTuple):
    rms_norm: Kernel
    rope: Kernel
    attention: Kernel
    swiglu: Kernel
    add: Kernel
    gemm: Kernel
    gemv: Kernel
    dequant: Kernel
    gemv_int8: Kernel
    gemv_int4: Kernel
    gather: Kernel
    store_kv: Kernel
    #: None where the backend has no such product, and the weights are unpacked for `gemm`.
    gemm_int8: Kernel | None
    gemm_int4: Kernel | None


#: The engine's own operators take the backend chosen for their relative in the library.
FOLLOWS = {
    "gemv_int8": "gemv",
    "gemv_int4": "gemv",
    "gemm_int8": "gemm",
    "gemm_int4": "gemm",
    "gather": "copy",
    "store_kv": "copy",
}
_TORCH: dict[str, Kernel | None] = {
    "gather": indexing.gather,
    "store_kv": indexing.store_kv,
    "gemv_int8": quantized.torch_gemv_int8,
    "gemv_int4": quantized.torch_gemv_int4,
    "gemm_int8": None,
    "gemm_int4": None,
}
_TRITON: dict[str, Kernel] = {
    "store_kv": indexing.triton_store_kv,
    "gemv_int8": quantized.triton_gemv_int8,
    "gemv_int4": quantized.triton_gemv_int4,
}
_REFERENCE: dict[str, Kernel] = {"gemv_int8": quantized.gemv_int8, "gemv_int4": quantized.gemv_int4}
#: Any other backend may list these operators among its own; where it does not, torch's run.
ENGINE_KERNELS: dict[str, Mapping[str, Kernel | None]] = {"torch": _TORCH, "triton": _TRITON, "reference": _REFERENCE}
# Unquantised products stay with cuBLAS.
_IN_TRITON = ("rms_norm", "rope", "swiglu", "attention", "dequant", *_TRITON)


class Choice(NamedTuple):
    """Each operator's backend by name."""

    prefill: dict[str, str]
    decode: dict[str, str]
    #: Why the device's faster default is not in use.
    warning: str | None

    @property
    def backends(self) -> set[str]:
        return {*self.prefill.values(), *self.decode.values()}


def choose(backend: str | None, device: torch.device, *, compile: bool = False) -> Choice:
    """What `backend` names, and the device's defaults for the rest. Raises if a named one cannot run."""
    given = choose_backends(backend, dict.fromkeys((*DecoderKernels._fields, *FOLLOWS.values()), ""))
    named = {op: name for op in DecoderKernels._fields if (name := given[FOLLOWS.get(op, op)])}
    named |= {op: "torch" for op in FOLLOWS.keys() & named.keys() if not _has_engine_kernel(named[op], op)}
    for op, name in named.items():
        _load(op, name, device)
    if compile and (opaque := set(named.values()) - {"torch", "reference"}):
        raise SteptimeError(f"compile fuses torch's operators, and cannot see into {min(opaque)}; drop one of the two")
    if compile and (reason := load_backend("compile").unavailable(device)):
        raise SteptimeError(f"compile cannot run here: {reason}")

    defaults, warning = dict.fromkeys(DecoderKernels._fields, "torch"), None
    fast = {"cuda": "triton", "cpu": "cpp"}.get(device.type)
    if fast and not compile and named.keys() != defaults.keys():
        if reason := load_backend(fast).unavailable(device):
            warning = f"Decoding with torch, which is slower, since backend {fast} cannot run here: {reason}."
        else:
            defaults |= dict.fromkeys(_IN_TRITON if fast == "triton" else DecoderKernels._fields, fast)
    if device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2":
        return Choice(defaults | named, defaults | named, warning)
    # torch has wider instructions than cpp for floats here, or on a GPU, FlashAttention.
    defaults["gemm"] = "torch"
    return Choice(defaults | {"attention": "torch"} | named, defaults | named, warning)


def load_kernels(backends: dict[str, str], device: torch.device) -> DecoderKernels:
    return DecoderKernels(**{op: _load(op, name, device) for op, name in backends.items()})


def _has_engine_kernel(backend: str, op: str) -> bool:
    return op in ENGINE_KERNELS.get(backend, ()) or op in load_backend(backend).kernels


def _load(op: str, backend: str, device: torch.device) -> Any:
    own = ENGINE_KERNELS.get(backend, {})
    return own[op] if op in own else load_kernel(op, backend, device)
