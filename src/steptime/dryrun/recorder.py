"""Collects a dry run's calls and allocations, cuts them into steps, and ends the run once it has enough."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from steptime.dryrun.recording import OperatorCall, QueuedCall, RecordedStep, Recording, Segment, Site, Target
from steptime.dryrun.sites import Sites, current_line
from steptime.dryrun.storages import Ledger, label, on_device, state_of
from steptime.spec.errors import SteptimeError

_MAX_LINES_NAMED = 3
_LEFT_ON_HOST = "The code leaves its model on the CPU. It is priced as if the model and its inputs were on the GPU."


class StepRecorder:
    def __init__(self, target: Target, steps: int, finish: Callable[[Recording], NoReturn]) -> None:
        self._target, self._wanted, self._finish = target, steps, finish
        self._asked = {"is_gpu"}
        self.ledger, self._sites = Ledger(target.is_gpu), Sites()
        self.steps: list[RecordedStep] = []
        self.assumptions: dict[str, None] = {}
        self.warnings: dict[str, None] = {}
        #: Whether the code has made an optimizer. Without one, each backward pass ends a step.
        self.has_optimizer = False
        self.uses_trainer = False
        #: Modules were made since the last forward pass, so what ran since then was their set-up.
        self.building = True
        self._phase = "forward"
        self._first_optimizer: Callable[[], Optimizer | None] = lambda: None
        self._models: weakref.WeakSet[Module] = weakref.WeakSet()
        self._params = 0
        self._synced = False
        self._guessed_reads: dict[str, None] = {}
        self._guessed_shapes: dict[str, None] = {}
        self._begin_step()

    def ask(self, fact: str) -> Any:
        self._asked.add(fact)
        return getattr(self._target, fact)

    def assume(self, sentence: str) -> None:
        self.assumptions[sentence] = None

    def warn(self, sentence: str) -> None:
        self.warnings[sentence] = None

    @property
    def in_backward(self) -> bool:
        return self._phase == "backward"

    def launch(self, call: OperatorCall | None, new: Sequence[Tensor] = ()) -> None:
        site = self._sites.here(self.in_backward)
        if self._phase == "optimizer":
            site = site._replace(module="optimizer")
        elif self._phase == "forward" or self._sites.stack:
            self._sites.remember(site)
        for tensor in new:
            self.place(tensor, "optimizer" if self._phase == "optimizer" else "activations", site)
        if call:
            if self._synced or not self._segments or self._segments[-1].phase != self._phase:
                self._segments.append(Segment(self._phase, [], self._synced))
                self._synced = False
            self._segments[-1].calls.append(QueuedCall(call, site, self.in_backward and bool(self._sites.stack)))

    def place(self, tensor: Tensor, part: str, site: Site) -> None:
        state = state_of(tensor)
        if not state.allocation:
            phase = "setup" if self.building else self._phase
            state.ledger = self.ledger
            state.allocation = self.ledger.allocate(tensor.untyped_storage().nbytes(), part, site, phase)

    def sync(self) -> None:
        if self._target.is_gpu:
            self._synced = True
            self._syncs[current_line()] += 1

    def read(self, tensors: Sequence[Tensor]) -> None:
        """The host takes these tensors' values."""
        if any(map(on_device, tensors)):
            self.sync()
        if self._sites.stack and any(state_of(tensor).guessed for tensor in tensors):
            self._guessed_reads[current_line()] = None

    def guessed_shape(self, operator: str) -> None:
        self._guessed_shapes[f"{operator} at {current_line()}"] = None

    @contextmanager
    def in_module(self, module: Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[None]:
        sites = self._sites
        if module not in sites.names:
            sites.learn(module)
            self._register_model(module)
        if not sites.stack and self._phase == "forward":
            self._begin_forward(module, kwargs.get("input_ids", args[0] if args else None))
        sites.stack.append(sites.names[module])
        try:
            yield
        finally:
            sites.stack.pop()

    @contextmanager
    def backward_pass(self) -> Iterator[None]:
        before, self._phase, self.building = self._phase, "backward", False
        # A model may take a gradient inside its own forward.
        stack, self._sites.stack = self._sites.stack, []
        try:
            yield
        finally:
            self._phase, self._sites.stack = before, stack
        if before != "backward" and not stack:
            self._backward_passes += 1
            if not self.has_optimizer:
                self.assume("No torch optimizer was made, so each backward pass counts as a step.")
                self.end_step()

    def before_update(self, optimizer: Optimizer, *_: Any) -> None:
        self._phase, self.has_optimizer = "optimizer", True
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        label(weights, "weights")
        label([weight.grad for weight in weights], "gradients")
        updated = sum(weight.grad is not None for weight in weights)
        # A fused step spends a third as long on each tensor, as the constant that prices it says.
        self._optimizer_tensors += updated // 3 if optimizer.defaults.get("fused") else updated

    def after_update(self, optimizer: Optimizer, *_: Any) -> None:
        """With several optimizers, a step runs from one update by the first to its next."""
        self._phase = "forward"
        label([value for state in optimizer.state.values() for value in state.values()], "optimizer")
        if self._first_optimizer() is None:
            self._first_optimizer = weakref.ref(optimizer)
        if self._first_optimizer() is optimizer and self._backward_passes:
            self.end_step()

    def end_step(self) -> None:
        for model in self._models:
            label([weight.grad for weight in model.parameters()], "gradients")
        walked = sum(len(list(model.modules())) for model in self._models) if self.uses_trainer else 0
        self.steps.append(
            RecordedStep(
                segments=self._segments,
                backward_passes=self._backward_passes,
                token_shapes=self._token_shapes,
                syncs=dict(self._syncs),
                optimizer_tensors=self._optimizer_tensors,
                walked_modules=walked,
            )
        )
        self._begin_step()
        if len(self.steps) > self._wanted:
            self.finish()

    def finish(self) -> NoReturn:
        if not self.steps:
            self.warn("No optimizer took a step, so all the work on the device is priced as one step.")
            self.end_step()
        elif len(self.steps) == 1:
            self.warn("Only one step ran. Later ones need more memory, since the optimizer's state exists by then.")
        steps = self.steps[1:] or self.steps
        if not all(step.segments for step in steps):
            raise SteptimeError("the code ran nothing on the device; call a model, or move tensors with .to('cuda')")
        if self._guessed_shapes:
            self.warn(
                f"Shapes depend on the weights in {_first_few(self._guessed_shapes)}. Choices such as experts are"
                " taken to be even, and other masks to select everything."
            )
        if self._guessed_reads:
            self.warn(
                f"The model reads values that depend on the weights at {_first_few(self._guessed_reads)}, and got"
                " stand-ins. A branch on them may go the other way."
            )
        self._finish(
            Recording(
                steps=steps,
                at_peak=self.ledger.at_peak(),
                peak_phase=self.ledger.peak_phase,
                params=self._params,
                asked=frozenset(self._asked),
                assumptions=tuple(self.assumptions),
                warnings=tuple(self.warnings),
            )
        )

    def _begin_step(self) -> None:
        self._segments: list[Segment] = []
        self._token_shapes: list[tuple[int, int]] = []
        self._syncs: Counter[str] = Counter()
        self._backward_passes = self._optimizer_tensors = 0
        self._synced = False

    def _begin_forward(self, module: Module, ids: Any) -> None:
        if module in self._models:
            if self.building and not self._backward_passes:
                self._begin_step()
            self.building = False
            if isinstance(ids, Tensor) and ids.ndim == 2 and ids.dtype in (torch.int64, torch.int32):
                self._token_shapes.append((ids.shape[0], ids.shape[1]))

    def _register_model(self, model: Module) -> None:
        """Count a model's weights, and put it on the device if the code has put nothing there."""
        weights = list(model.parameters())
        if not weights or self._sites.stack:
            return
        self._models.add(model)
        self._params = sum({id(w): w.numel() for known in self._models for w in known.parameters()}.values())
        left_on_host = not any(map(on_device, weights))
        if left_on_host and self._target.is_gpu:
            if self.ledger.live_bytes and _LEFT_ON_HOST not in self.warnings:
                self.warn(f"{type(model).__name__} runs on the host, and that time is not counted.")
                return
            self.warn(_LEFT_ON_HOST)
        for module in model.modules():
            name = self._sites.names[module]
            own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
            for tensor in own if left_on_host or not self._target.is_gpu else ():
                self.place(tensor, "weights", Site(name, ""))
            label(own, "weights", name)


def _first_few(places: dict[str, None]) -> str:
    first, rest = list(places)[:_MAX_LINES_NAMED], len(places) - _MAX_LINES_NAMED
    return ", ".join(first) + (f" and {rest} more" if rest > 0 else "")
