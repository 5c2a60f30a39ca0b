"""A model as one GPU of an inference engine holds it."""

from dataclasses import dataclass
from functools import cached_property

from steptime.graph.cache import RequestCache, request_cache
from steptime.graph.passes import InferencePass, inference_pass
from steptime.graph.setup import PassSetup
from steptime.spec.architecture import Architecture
from steptime.spec.device import Device


@dataclass(frozen=True, eq=False)
class Replica:
    """Compared by identity, which makes it a cheap cache key."""

    #: The whole model, and this GPU's share of it.
    architecture: Architecture
    model: Architecture
    device: Device
    setup: PassSetup
    weight_bytes: float

    @cached_property
    def request(self) -> RequestCache:
        return request_cache(self.model, self.setup)

    @cached_property
    def forward(self) -> InferencePass:
        return inference_pass(self.model, self.setup)
