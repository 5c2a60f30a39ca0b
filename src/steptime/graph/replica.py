"""A model as one GPU of an inference engine holds it."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from steptime.graph.cache import RequestCache, request_cache
from steptime.graph.passes import InferencePass, inference_pass
from steptime.graph.setup import PassSetup
from steptime.spec.architecture import Architecture
from steptime.spec.device import Device
from steptime.spec.dtypes import WeightFormat


@dataclass(frozen=True, eq=False)
class Replica:
    """Compared by identity, which makes it a cheap cache key."""

    #: The whole model, and this GPU's share of it.
    architecture: Architecture
    model: Architecture
    device: Device
    setup: PassSetup
    weight_bytes: float
    #: The part of `weight_bytes` that is a vision tower.
    tower_bytes: float = 0

    @cached_property
    def weight_formats(self) -> list[WeightFormat]:
        """Those of the layers' quantised weights, the commonest first."""
        weights: Counter[WeightFormat] = Counter()
        for part, stored, count in self.setup.storage.quantized_weights(self.model):
            if part != "head":
                weights[stored] += count
        return [stored for stored, _ in weights.most_common()]

    @cached_property
    def fastest_matmul(self) -> str:
        matmul = self.setup.matmul
        dtypes = [self.setup.storage.multiplied_in(stored, matmul) for stored in self.weight_formats]
        return max(dtypes, key=self.device.peak_flops, default=matmul)

    @cached_property
    def request(self) -> RequestCache:
        return request_cache(self.model, self.setup)

    @cached_property
    def forward(self) -> InferencePass:
        return inference_pass(self.model, self.setup)
