"""Megatron-LM and Megatron Bridge: Transformer Engine's kernels, and the overlaps that NVIDIA's recipes turn on."""

from collections.abc import Iterator
from itertools import groupby

from steptime.graph.data_parallel import Scheme
from steptime.graph.engines.base import Launching
from steptime.graph.engines.pretraining import PretrainingEngine, option_words, pretraining_constants
from steptime.graph.parallel import Parallelism
from steptime.graph.pipeline import even_chunks
from steptime.graph.recompute import Recompute
from steptime.graph.setup import Kernels, PassSetup, has_flash
from steptime.spec.architecture import Architecture
from steptime.spec.blocks import Experts
from steptime.spec.case import Train
from steptime.spec.constant import Constant
from steptime.spec.device import Device, device_of
from steptime.spec.dtypes import PRECISIONS
from steptime.spec.errors import SteptimeError


class Megatron(PretrainingEngine):
    name = "megatron"
    constants = (
        *pretraining_constants(name, dispatch_us=35),
        Constant("megatron_experts_us", "us", 2500, 0.5, "engine", "Host time to route a layer's tokens, in one pass."),
    )
    supported = (
        ("sharding", ("zero1", "ddp", "fsdp")),
        ("attention", ("flash", "flash3", "sdpa", "eager")),
        ("method", ("full", "lora")),
        ("offload", ("none", "optimizer", "activations")),
        ("optimizer", ("adamw-fused", "adamw", "sgd")),
    )

    def check(self, case: Train, architecture: Architecture, device: Device) -> None:
        super().check(case, architecture, device)
        if case.sharding == "fsdp" and case.pipeline_parallel > 1:
            raise SteptimeError("megatron's fsdp does not run in a pipeline; use sharding zero1")
        if architecture.has_experts and case.tensor_parallel > 1 and not case.sequence_parallel:
            raise SteptimeError("megatron needs sequence_parallel for experts under tensor_parallel")

    def scheme(self, case: Train, replicas: float) -> Scheme:
        """Gradients are summed in fp32 in one buffer (main_grad), which the distributed optimizer reduces in place."""
        if case.sharding == "fsdp" and replicas > 1:
            return Scheme(replicas, replicas, replicas, gathers=True, reduces_always=True, gradient_size=4)
        shards = 1 if case.sharding == "ddp" else replicas
        return Scheme(1, 1, shards, gathers=False, reduces_always=False, gradient_size=4, flat_buffers="overlapped")

    def kernels(self, case: Train, device: Device) -> Kernels:
        """Transformer Engine picks the attention kernel itself: cuDNN's from Hopper on, and FlashAttention before."""
        attention = {"flash3": "flash3", "eager": "eager"}.get(case.attention, "cudnn")
        return Kernels(
            norm="fused",
            rope="fused",
            activation="fused",
            joins_projections=True,
            attention=attention if has_flash(device, PRECISIONS[case.precision].activations) else "eager",
            experts="permuted",
            fp8_casts="fused",
            regathers_input=True,
            overlapped_axes=("tp", "cp") if case.sequence_parallel else ("cp",),
            bookkeeping=6,
        )

    def loss(self, case: Train) -> str:
        return "in_place" if case.loss == "plain" else case.loss

    def recompute(self, case: Train) -> Recompute:
        if case.checkpointing == "selective":
            return "attention"
        return "whole" if case.checkpointing else "none"

    def launching(self, case: Train, model: Architecture, setup: PassSetup, scheme: Scheme) -> Launching:
        expert_layers = sum(count for layer, count in model.layers if isinstance(layer.feed_forward, Experts))
        return super().launching(case, model, setup, scheme)._replace(each_pass={"megatron_experts_us": expert_layers})

    def assumptions(self, case: Train, parallel: Parallelism) -> Iterator[str]:
        yield "Gradients are summed in fp32. Their reduction and the gather of new weights overlap compute."
        if parallel.sequence_parallel:
            yield "Tensor parallelism's transfers overlap its matmuls (--tp-comm-overlap)."
        if parallel.ep > 1:
            yield "Experts are not split by tensor parallelism, and a token travels once to each node (DeepEP)."

    def launch_flags(self, case: Train, architecture: Architecture) -> list[str]:
        stages = case.pipeline_parallel * case.virtual_stages
        even = architecture.depth % stages == 0
        recompute = {"none": None, "attention": "selective", "whole": "full"}[self.recompute(case)]
        splits_tokens, fsdp = case.sequence_parallel and case.tensor_parallel > 1, case.sharding == "fsdp"
        options: dict[str, object] = {
            "tensor-model-parallel-size": case.tensor_parallel,
            "pipeline-model-parallel-size": case.pipeline_parallel,
            "num-virtual-stages-per-pipeline-rank": even and case.virtual_stages > 1 and case.virtual_stages,
            "pipeline-model-parallel-layout": None if even else _layout(architecture.depth, stages),
            "context-parallel-size": case.context_parallel,
            "sequence-parallel": splits_tokens,
            "tp-comm-overlap": splits_tokens,
            "micro-batch-size": case.batch,
            "global-batch-size": case.batch * case.accumulation * case.data_parallel,
            "seq-length": case.seq,
            "use-distributed-optimizer": case.sharding != "ddp",
            "use-megatron-fsdp": fsdp,
            # Its FSDP shards nothing unless told to, and starts with no other format of checkpoint.
            "data-parallel-sharding-strategy": fsdp and "optim_grads_params",
            "ckpt-format": fsdp and "fsdp_dtensor",
            "overlap-grad-reduce": True,
            "overlap-param-gather": case.sharding != "ddp",
            "recompute-granularity": recompute,
            "recompute-method": recompute == "full" and "uniform",
            "recompute-num-layers": recompute == "full" and "1",
            "fp16" if case.precision.endswith("fp16") else "bf16": case.precision not in ("fp32", "tf32"),
            "fp8-format": case.precision == "fp8" and "hybrid",
            "fp8-param-gather": case.precision == "fp8" and case.sharding != "ddp",
        }
        if architecture.has_experts:
            options |= {"expert-model-parallel-size": case.expert_parallel, "moe-grouped-gemm": True}
            options |= {"moe-permute-fusion": True}
        if case.expert_parallel > 1:
            options |= {"expert-tensor-parallel-size": "1", "moe-token-dispatcher-type": "flex"}
            # Both backends take only fp32 scores, and only HybridEP uses NVLink between nodes.
            backend = "hybridep" if device_of(case).nvlink_domain else "deepep"
            options |= {"moe-flex-dispatcher-backend": backend, "moe-router-dtype": "fp32"}
        return option_words(options)


def _layout(depth: int, stages: int) -> str:
    """E is the embedding, t a layer and L the loss (transformer/pipeline_parallel_layer_layout.py)."""
    chunks = ["t" * size for size in even_chunks(depth, stages)]
    runs = ((chunk, len(list(equal))) for chunk, equal in groupby(chunks[1:-1]))
    middle = "".join(f"({chunk}|)*{count}" if chunk and count > 1 else f"{chunk}|" * count for chunk, count in runs)
    return f"E{chunks[0]}|{middle}{chunks[-1]}L"


ENGINE = Megatron()
