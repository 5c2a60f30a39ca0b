"""Works out what an operator returns and launches without running it, once for each distinct call."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steptime.dryrun.kernels import translate
from steptime.dryrun.operands import Operands
from steptime.dryrun.recording import OperatorCall
from steptime.dryrun.storages import TensorShape

_META = torch.device("meta")
_empty_strided = torch.empty_strided
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift_fresh", "is_same_size"}
_UNDECLARED_VIEWS |= {"set_", "resize_", "resize_as_", "_has_compatible_shallow_copy_type", "is_pinned", "is_set_to"}


class OperatorFacts(NamedTuple):
    name: str
    #: It only rearranges sizes and strides, so it can run on a fake tensor.
    is_view: bool
    #: torch defines it by other operators. Such a call arrives only under inference_mode.
    is_composite: bool
    arguments: tuple[str, ...]
    #: The arguments that it writes to.
    mutated: tuple[str, ...]


@cache
def facts_of(operator: Any) -> OperatorFacts:
    schema = operator._schema
    name = schema.name.removeprefix("aten::")
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags or name in _UNDECLARED_VIEWS
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd")
    return OperatorFacts(
        name,
        is_view or operator.namespace == "profiler",
        is_composite and name not in _UNDECLARED_VIEWS,
        tuple(argument.name for argument in schema.arguments),
        tuple(argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write),
    )


class NewTensor(NamedTuple):
    shape: TensorShape
    elements: int
    size_bytes: int


class SameTensor(NamedTuple):
    """The operator returns one of its inputs, which an out= argument has resized to this shape."""

    place: int
    shape: TensorShape


class CallOutcome(NamedTuple):
    #: The operator's result, with a NewTensor or a SameTensor for each tensor.
    template: Any
    new: list[NewTensor]
    call: OperatorCall | None


def signature(value: Any, tensors: list[Tensor]) -> Any:
    """All of `value` that can decide a result's shape. Its tensors are appended to `tensors`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.stride() if value.layout is torch.strided else None, value.dtype
    if isinstance(value, list | tuple):
        return tuple([signature(item, tensors) for item in value])
    if isinstance(value, int | float):
        # 1, 1.0 and True are equal, but promote a tensor differently.
        return type(value), value
    return None if isinstance(value, torch.Generator | torch.ScriptObject) else value


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, list | tuple):
        changed = [map_tensors(change, item) for item in value]
        return changed if isinstance(value, list) else tuple(changed)
    return value


def name_arguments(facts: OperatorFacts, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(facts.arguments, args, strict=False)) | kwargs


def infer(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], is_gpu: bool) -> CallOutcome:
    """Raises what torch would for mismatched shapes, and NotImplementedError if only values can tell the result's."""
    facts = facts_of(operator)
    args, kwargs = map_tensors(_on_meta, args), {name: map_tensors(_on_meta, value) for name, value in kwargs.items()}
    if "device" in facts.arguments:
        kwargs |= {"device": _META} | ({"pin_memory": None} if "pin_memory" in kwargs else {})
    if "generator" in kwargs:
        kwargs["generator"] = None
    result: Any
    if not operator._schema.returns:
        result = None
    elif facts.name == "_foreach_norm":
        result = [_empty_strided((), (), dtype=tensor.dtype, device=_META) for tensor in args[0]]
    elif facts.name.startswith("_foreach_"):
        # torch's own rule takes a millisecond for each tensor.
        result = [_on_meta(tensor) for tensor in next(item for item in args if isinstance(item, list))]
    elif facts.name == "_grouped_mm":
        result = _grouped_product(*args[:3])
    else:
        result = operator(*args, **kwargs)
    return describe(operator, args, kwargs, result, is_gpu)


def describe(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any, is_gpu: bool) -> CallOutcome:
    facts, inputs = facts_of(operator), tensors_in([args, *kwargs.values()])
    places = {id(tensor): place for place, tensor in enumerate(inputs)}
    named = name_arguments(facts, args, kwargs)
    outputs, new = tensors_in([named.get(name) for name in facts.mutated]), []

    def entry(tensor: Tensor) -> NewTensor | SameTensor:
        shape = TensorShape.of(tensor)
        if id(tensor) in places:
            return SameTensor(places[id(tensor)], shape)
        outputs.append(tensor)
        new.append(NewTensor(shape, tensor.numel(), shape.span_bytes))
        return new[-1]

    template = map_tensors(entry, result)
    return CallOutcome(
        template, new, translate(operator, Operands(named, inputs, outputs, bool(facts.mutated)), is_gpu)
    )


def _on_meta(tensor: Tensor) -> Tensor:
    return _empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _grouped_product(left: Tensor, right: Tensor, offsets: Tensor | None = None) -> Tensor:
    """torch's own rule knows only the bf16 kernel, though CUDA falls back to a loop for other formats."""
    size: tuple[int, ...] = (left.shape[-2], right.shape[-1])
    if left.ndim == right.ndim:
        size = (len(left if offsets is None else offsets), *size)
    return left.new_empty(size)
