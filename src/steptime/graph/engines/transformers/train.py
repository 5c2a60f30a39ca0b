"""Training with transformers and peft in a plain loop, or under Trainer. The fine-tuning tools all build on it."""

from steptime.graph.blocks.sdpa import may_pick_cudnn
from steptime.graph.data_parallel import Scheme, sharded_within
from steptime.graph.engines.base import Launching, Remarks, RolloutHabits, TrainEngine, is_older
from steptime.graph.engines.transformers.train_notes import assumptions_of, warnings_of
from steptime.graph.engines.transformers.train_storage import frozen_storage
from steptime.graph.graph import HostWork
from steptime.graph.setup import (
    Adapters,
    Kernels,
    PassSetup,
    check_flash,
    has_flash,
    has_grouped_mm,
    lacks_sdpa,
    prefers_cudnn,
)
from steptime.graph.storage import Storage
from steptime.graph.targets import adapters_of
from steptime.graph.weights import Weights
from steptime.spec.architecture import Architecture
from steptime.spec.case import Train
from steptime.spec.constant import Constant
from steptime.spec.device import Device
from steptime.spec.dtypes import PRECISIONS
from steptime.spec.errors import SteptimeError

# Positions, the rotary tables and the shifted labels.
_EAGER_BOOKKEEPING, _COMPILED_BOOKKEEPING = 16, 2
_CONSTANTS = (
    Constant("zero3_exposed_share", "share", 0.8, 0.3, "engine", "Of ZeRO-3's transfers, what is not hidden.", 1),
    # SDPA picks cuDNN only if torch was built with 9.15.1 or later, which its CUDA 12 wheels were not. Otherwise it
    # picks FlashAttention-2, which takes 1.8 times as long on Hopper. The prior lies midway, and spreads to both.
    Constant("sdpa_build_ratio", "ratio", 1.34, 0.23, "host", "SDPA's time against cuDNN's, where it could pick that."),
)


