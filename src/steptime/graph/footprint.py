"""The memory that a stretch of the model holds, for any batch."""

from dataclasses import dataclass

from steptime.graph.batch import Batch


@dataclass(frozen=True, slots=True)
class Bytes:
    """So many for each token, for each query-key pair, and whatever the batch."""

    token: float = 0
    pair: float = 0
    fixed: float = 0

    def __add__(self, other: "Bytes") -> "Bytes":
        return Bytes(self.token + other.token, self.pair + other.pair, self.fixed + other.fixed)

    def __mul__(self, times: float) -> "Bytes":
        return Bytes(self.token * times, self.pair * times, self.fixed * times)

    def at(self, batch: Batch) -> float:
        return self.token * batch.tokens + self.pair * batch.pairs + self.fixed

    def covers(self, other: "Bytes") -> bool:
        """At least as large for every batch."""
        return self.token >= other.token and self.pair >= other.pair and self.fixed >= other.fixed


NO_BYTES = Bytes()


class Peak:
    """The largest of several sizes. Which one that is depends on the batch, so all that could be are kept."""

    def __init__(self) -> None:
        self._candidates = [NO_BYTES]

    def add(self, size: Bytes) -> None:
        if not any(kept.covers(size) for kept in self._candidates):
            self._candidates = [*(kept for kept in self._candidates if not size.covers(kept)), size]

    def at(self, batch: Batch) -> float:
        return max([size.at(batch) for size in self._candidates])


class Footprint:
    """Of one layer. Steps are added in forward order, so a step's backward runs while all earlier saves are live."""

    def __init__(self) -> None:
        #: Kept by autograd for the backward pass.
        self.saved = NO_BYTES
        #: The part of `saved` that is autocast's copy of trainable weights, cached for the whole forward pass.
        self.cast_bytes = 0.0
        self.gradient_bytes = 0.0
        #: For each token: outputs of sibling branches, or their gradients, that wait while the current step runs.
        self.waiting_bytes = 0.0
        #: The most that is live at once without autograd, the residual stream aside.
        self.inference_peak = Peak()
        #: The most activations and scratch that are live at once in the backward pass.
        self.backward_peak = Peak()
        self._peak_less_earlier_gradients = Peak()

    def add(self, saved: Bytes, live: Bytes, scratch: Bytes, gradient_bytes: float) -> None:
        waiting = Bytes(self.waiting_bytes)
        self.saved += saved
        self.inference_peak.add(live + waiting)
        in_backward = self.saved + waiting + scratch
        self.backward_peak.add(in_backward + Bytes(fixed=gradient_bytes))
        self._peak_less_earlier_gradients.add(in_backward + Bytes(fixed=-self.gradient_bytes))
        self.gradient_bytes += gradient_bytes

    def growing_peak_bytes(self, batch: Batch) -> float:
        """The backward peak when weight gradients are new, so that those of this and all later steps are live too."""
        return self._peak_less_earlier_gradients.at(batch) + self.gradient_bytes
