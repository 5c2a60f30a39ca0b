"""One decode step over fixed tensors, and the fastest way to repeat it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from steptime.runtime import cuda_graph
from steptime.runtime.cpp.library import CallTape
from steptime.runtime.native import decoder
from steptime.runtime.native.kernels import DecoderKernels
from steptime.runtime.native.sampling import Sampling
from steptime.runtime.native.weights import Model


class DecodeStep:
    """Changes its tensors in place, and reads none on the host."""

    def __init__(self, model: Model, ops: DecoderKernels, batch: int, capacity: int, sampling: Sampling) -> None:
        self.model, self.ops, self.sampling = model, ops, sampling
        self.cache = decoder.new_cache(model, batch, capacity)
        self.tokens = torch.zeros((batch, 1), dtype=torch.int64, device=model.device)
        # Two rows of one tensor, so that one kernel advances both.
        self._counters = torch.zeros((2, batch), dtype=torch.int64, device=model.device)
        self._positions, self._lengths = self._counters[0].unsqueeze(1), self._counters[1]
        self._lengths.fill_(1)
        self._draws = sampling.draws(batch, capacity + 1).to(model.device)

    def start_at(self, lengths: Tensor) -> None:
        """As if `forward` had just taken in the last of each sequence's `lengths` tokens."""
        self._counters.copy_(torch.stack((lengths - 1, lengths)))

    def forward(self) -> Tensor:
        hidden = decoder.hidden_states(self.model, self.ops, self.cache, self.tokens, self._positions, self._lengths)
        return decoder.logits(self.model, self.ops, hidden)[:, 0]

    def advance(self, logits: Tensor) -> Tensor:
        """Choose the next tokens from `logits`, which it returns."""
        self._counters += 1
        if self.sampling.temperature:
            self.tokens.copy_(self.sampling.choose(logits, self._draws.gather(1, self._positions)))
        elif logits.is_cpu:
            # torch's argmax is not vectorised, and would take 6% of a small model's step.
            logits.float().numpy().argmax(1, keepdims=True, out=self.tokens.numpy())
        else:
            torch.argmax(logits, -1, keepdim=True, out=self.tokens)
        return logits


class StepReplay(NamedTuple):
    #: CUDA graph, tape or eager.
    mode: str
    #: Runs a step, and returns its logits.
    replay: Callable[[], Tensor]


def record(step: DecodeStep, backends: set[str], *, compile: bool) -> StepReplay:
    """This may run the step. What that leaves in the cache, a prefill overwrites.

    The result refers to `step`, which must not refer back: weights in a cycle would stay until the collector ran.
    """
    forward = torch.compile(step.forward, fullgraph=True, dynamic=False) if compile else step.forward

    def whole_step() -> Tensor:
        return step.advance(forward())

    if step.model.device.type == "cuda":
        return StepReplay("CUDA graph", _cuda_graph(whole_step))
    # Another backend's kernel could bypass torch, and the tape would not know that it had missed it.
    if {"cpp"} <= backends <= {"cpp", "torch"}:
        tape = CallTape()
        with tape.record():
            logits = forward()
        if not tape.missed:

            def replay() -> Tensor:
                tape.replay()
                return step.advance(logits)

            return StepReplay("tape", replay)
    if compile:
        forward()
    return StepReplay("eager", whole_step)


def _cuda_graph(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    with cuda_graph.capture(warm_up=step) as graph:
        logits = step()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay
