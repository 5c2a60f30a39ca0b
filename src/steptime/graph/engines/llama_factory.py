"""LLaMA-Factory, from hparams/ and model/ in llamafactory 0.9.5."""

from steptime.graph.engines.finetuning import FineTuningEngine
from steptime.graph.setup import Kernels, has_flash
from steptime.spec.architecture import Architecture
from steptime.spec.case import Train
from steptime.spec.device import Device


class LlamaFactory(FineTuningEngine):
    name = "llama-factory"
    method = "lora"
    modern_since = (0, 9, 5)

    def own_defaults(self, case: Train, method: str, architecture: Architecture, device: Device) -> dict[str, object]:
        # It upcasts whatever trains, which in a full run is every weight.
        precision = "amp-bf16" if method == "full" else "bf16"
        return {"precision": precision, "batch": 8, "epochs": 3, "checkpointing": True, "lora_rank": 8}

    def kernels(self, case: Train, architecture: Architecture, device: Device, weight_dtype: str) -> Kernels:
        kernels = super().kernels(case, architecture, device, weight_dtype)
        # model_utils/attention.py gives gpt-oss this kernel whatever was asked for.
        if architecture.family == "gpt_oss" and has_flash(device, "bf16"):
            return kernels._replace(attention="flash3")
        return kernels


ENGINE = LlamaFactory()
