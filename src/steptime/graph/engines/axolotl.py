"""Axolotl, from utils/schemas/, loaders/ and kernels/ in axolotl 0.21."""

from steptime.graph.engines.finetuning import FineTuningEngine
from steptime.spec.architecture import Architecture
from steptime.spec.case import Train
from steptime.spec.device import Device


class Axolotl(FineTuningEngine):
    name = "axolotl"
    modern_since = (0, 14)
    evaluates_through_loss = gathers_whole_reference = quantizes_experts = True

    def own_defaults(self, case: Train, method: str, architecture: Architecture, device: Device) -> dict[str, object]:
        is_supervised = case.objective == "sft"
        return {
            "seq": 512,
            "lora_rank": 8,
            # As in lora_kernels_auto_enable.
            "fused_lora": is_supervised and case.quantization != "int8" and not self.is_legacy(case),
            # The other objectives run in TRL's trainers.
            "loss": "plain" if is_supervised else "chunked",
        }

    def loss(self, case: Train) -> str:
        if case.loss != "chunked":
            return case.loss
        return "split" if case.objective == "sft" else "tiled"


ENGINE = Axolotl()
