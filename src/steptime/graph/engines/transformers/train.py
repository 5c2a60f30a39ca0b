"""Training with transformers and peft in a plain loop, or under Trainer."""

from steptime.graph.data_parallel import Scheme, sharded_within
from steptime.graph.engines.base import Remarks, RolloutHabits, TrainEngine
from steptime.graph.engines.transformers.train_notes import assumptions_of, warnings_of
from steptime.graph.graph import HostWork
from steptime.graph.setup import Kernels, PassSetup, check_flash, has_flash, has_grouped_mm, lacks_sdpa
from steptime.graph.storage import IN_LAYERS, UNQUANTIZED, Storage, Unpacking
from steptime.graph.weights import Weights, adapters_of
from steptime.spec.architecture import Architecture
from steptime.spec.case import Train
from steptime.spec.device import Device
from steptime.spec.dtypes import PRECISIONS
from steptime.spec.errors import SteptimeError

# bitsandbytes writes out the scales, in two kernels, and then the whole 16-bit weight, in both passes.
_NF4 = Storage("nf4", IN_LAYERS | {"router"}, unpacking=Unpacking(("nf4",), scale_kernels=2))
# Positions, the rotary tables and the shifted labels.
_EAGER_BOOKKEEPING, _COMPILED_BOOKKEEPING = 16, 2


class TransformersTraining(TrainEngine):
    name = "transformers"
    # Those of TRL's GRPOConfig.
    rollout_habits = RolloutHabits("transformers", 0.3, sleep_mode=False, reference=False, steps_aside=False)

    def defaults(self, case: Train, architecture: Architecture, device: Device) -> dict[str, object]:
        if not (lacks_sdpa(architecture) and device.type == "gpu"):
            return {}
        return {"attention": "flash" if has_flash(device, PRECISIONS[case.precision].activations) else "eager"}

    def scheme(self, case: Train, replicas: float) -> Scheme:
        gpus, mode = sharded_within(case, replicas), case.sharding.replace("hsdp", "fsdp") if replicas > 1 else "ddp"
        shards_weights, adapted = mode in ("fsdp", "zero3"), case.method != "full"
        # Trainer skips the reduction while it accumulates (no_sync), so FSDP keeps whole gradients. DeepSpeed does not.
        reduces_always = mode in ("zero2", "zero3") or case.offload in ("optimizer", "parameters")
        deferred = mode == "fsdp" and case.micro_steps > 1 and not reduces_always
        return Scheme(
            weight_shards=gpus if shards_weights else 1,
            gradient_shards=1 if mode in ("ddp", "zero1") or deferred else gpus,
            optimizer_shards=1 if mode == "ddp" else gpus,
            gathers=shards_weights or case.offload == "parameters",
            reduces_always=reduces_always,
            adapter_units=adapted,
            keeps_checkpoints=mode == "fsdp" and adapted and bool(case.checkpointing),
            stream_pools=mode == "fsdp" and case.offload != "parameters",
        )

    def setup(self, case: Train, architecture: Architecture, device: Device, scheme: Scheme) -> PassSetup:
        formats, quantized = PRECISIONS[case.precision], case.method == "qlora"
        if case.pipeline_parallel > 1:
            raise SteptimeError(f"{self.name} has no pipeline_parallel; use engine megatron, torchtitan or nanotron")
        if case.attention in ("flash", "flash3"):
            check_flash(device, formats.activations)
        if quantized and case.precision == "fp8":
            raise SteptimeError("qlora multiplies in 16 bits after unpacking its weights; use precision bf16")
        weight_dtype = formats.weights
        if quantized:
            # prepare_model_for_kbit_training makes all else fp32. Sharding needs one format, so it is skipped.
            weight_dtype = formats.activations if scheme.gathers else "fp32"
        adapters = None
        if case.method != "full":
            # peft keeps adapters in fp32 unless the engine holds a master copy or needs one format.
            dtype = weight_dtype if formats.master_copy or quantized else "fp32"
            adapters = adapters_of(architecture, case.lora_targets, case.lora_rank, case.lora_dropout > 0, dtype)
        return PassSetup(
            self.kernels(case, architecture, device, weight_dtype),
            dtype=formats.activations,
            matmul=formats.matmul,
            weight_dtype=weight_dtype,
            storage=_NF4 if quantized else UNQUANTIZED,
            training=True,
            trains_weights=adapters is None,
            adapters=adapters,
            autocast=case.autocast,
        )

    def kernels(self, case: Train, architecture: Architecture, device: Device, weight_dtype: str) -> Kernels:
        kernels = Kernels(
            attention="eager" if case.attention == "sdpa" and lacks_sdpa(architecture) else case.attention,
            has_flash=has_flash(device, PRECISIONS[case.precision].activations),
            experts="grouped" if has_grouped_mm(device, weight_dtype) else "looped",
            bookkeeping=_COMPILED_BOOKKEEPING if case.compile else _EAGER_BOOKKEEPING,
        )
        return kernels.under_compile() if case.compile else kernels

    def between_micro_steps(self, weights: Weights) -> HostWork:
        # Trainer waits for the loss, then walks the modules to count FLOPs and again in model.train().
        return {"micro_step_us": 1, "module_walk_us": weights.modules}

    def remarks(
        self, case: Train, architecture: Architecture, setup: PassSetup, scheme: Scheme, weights: Weights
    ) -> Remarks:
        return Remarks(
            assumptions_of(case, architecture, setup, scheme), warnings_of(case, architecture, setup, weights)
        )


ENGINE = TransformersTraining()
