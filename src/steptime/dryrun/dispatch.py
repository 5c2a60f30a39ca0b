"""Stands between torch's operators and their kernels: records each call, and runs only those on small tensors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._python_dispatch import TorchDispatchMode

from steptime.dryrun import shapes, values
from steptime.dryrun.recorder import StepRecorder
from steptime.dryrun.recording import OperatorCall
from steptime.dryrun.shapes import CallOutcome, NewTensor, OperatorFacts, SameTensor
from steptime.dryrun.storages import FakeTensors, StorageState, on_device, state_of
from steptime.ops.collective import HostCopy
from steptime.spec.errors import SteptimeError

# CUDA lets these take their indices, or their source, from the host.
_CROSS_DEVICES = {"copy_", "index", "index_put", "index_put_", "_index_put_impl_"}
# GradScaler skips the optimizer's step if these find an overflow, so they are left to find none.
_LOSS_SCALING = {"_amp_foreach_non_finite_check_and_unscale_", "_amp_update_scale_"}
_MASK_INDEXERS = {"index", "index_put", "index_put_", "_index_put_impl_"}


class DryRunMode(TorchDispatchMode):
    def __init__(self, recorder: StepRecorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recorder, self._is_gpu = recorder, recorder.ask("is_gpu")
        self._fakes = FakeTensors()
        self._outcomes: dict[Any, CallOutcome] = {}
        self._to_device: bool | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and the guard against it costs an import and a wrapper around every call."""
        return False

    @contextmanager
    def placing(self, *, on_device: bool) -> Iterator[None]:
        """Results go to the device or the host as told, wherever their inputs are."""
        before, self._to_device = self._to_device, on_device
        try:
            yield
        finally:
            self._to_device = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        facts = shapes.facts_of(func)
        if facts.is_composite:
            with self:
                return func.decompose(*args, **kwargs)
        if facts.is_view:
            return func(*args, **kwargs)
        if facts.name in ("_local_scalar_dense", "equal", "allclose"):
            return self._read(func, args, kwargs)
        if facts.name in _MASK_INDEXERS and any(index is not None and index.dtype is torch.bool for index in args[1]):
            args = self._unmasked(facts, args)
        inputs: list[Tensor] = []
        key = func, shapes.signature(args, inputs), tuple(kwargs), shapes.signature(tuple(kwargs.values()), inputs)
        device = kwargs.get("device")
        if device.type == "meta" if device else any(tensor.is_meta for tensor in inputs):
            return func(*args, **kwargs)
        if any(tensor.layout is not torch.strided for tensor in inputs) or "sparse" in facts.name:
            raise SteptimeError("sparse tensors cannot be dry-run; use dense ones, such as Embedding(sparse=False)")
        return self._call(func, facts, key, args, kwargs, inputs)

    def _call(
        self, func: Any, facts: OperatorFacts, key: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]
    ) -> Any:
        states = [state_of(tensor) for tensor in inputs]
        weighted = [
            tensor
            for tensor, state in zip(inputs, states, strict=True)
            if state.from_weights or isinstance(tensor, Parameter)
        ]
        from_weights = bool(weighted)
        guessed = from_weights or any(state.guessed for state in states)
        outcome, result = self._outcomes.get(key), NotImplemented
        if outcome is None:
            outcome, result = self._first_call(func, key, args, kwargs, inputs)
        if result is NotImplemented and _is_cheap(facts, outcome, inputs, states, weighted):
            # A kernel that only CUDA has, or stand-ins that are out of range, leave the result to be guessed.
            with suppress(RuntimeError, IndexError):
                result = func(*args, **kwargs)
        if result is NotImplemented:
            guessed = from_weights = facts.name not in _LOSS_SCALING
            result = self._build(outcome.template, facts, args, kwargs, inputs)
        new = [tensor for tensor in shapes.tensors_in(result) if not any(tensor is given for given in inputs)]
        named = shapes.name_arguments(facts, args, kwargs) if facts.mutated else {}
        changed = shapes.tensors_in([named.get(name) for name in facts.mutated])
        if guessed:
            for tensor in (*new, *changed):
                state = state_of(tensor)
                state.guessed = True
                state.from_weights |= from_weights and tensor.is_floating_point()
        self._account(facts, outcome.call, inputs, states, new, changed)
        return result

    def _first_call(self, func: Any, key: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> tuple[CallOutcome, Any]:
        """The outcome, and the result too if the operator had to run to give it."""
        try:
            self._outcomes[key] = shapes.infer(func, args, kwargs, self._is_gpu)
        except (NotImplementedError, RuntimeError) as error:
            name = shapes.facts_of(func).name
            by_values = torch.Tag.dynamic_output_shape in func.tags and name != "index"
            if not (by_values or isinstance(error, NotImplementedError) or func.namespace != "aten"):
                raise
            if not values.can_fill(inputs):
                raise SteptimeError(f"the shape of {name}'s result depends on values that a dry run lacks") from None
        else:
            return self._outcomes[key], NotImplemented
        self._depends_on_values(name, inputs)
        filled = values.with_values(args), {name: values.with_values(value) for name, value in kwargs.items()}
        result = func(*filled[0], **filled[1])
        # A result may be a view of a larger buffer, or of another result.
        result = shapes.map_tensors(lambda tensor: tensor.clone(), result)
        return shapes.describe(func, args, kwargs, result, self._is_gpu), result

    def _unmasked(self, facts: OperatorFacts, args: Sequence[Any]) -> Sequence[Any]:
        if facts.name != "index" and args[2].numel() == 1:
            # torch runs this as masked_fill, whose work does not depend on the mask.
            return args
        self._depends_on_values("indexing by a mask", [index for index in args[1] if index is not None])
        return (args[0], values.without_masks(args[1]), *args[2:])

    def _depends_on_values(self, name: str, inputs: Sequence[Tensor]) -> None:
        if any(map(on_device, inputs)):
            self.recorder.sync()
        if any(state_of(tensor).guessed for tensor in inputs):
            self.recorder.guessed_shape(name)

    def _read(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """An operator that gives Python a value."""
        tensors = shapes.tensors_in(args)
        self.recorder.read(tensors)
        if not any(state_of(tensor).is_fake for tensor in tensors):
            return func(*args, **kwargs)
        if len(tensors) > 1:
            return tensors[0].shape == tensors[1].shape
        return 1.0 if tensors[0].is_floating_point() else func(*args)

    def _build(self, template: Any, facts: OperatorFacts, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        if isinstance(template, NewTensor):
            return values.stand_in(template, facts.name, shapes.name_arguments(facts, args, kwargs), self._fakes)
        if isinstance(template, SameTensor):
            tensor: Any = inputs[template.place]
            if tensor.shape != template.shape.size:
                tensor.set_(self._fakes.make(template.shape, template.shape.span_bytes))
            return tensor
        if isinstance(template, list | tuple):
            return type(template)(self._build(item, facts, args, kwargs, inputs) for item in template)
        return template

    def _account(
        self,
        facts: OperatorFacts,
        call: OperatorCall | None,
        inputs: list[Tensor],
        states: list[StorageState],
        new: list[Tensor],
        changed: list[Tensor],
    ) -> None:
        recorder = self.recorder
        from_device = any(state.allocation for state in states)
        if not self._is_gpu:
            to_device = from_device = True
        elif facts.name == "copy_":
            to_device, from_device = (state.allocation is not None for state in states)
        elif self._to_device is not None:
            to_device = self._to_device
        else:
            # Autograd's formulas make their zeros beside the gradient.
            to_device = from_device or (not inputs and recorder.in_backward)
        if from_device != to_device and facts.name in ("copy_", "_to_copy"):
            call = OperatorCall("copy to or from the host", (HostCopy(float((new or changed)[0].nbytes)),))
            if from_device:
                recorder.read(inputs[-1:])
        elif not to_device:
            return
        elif from_device and facts.name not in _CROSS_DEVICES:
            # torch's C++ code makes its temporaries on the host here, where it would make them beside the operands.
            strays = [tensor for tensor, state in zip(inputs, states, strict=True) if not state.allocation]
            new = [*(tensor for tensor in strays if tensor.ndim), *new]
        recorder.launch(call, new if to_device else ())


def _is_cheap(
    facts: OperatorFacts, outcome: CallOutcome, inputs: list[Tensor], states: list[StorageState], weighted: list[Tensor]
) -> bool:
    return (
        not any(state.is_fake for state in states)
        and facts.name not in _LOSS_SCALING
        and all(values.is_small(new.shape.dtype, new.elements) for new in outcome.new)
        and all(values.is_small(tensor.dtype, tensor.numel()) for tensor in inputs)
        # Real arithmetic on weights would make an answer depend on the seed, and can overflow.
        and all(tensor.numel() <= 1 for tensor in weighted)
    )
