"""torchtitan: PyTorch's own FSDP2, DTensor and pipelining, with each layer compiled by itself."""

import json
from collections.abc import Iterator
from itertools import accumulate, pairwise
from math import gcd

from steptime.graph.data_parallel import Scheme, sharded_within
from steptime.graph.engines.base import is_older
from steptime.graph.engines.pretraining import PretrainingEngine, pretraining_constants
from steptime.graph.parallel import Parallelism
from steptime.graph.setup import Kernels, has_flash, prefers_cudnn
from steptime.spec.architecture import Architecture
from steptime.spec.case import Train
from steptime.spec.device import Device
from steptime.spec.dtypes import PRECISIONS
from steptime.spec.errors import SteptimeError

_REMAT = {False: "None", True: "FullActivationRematConfig()", "selective": "DefaultActivationRematConfig()"}


class Torchtitan(PretrainingEngine):
    name = "torchtitan"
    compiles = True
    constants = pretraining_constants(name, dispatch_us=20)
    supported = (
        ("sharding", ("fsdp", "hsdp", "ddp")),
        ("method", ("full", "lora")),
        ("offload", ("none", "parameters")),
        ("optimizer", ("adamw-fused", "adamw")),
    )

    def defaults(self, case: Train, architecture: Architecture, device: Device) -> dict[str, object]:
        """Release 0.4 runs variable-length attention on the newest FlashAttention that the GPU has."""
        found = super().defaults(case, architecture, device)
        if is_older(case.engine_version, 0, 4) or not has_flash(device, PRECISIONS[case.precision].activations):
            return found
        return found | {"attention": "flash3" if device.generation in ("hopper", "blackwell") else "flash"}

    def check(self, case: Train, architecture: Architecture, device: Device) -> None:
        """The rules of config/validation.py and config/parallelism.py."""
        super().check(case, architecture, device)
        tp, ep = case.tensor_parallel, case.expert_parallel
        if architecture.tied and case.pipeline_parallel > 1:
            raise SteptimeError("torchtitan cannot pipeline a model with tied embeddings; set pipeline_parallel to 1")
        if architecture.has_experts and ep < tp and not is_older(case.engine_version, 0, 4):
            raise SteptimeError(f"torchtitan needs expert_parallel to be at least tensor_parallel, {tp}")
        for layer, _ in architecture.layers:
            if (kv_heads := getattr(layer.mixer, "kv_heads", 0)) % tp:
                raise SteptimeError(f"torchtitan needs tensor_parallel to divide the model's {kv_heads} KV heads")
        if (sharers := _shard_degree(case) * case.context_parallel * tp) % ep:
            raise SteptimeError(f"expert_parallel {ep} must divide the {sharers} GPUs that share one copy; use fsdp")

    def scheme(self, case: Train, replicas: float) -> Scheme:
        """FSDP2 keeps fp32 shards, gathers them in 16 bits, and reduces their gradients in fp32."""
        shards = 1 if case.sharding == "ddp" else sharded_within(case, replicas)
        if shards == 1:
            return Scheme(1, 1, 1, gathers=case.offload == "parameters", reduces_always=False, gradient_size=4)
        if case.pipeline_parallel > 1:
            # A pipeline gathers once a step, and reduces only after its last micro-batch (reshard_after_forward).
            return Scheme(1, 1, shards, gathers=False, reduces_always=False, gradient_size=4, flat_buffers="overlapped")
        return Scheme(shards, shards, shards, gathers=True, reduces_always=True, gradient_size=4, casts_weights=True)

    def kernels(self, case: Train, device: Device) -> Kernels:
        dtype = PRECISIONS[case.precision].activations
        kernels = Kernels(
            # nn.RMSNorm is one kernel.
            norm="fused",
            attention=case.attention,
            has_flash=has_flash(device, dtype),
            # Releases that ran SDPA chose its flash backend, except on Blackwell.
            prefers_cudnn=device.generation == "blackwell" and prefers_cudnn(device, dtype),
            experts="permuted",
            # Async TP needs the compiler.
            overlapped_axes=("tp",) if case.compile and case.sequence_parallel else (),
            bookkeeping=2,
        )
        return kernels.under_compile() if case.compile else kernels

    def assumptions(self, case: Train, parallel: Parallelism) -> Iterator[str]:
        if case.checkpointing == "selective":
            yield (
                "Selective checkpointing keeps the outputs of attention and of every other matmul, as before release"
                " 0.4. From 0.4 on, that takes a list of regions to save; the default saves more."
            )
        if case.compile and parallel.sequence_parallel:
            yield "Tensor parallelism's transfers overlap its matmuls (async TP)."

    def launch_flags(self, case: Train, architecture: Architecture) -> list[str]:
        """Release 0.4 takes a Python recipe and no flags, so these are the keys of its config."""
        shard_degree, tokens = _shard_degree(case), case.batch * case.seq
        settings: dict[str, object] = {
            "parallelism.data_parallel_shard_degree": shard_degree,
            "parallelism.data_parallel_replicate_degree": case.data_parallel // shard_degree,
            "parallelism.tensor_parallel_degree": case.tensor_parallel,
            "parallelism.context_parallel_degree": case.context_parallel,
            "parallelism.pipeline_parallel_degree": case.pipeline_parallel,
            "parallelism.expert_parallel_degree": case.expert_parallel,
            "training.max_context_length": case.seq,
            "training.num_tokens_per_microbatch_per_dp_rank": tokens,
            "training.num_tokens_per_train_step": tokens * case.accumulation * case.data_parallel,
        }
        # By default it would keep some of each layer and recompute the rest.
        settings["activation_remat"] = _REMAT[case.checkpointing]
        if case.tensor_parallel > 1:
            settings["parallelism.enable_sequence_parallel"] = case.sequence_parallel
        if case.context_parallel > 1:
            settings["parallelism.context_parallel_load_balancer"] = "HeadTailCPLoadBalancer.Config()"
        if case.pipeline_parallel > 1:
            settings["parallelism.num_pp_microbatches"] = case.accumulation
            schedule = "Interleaved1F1B" if case.virtual_stages > 1 else "1F1B"
            settings["parallelism.pipeline_parallel_schedule"] = schedule
            settings |= _stage_settings(self.chunk_sizes(case, architecture))
        return [f"{key}={value}" for key, value in settings.items()]


def _shard_degree(case: Train) -> int:
    """It counts the context-parallel ranks apart, though they shard the weights too."""
    shards = 1 if case.sharding == "ddp" else round(sharded_within(case, case.data_parallel * case.context_parallel))
    return gcd(max(shards // case.context_parallel, 1), case.data_parallel)


def _stage_settings(sizes: list[int]) -> dict[str, object]:
    """Left to itself, it counts the embedding and the head as layers (distributed/pipeline_parallel.py)."""
    prefix = "parallelism.pipeline_parallel_"
    if len(set(sizes)) == 1:
        return {
            f"{prefix}layers_per_stage": sizes[0],
            f"{prefix}first_stage_less_layers": 0,
            f"{prefix}last_stage_less_layers": 0,
        }
    bounds = pairwise(accumulate(sizes, initial=0))
    parts = [[f"layers.{number}" for number in range(start, end)] for start, end in bounds]
    parts[0].insert(0, "tok_embeddings")
    parts[-1] += ["norm", "lm_head"]
    return {f"{prefix}module_fqns_per_model_part": json.dumps(parts, separators=(",", ":"))}


ENGINE = Torchtitan()
