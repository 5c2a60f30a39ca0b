"""Lets code put tensors on "cuda" with any build of torch.

Every tensor stays a CPU tensor to torch's C++ code. Python is told the device that the ledger has it on.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _device

from steptime.dryrun.dispatch import DryRunMode
from steptime.dryrun.patching import Function, wrap
from steptime.dryrun.storages import on_device
from steptime.spec.errors import SteptimeError

_CPU, _CUDA, _META = torch.device("cpu"), torch.device("cuda", 0), torch.device("meta")
_FACTORIES = (
    *("empty", "empty_strided", "zeros", "ones", "full", "eye", "arange", "linspace", "logspace", "scalar_tensor"),
    *("rand", "randn", "randint", "randperm", "normal", "tril_indices", "triu_indices", "hann_window"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like"),
)
_FACTORY_METHODS = ("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full")


def pretend_placement(mode: DryRunMode) -> None:
    # `with torch.device(...)` caches the factories that it applies to, and must see the originals.
    _device._device_constructors()
    for name in _FACTORIES:
        wrap(torch, name, partial(_make, mode))
    for name in _FACTORY_METHODS:
        wrap(Tensor, name, partial(_make, mode))
    for name in ("tensor", "as_tensor", "asarray"):
        wrap(torch, name, _make_from_data)
    wrap(Tensor, "new_tensor", _make_beside)
    wrap(Tensor, "to", partial(_move, mode))
    wrap(torch._C._nn, "_parse_to", _parse_move)
    wrap(Tensor, "tolist", partial(_to_list, mode))
    replacements = {
        "device": property(_device_of),
        "is_cuda": property(_is_cuda),
        "is_cpu": property(lambda tensor: _device_of(tensor) == _CPU),
        "get_device": lambda tensor: 0 if _is_cuda(tensor) else -1,
        "cuda": lambda tensor, device=None, *args, **kwargs: tensor.to(_CUDA if device is None else device),
        "cpu": lambda tensor, **kwargs: tensor.to(_CPU),
        "type_as": lambda tensor, other: tensor.to(other),
        "pin_memory": lambda tensor, *args, **kwargs: tensor,
        "record_stream": lambda tensor, stream: None,
    }
    for name, replacement in replacements.items():
        setattr(Tensor, name, replacement)


def _is_cuda(tensor: Tensor) -> bool:
    return not tensor.is_meta and on_device(tensor)


def _device_of(tensor: Tensor) -> torch.device:
    if tensor.is_meta:
        return _META
    return _CUDA if on_device(tensor) else _CPU


def _means_cuda(device: Any) -> bool:
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and device.index:
        raise SteptimeError(f"the code uses {device}, and a dry run follows one GPU of each process")
    return bool(device.type == "cuda")


def _make(mode: DryRunMode, factory: Function, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("pin_memory", None)
    device = kwargs.get("device")
    if device is None and not (args and isinstance(args[0], Tensor) and factory.__name__ != "arange"):
        device = _device.CURRENT_DEVICE
    if device is None:
        return factory(*args, **kwargs)
    is_cuda = _means_cuda(device)
    with mode.placing(on_device=is_cuda), torch._C.DisableTorchFunction():
        return factory(*args, **kwargs | {"device": _CPU if is_cuda else device})


def _make_from_data(factory: Function, data: Any, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("pin_memory", None)
    device = _device.CURRENT_DEVICE if kwargs.get("device") is None else kwargs["device"]
    if device is None or not _means_cuda(device):
        return factory(data, *args, **kwargs)
    needs_gradient = kwargs.pop("requires_grad", False)
    tensor = factory(data, *args, **kwargs | {"device": _CPU}).to(_CUDA)
    return tensor.requires_grad_() if needs_gradient else tensor


def _make_beside(_: Function, tensor: Tensor, data: Any, **kwargs: Any) -> Tensor:
    beside: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
    return torch.tensor(data, **beside | kwargs)


def _move(mode: DryRunMode, to: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    first = args[0] if args else kwargs.get("device")
    if first is None or isinstance(first, torch.dtype):
        return to(tensor, *args, **kwargs)
    if isinstance(first, Tensor):
        args = (first.device, first.dtype, *args[1:])
        first = args[0]
    is_cuda = _means_cuda(first)
    if is_cuda:
        args, kwargs = ((_CPU, *args[1:]), kwargs) if args else (args, kwargs | {"device": _CPU})
    if is_cuda != _is_cuda(tensor):
        kwargs["copy"] = True
    # A subclass or a default device would pass the call back here, and "cpu" would then be taken at its word.
    with mode.placing(on_device=is_cuda), torch._C.DisableTorchFunction():
        return to(tensor, *args, **kwargs)


def _parse_move(parse: Function, *args: Any, **kwargs: Any) -> Any:
    """torch takes a bare number for a GPU only if it has one."""
    if args and type(args[0]) is int:
        args = (torch.device("cuda", args[0]), *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs["device"] = torch.device("cuda", kwargs["device"])
    return parse(*args, **kwargs)


def _to_list(mode: DryRunMode, tolist: Function, tensor: Tensor) -> Any:
    mode.recorder.read([tensor])
    return tolist(tensor)
