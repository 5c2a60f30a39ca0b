"""TRL's trainers, from trainer/ and kernels/ in TRL 1.20."""

from steptime.graph.data_parallel import Scheme
from steptime.graph.engines.base import is_older
from steptime.graph.engines.finetuning import FineTuningEngine
from steptime.graph.setup import PassSetup
from steptime.graph.storage import Storage
from steptime.graph.targets import default_targets
from steptime.spec.architecture import Architecture
from steptime.spec.case import Train
from steptime.spec.device import Device


class Trl(FineTuningEngine):
    name = "trl"
    modern_since = (1,)
    all_linear_reaches_experts = evaluates_through_loss = gathers_whole_reference = True

    def own_defaults(self, case: Train, method: str, architecture: Architecture, device: Device) -> dict[str, object]:
        # Weights load in fp32 unless a dtype is named, as every example of QLoRA does.
        return {
            "precision": "bf16" if method == "qlora" else "amp-bf16",
            "batch": 8,
            "seq": 1024,
            "epochs": 3,
            "checkpointing": True,
            "loss": "plain" if is_older(case.engine_version, 1, 7) else "chunked",
            "lora_targets": default_targets(architecture),
            "lora_dropout": 0.05,
        }

    def loss(self, case: Train) -> str:
        return "tiled" if case.loss == "chunked" and not is_older(case.engine_version, 1, 20) else case.loss

    def row_multiple(self, setup: PassSetup) -> int:
        """cuDNN builds a graph for each shape, so pad_to_multiple_of keeps them few."""
        return 128 if setup.kernels.attention == "sdpa" and setup.kernels.prefers_cudnn else 1

    def storage(self, case: Train, architecture: Architecture) -> Storage:
        """Unless use_bnb_nested_quant is set, NF4 keeps an fp32 scale for each 64 weights."""
        storage = super().storage(case, architecture)
        if case.method != "qlora":
            return storage
        return storage._replace(own_bytes=0.5 + 4 / 64, unpacking=storage.unpacking._replace(scale_kernels=0))

    def adapter_dtype(self, case: Train, weight_dtype: str, scheme: Scheme) -> str:
        """On a quantised base it narrows the adapters to bf16. fp16's loss scaling needs them in fp32."""
        if case.method == "qlora" and case.precision.endswith("bf16"):
            return "bf16"
        return super().adapter_dtype(case, weight_dtype, scheme)

    def own_assumptions(self, case: Train) -> tuple[str, ...]:
        if not case.precision.startswith("amp-"):
            return ()
        return (f"Weights load in fp32, TRL's default; with a 16-bit dtype, use precision {case.precision[4:]}.",)


ENGINE = Trl()
