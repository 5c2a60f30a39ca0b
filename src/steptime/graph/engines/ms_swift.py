"""ms-swift's sft and rlhf commands, from arguments/ and trainers/arguments.py in ms-swift 4.6."""

from math import ceil

from steptime.graph.engines.base import RolloutHabits
from steptime.graph.engines.finetuning import FineTuningEngine
from steptime.spec.architecture import Architecture
from steptime.spec.case import Train
from steptime.spec.device import Device

# It accumulates until a step has at least this many samples.
_STEP_SAMPLES = 16


class MsSwift(FineTuningEngine):
    name = "ms-swift"
    method = "lora"
    modern_since = (4,)
    rollout_habits = RolloutHabits("transformers", 0.9, sleep_mode=False, reference=True, steps_aside=False)

    def own_defaults(self, case: Train, method: str, architecture: Architecture, device: Device) -> dict[str, object]:
        return {
            "accumulation": ceil(_STEP_SAMPLES / (case.batch * case.data_parallel)),
            "epochs": 3,
            "checkpointing": True,
            "lora_rank": 8,
            "lora_dropout": 0.05,
        }


ENGINE = MsSwift()
