"""Unsloth over TRL's trainers, from models/ and kernels/ in unsloth 2026.10."""

from steptime.graph.data_parallel import Scheme
from steptime.graph.engines.base import Launching, RolloutHabits
from steptime.graph.engines.finetuning import FineTuningEngine
from steptime.graph.recompute import Recompute
from steptime.graph.setup import PassSetup, has_flash
from steptime.graph.weights import linear_modules
from steptime.spec.architecture import Architecture
from steptime.spec.case import Train
from steptime.spec.constant import Constant
from steptime.spec.device import Device

# Below this length, its checkpoints stay on the GPU.
_OFFLOADS_FROM_TOKENS = 512


class Unsloth(FineTuningEngine):
    name = "unsloth"
    method = "qlora"
    modern_since = (2026, 2)
    all_linear_reaches_experts = evaluates_through_loss = quantizes_experts = True
    rollout_habits = RolloutHabits(
        "transformers", 0.5, sleep_mode=False, reference=False, steps_aside=False, shares_weights=True
    )
    # A host-bound Qwen3-0.6B is reported at 17,000 to 22,000 tokens/s over four kinds of GPU, hence the small spreads.
    constants = (
        Constant("unsloth_dispatch_us", "us", 17, 0.25, "engine", "Host time for each kernel that it launches."),
        Constant("unsloth_linear_us", "us", 150, 0.25, "engine", "Its Python around a linear layer, in one pass."),
    )

    def own_defaults(self, case: Train, method: str, architecture: Architecture, device: Device) -> dict[str, object]:
        offloads = device.type == "gpu" and case.seq >= _OFFLOADS_FROM_TOKENS
        checkpoints = case.checkpointing or "checkpointing" not in case.model_fields_set
        return {
            "batch": 4,
            "accumulation": 2,
            "epochs": 3,
            "checkpointing": True,
            "offload": "activations" if offloads and checkpoints else "none",
            "optimizer": "adamw-8bit",
            "loss": "fused",
            "fused_kernels": True,
            "fused_lora": True,
            "quantize_experts": not self.is_legacy(case),
        } | ({"attention": "flash"} if has_flash(device, "bf16") else {})

    def loss(self, case: Train) -> str:
        return "budgeted" if case.loss == "fused" else case.loss

    def recompute(self, case: Train) -> Recompute:
        """Its checkpoint is reentrant."""
        return "whole" if case.checkpointing is True else super().recompute(case)

    def launching(self, case: Train, model: Architecture, setup: PassSetup, scheme: Scheme) -> Launching:
        linears = sum(count * len(list(linear_modules(layer))) for layer, count in model.layers)
        launching = super().launching(case, model, setup, scheme)
        dispatch = "unsloth_dispatch_us"
        return launching._replace(forward=dispatch, backward=dispatch, each_pass={"unsloth_linear_us": linears})


ENGINE = Unsloth()