class TransformersTraining(TrainEngine):
    name = "transformers"
    constants: tuple[Constant, ...] = _CONSTANTS
    # Those of TRL's GRPOConfig.
    rollout_habits = RolloutHabits("transformers", 0.3, sleep_mode=False, reference=False, steps_aside=False)
    #: Its first release on transformers 5, which brought FSDP2 and stacked each layer's experts into one tensor.
    modern_since: tuple[int, ...] = (5,)
    #: It runs peft's prepare_model_for_kbit_training, which makes all but the quantised weights fp32.
    upcasts_for_qlora = True
    #: It hands all-linear to peft, which then adapts stacked experts too. Other tools list the Linear modules.
    all_linear_reaches_experts = True

    def is_legacy(self, case: Train) -> bool:
        return is_older(case.engine_version, *self.modern_since)

    def defaults(self, case: Train, architecture: Architecture, device: Device) -> dict[str, object]:
        if not (lacks_sdpa(architecture) and device.type == "gpu"):
            return {}
        return {"attention": "flash" if has_flash(device, PRECISIONS[case.precision].activations) else "eager"}

    def scheme(self, case: Train, replicas: float) -> Scheme:
        gpus, mode = sharded_within(case, replicas), case.sharding.replace("hsdp", "fsdp") if replicas > 1 else "ddp"
        shards_weights, adapted = mode in ("fsdp", "zero3"), case.method != "full"
        fsdp1, offloads_weights = mode == "fsdp" and self.is_legacy(case), "parameters" in case.offload
        reduces_always = mode in ("zero2", "zero3") or case.updates_on_host or self.syncs_each_batch(case)
        # Unless it reduces in every micro-step, FSDP keeps whole gradients.
        deferred = mode == "fsdp" and case.micro_steps > 1 and not reduces_always
        return Scheme(
            weight_shards=gpus if shards_weights else 1,
            gradient_shards=1 if mode in ("ddp", "zero1") or deferred else gpus,
            optimizer_shards=1 if mode == "ddp" else gpus,
            gathers=shards_weights or offloads_weights,
            reduces_always=reduces_always,
            adapter_units=adapted and (fsdp1 or mode != "fsdp"),
            keeps_checkpoints=fsdp1 and adapted and bool(case.checkpointing),
            stream_pools=fsdp1 and not offloads_weights,
        )

    def syncs_each_batch(self, case: Train) -> bool:
        """Trainer skips the reduction while it accumulates (no_sync), unless told not to."""
        return case.sync_each_batch

    def setup(self, case: Train, architecture: Architecture, device: Device, scheme: Scheme) -> PassSetup:
        formats, quantized = PRECISIONS[case.precision], case.method == "qlora"
        if case.pipeline_parallel > 1:
            raise SteptimeError(f"{self.name} has no pipeline_parallel; use engine megatron, torchtitan or nanotron")
        matmul = self.matmul(case, device)
        device.peak_flops(matmul)
        if case.attention in ("flash", "flash3", "cudnn"):
            check_flash(device, formats.activations)
        storage = self.storage(case, architecture)
        if storage.format and case.precision == "fp8":
            raise SteptimeError(f"{case.method} multiplies in 16 bits after unpacking its weights; use precision bf16")
        weight_dtype = formats.weights
        if quantized and scheme.gathers:
            # Sharding needs one format.
            weight_dtype = formats.activations
        elif quantized and self.upcasts_for_qlora and (storage.format_of("experts") or not architecture.has_experts):
            # With unquantised experts a loop must skip that step, which would double nearly all of the model.
            weight_dtype = "fp32"
        return PassSetup(
            self.kernels(case, architecture, device, weight_dtype),
            dtype=formats.activations,
            matmul=matmul,
            weight_dtype=weight_dtype,
            storage=storage,
            training=True,
            trains_weights=case.method == "full",
            adapters=None if case.method == "full" else self.adapters(case, architecture, weight_dtype, scheme),
            autocast=case.autocast or quantized,
        )

    def storage(self, case: Train, architecture: Architecture) -> Storage:
        return frozen_storage(case, architecture, experts_are_modules=self.is_legacy(case))

    def matmul(self, case: Train, device: Device) -> str:
        return PRECISIONS[case.precision].matmul

    def adapters(self, case: Train, architecture: Architecture, weight_dtype: str, scheme: Scheme) -> Adapters:
        # The preference trainers turn dropout off.
        dropout = case.lora_dropout > 0 and case.objective in ("sft", "grpo")
        dtype, reaches = self.adapter_dtype(case, weight_dtype, scheme), self.all_linear_reaches_experts
        return adapters_of(architecture, case.lora_targets, case.lora_rank, dropout, dtype, reaches)._replace(
            dora=case.dora,
            fused=case.fused_lora and not case.dora,
            saved_modules=frozenset(case.modules_to_save.split("+") if case.modules_to_save else ()),
        )

    def adapter_dtype(self, case: Train, weight_dtype: str, scheme: Scheme) -> str:
        """peft keeps adapters in fp32, unless the engine holds a master copy or needs one format."""
        needs_one_format = case.method == "qlora" and scheme.gathers
        return weight_dtype if PRECISIONS[case.precision].master_copy or needs_one_format else "fp32"

    def kernels(self, case: Train, architecture: Architecture, device: Device, weight_dtype: str) -> Kernels:
        dtype = PRECISIONS[case.precision].activations
        kernels = Kernels(
            attention="eager" if case.attention == "sdpa" and lacks_sdpa(architecture) else case.attention,
            has_flash=has_flash(device, dtype),
            prefers_cudnn=prefers_cudnn(device, dtype) and not self.is_legacy(case),
            experts="grouped" if has_grouped_mm(device, weight_dtype) else "looped",
            bookkeeping=_COMPILED_BOOKKEEPING if case.compile else _EAGER_BOOKKEEPING,
        )
        if case.compile:
            return kernels.under_compile()
        if case.fused_kernels:
            return kernels._replace(norm="fused", rope="fused", activation="fused")
        # The adapters' kernel for the MLP includes its activation.
        return kernels._replace(activation="fused") if case.fused_lora and case.method != "full" else kernels

    def launching(self, case: Train, model: Architecture, setup: PassSetup, scheme: Scheme) -> Launching:
        launching = super().launching(case, model, setup, scheme)
        if may_pick_cudnn(model, setup.kernels):
            launching = launching._replace(ratios=(("attention", "sdpa_build_ratio"),))
        if case.sharding == "zero3" and scheme.weight_shards > 1:
            # DeepSpeed fetches each module's weights by itself, and waits on them from the host.
            return launching._replace(exposed_by="zero3_exposed_share")
        return launching

    def between_micro_steps(self, weights: Weights) -> HostWork:
        # Trainer waits for the loss, then walks the modules to count FLOPs and again in model.train().
        return {"micro_step_us": 1, "module_walk_us": weights.modules}

    def loaded_copies(self, case: Train) -> float:
        """Under FSDP and ZeRO-1 or 2, each process loads the model on the host. Others stream it to the GPUs."""
        return 0 if case.gpus == 1 or case.sharding in ("ddp", "zero3") else case.gpus // case.node_count

    def remarks(
        self, case: Train, architecture: Architecture, setup: PassSetup, scheme: Scheme, weights: Weights
    ) -> Remarks:
        return Remarks(
            (*self.own_assumptions(case), *assumptions_of(case, architecture, setup, scheme)),
            warnings_of(case, architecture, setup, weights),
        )

    def own_assumptions(self, case: Train) -> tuple[str, ...]:
        return ()


ENGINE = TransformersTraining()
