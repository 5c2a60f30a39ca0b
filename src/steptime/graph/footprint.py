"""The memory that a stretch of the model holds, for any batch."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from steptime.graph.batch import Batch


@dataclass(slots=True)
class Bytes:
    """So many for each token, for each query-key pair, and whatever the batch. Never changed once made."""

    token: float = 0
    pair: float = 0
    fixed: float = 0

    def __add__(self, other: "Bytes") -> "Bytes":
        return Bytes(self.token + other.token, self.pair + other.pair, self.fixed + other.fixed)

    def __mul__(self, times: float) -> "Bytes":
        return Bytes(self.token * times, self.pair * times, self.fixed * times)

    def at(self, batch: Batch) -> float:
        return self.token * batch.tokens + self.pair * batch.pairs + self.fixed


NO_BYTES = Bytes()


class Peak:
    """The largest of several sizes. Which one that is depends on the batch, so all that could be are kept."""

    def __init__(self, sizes: Iterable[Bytes]) -> None:
        self._candidates: list[tuple[float, float, float]] = []
        # In this order, a size can only be outdone in all three parts by one before it.
        for token, pair, fixed in sorted([(size.token, size.pair, size.fixed) for size in sizes], reverse=True):
            if not any(pair <= other_pair and fixed <= other_fixed for _, other_pair, other_fixed in self._candidates):
                self._candidates.append((token, pair, fixed))

    def at(self, batch: Batch) -> float:
        tokens, pairs = batch.tokens, batch.pairs
        return max([token * tokens + pair * pairs + fixed for token, pair, fixed in self._candidates], default=0)


@dataclass(slots=True)
class _Held:
    """What one step has in memory."""

    saved_so_far: Bytes
    live: Bytes
    scratch: Bytes
    waiting_bytes: float
    gradient_bytes: float
    earlier_gradient_bytes: float

    def in_backward(self, gradient_bytes: float) -> Bytes:
        return self.saved_so_far + self.scratch + Bytes(self.waiting_bytes, 0, gradient_bytes)


class Footprint:
    """Of one layer. Steps are added in forward order, so a step's backward runs while all earlier saves are live."""

    def __init__(self) -> None:
        #: The part of `saved` that is autocast's copy of trainable weights, cached for the whole forward pass.
        self.cast_bytes = 0.0
        self.gradient_bytes = 0.0
        #: For each token: outputs of sibling branches, or their gradients, that wait while the current step runs.
        self.waiting_bytes = 0.0
        #: Kept by autograd for the backward pass.
        self.saved = NO_BYTES
        self._steps: list[_Held] = []

    def add(self, saved: Bytes, live: Bytes, scratch: Bytes, gradient_bytes: float) -> None:
        self.saved += saved
        self._steps.append(_Held(self.saved, live, scratch, self.waiting_bytes, gradient_bytes, self.gradient_bytes))
        self.gradient_bytes += gradient_bytes

    @cached_property
    def inference_peak(self) -> Peak:
        """The most that is live at once without autograd, the residual stream aside."""
        return Peak(step.live + Bytes(step.waiting_bytes) for step in self._steps)

    @cached_property
    def backward_peak(self) -> Peak:
        """The most activations and scratch that are live at once in the backward pass, with one weight's gradient."""
        return Peak(step.in_backward(step.gradient_bytes) for step in self._steps)

    @cached_property
    def growing_peak(self) -> Peak:
        """The same when weight gradients are new, so that those of this and all later steps are live too."""
        return Peak(step.in_backward(self.gradient_bytes - step.earlier_gradient_bytes) for step in self._steps)

    def growing_peak_bytes(self, batch: Batch) -> float:
        return self.growing_peak.at(batch)
