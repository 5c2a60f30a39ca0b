"""torchtune 0.6: its own layers and loop over FSDP2. It has no defaults, so these are its shipped configs' values."""

from steptime.graph.data_parallel import Scheme
from steptime.graph.engines.finetuning import FineTuningEngine
from steptime.graph.graph import HostWork
from steptime.graph.setup import Kernels
from steptime.graph.weights import Weights
from steptime.spec.architecture import Architecture
from steptime.spec.case import Train
from steptime.spec.device import Device


class Torchtune(FineTuningEngine):
    name = "torchtune"
    # It never ran on transformers, and its recipes are FSDP2's.
    modern_since = (0,)

    def own_defaults(self, case: Train, method: str, architecture: Architecture, device: Device) -> dict[str, object]:
        loss = "chunked" if case.objective == "sft" else "plain"
        return {"batch": 2, "sharding": "fsdp", "checkpointing": True, "loss": loss, "lora_rank": 8, "autocast": False}

    def loss(self, case: Train) -> str:
        return "split" if case.loss == "chunked" else case.loss

    def scheme(self, case: Train, replicas: float) -> Scheme:
        """Its configs for full runs name both tables under custom_sharded_layers."""
        return super().scheme(case, replicas)._replace(tables_apart=case.method == "full")

    def syncs_each_batch(self, case: Train) -> bool:
        return True

    def adapter_dtype(self, case: Train, weight_dtype: str, scheme: Scheme) -> str:
        return weight_dtype

    def kernels(self, case: Train, architecture: Architecture, device: Device, weight_dtype: str) -> Kernels:
        kernels = super().kernels(case, architecture, device, weight_dtype)
        # Packed rows go through flex attention, which skips the blocks that the samples' mask hides.
        uses_flex = case.packing and kernels.attention == "sdpa" and kernels.has_flash
        return kernels._replace(attention="flash") if uses_flex else kernels

    def between_micro_steps(self, weights: Weights) -> HostWork:
        return {"micro_step_us": 1}

    def loaded_copies(self, case: Train) -> float:
        """Its processes map the same files."""
        return min(super().loaded_copies(case), 1)


ENGINE = Torchtune()
