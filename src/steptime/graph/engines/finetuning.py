"""What the fine-tuning tools share. Each is transformers and peft with defaults and a few kernels of its own."""

from abc import abstractmethod

from steptime.graph.data_parallel import Scheme
from steptime.graph.engines.base import Launching, Remarks
from steptime.graph.engines.transformers.train import TransformersTraining
from steptime.graph.setup import Kernels, PassSetup
from steptime.graph.weights import Weights
from steptime.spec.architecture import Architecture
from steptime.spec.case import Train
from steptime.spec.constant import Constant
from steptime.spec.device import Device
from steptime.spec.dtypes import PRECISIONS

_EMULATED = (
    "This GPU has no bf16 arithmetic, so torch emulates it, more slowly than fp32. fp16 is several times faster."
)


class FineTuningEngine(TransformersTraining):
    # On a V100, cuBLAS reaches 9.6 TFLOP/s in bf16 and 14.0 in fp32 (lablup/mlxcel, issue 1654).
    constants: tuple[Constant, ...] = (
        Constant("emulated_bf16_ratio", "ratio", 1.46, 0.2, "engine", "An emulated bf16 matmul against one in fp32."),
    )
    upcasts_for_qlora = all_linear_reaches_experts = False
    #: What it trains unless told.
    method = "full"
    evaluates_through_loss = False

    @abstractmethod
    def own_defaults(self, case: Train, method: str, architecture: Architecture, device: Device) -> dict[str, object]:
        """`method` is the case's, or the engine's own."""

    def defaults(self, case: Train, architecture: Architecture, device: Device) -> dict[str, object]:
        given = case.model_fields_set
        method = case.method if "method" in given else self.method
        # Launched on several GPUs with no further settings, Trainer replicates the model.
        found: dict[str, object] = {"method": method, "sharding": "ddp", "autocast": True}
        found |= super().defaults(case, architecture, device) | self.own_defaults(case, method, architecture, device)
        if not device.supports("bf16"):
            found["precision"] = str(found.get("precision", "bf16")).replace("bf16", "fp16")
        if case.mean_seq and "seq" not in given:
            # A sample cannot be longer than the cap, and the field's own default is known to hold it.
            found.pop("seq", None)
        if case.tokens:
            found.pop("epochs", None)
        if case.optimizer_in_backward:
            found.pop("accumulation", None)
        return found

    def precision(self, case: Train) -> str:
        """FSDP and DeepSpeed keep fp32 weights only as shards, and run the passes on 16-bit ones with no autocast."""
        is_sharded = case.gpus > 1 and case.sharding != "ddp" and case.method == "full"
        return case.precision.replace("amp-", "mixed-") if is_sharded else case.precision

    def scheme(self, case: Train, replicas: float) -> Scheme:
        """accelerate's FSDP2 casts the fp32 shards into each gather."""
        scheme = super().scheme(case, replicas)
        is_fsdp2 = scheme.weight_shards > 1 and case.sharding != "zero3" and not self.is_legacy(case)
        return scheme._replace(casts_weights=is_fsdp2 and case.method == "full" and not case.updates_on_host)

    def matmul(self, case: Train, device: Device) -> str:
        """Autocast goes ahead on a GPU from before Ampere."""
        matmul = super().matmul(case, device)
        return "fp32" if matmul == "bf16" and device.type == "gpu" and not device.supports("bf16") else matmul

    def kernels(self, case: Train, architecture: Architecture, device: Device, weight_dtype: str) -> Kernels:
        # Trainer drops the model's outputs before the backward pass. A preference loss holds two models' at once.
        return (
            super()
            .kernels(case, architecture, device, weight_dtype)
            ._replace(keeps_logits=case.objective != "sft", evaluates_through_loss=self.evaluates_through_loss)
        )

    def launching(self, case: Train, model: Architecture, setup: PassSetup, scheme: Scheme) -> Launching:
        launching = super().launching(case, model, setup, scheme)
        if setup.matmul == PRECISIONS[case.precision].matmul:
            return launching
        return launching._replace(ratios=(("matmul", "emulated_bf16_ratio"), ("experts", "emulated_bf16_ratio")))

    def remarks(
        self, case: Train, architecture: Architecture, setup: PassSetup, scheme: Scheme, weights: Weights
    ) -> Remarks:
        remarks = super().remarks(case, architecture, setup, scheme, weights)
        if setup.matmul == PRECISIONS[case.precision].matmul:
            return remarks
        return remarks._replace(warnings=(_EMULATED, *remarks.warnings))
