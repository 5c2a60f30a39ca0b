"""nanotron: 1F1B pipelines, asynchronous tensor parallelism, and gradients summed in fp32 beside 16-bit ones."""

from collections.abc import Iterator
from itertools import accumulate

from steptime.graph.data_parallel import Scheme
from steptime.graph.engines.base import Launching
from steptime.graph.engines.pretraining import PretrainingEngine, pretraining_constants
from steptime.graph.parallel import Parallelism
from steptime.graph.recompute import Recompute
from steptime.graph.setup import Kernels, PassSetup
from steptime.spec.architecture import Architecture
from steptime.spec.blocks import Mlp
from steptime.spec.case import Train
from steptime.spec.constant import Constant
from steptime.spec.device import Device
from steptime.spec.errors import SteptimeError


class Nanotron(PretrainingEngine):
    name = "nanotron"
    constants = (
        *pretraining_constants(name, dispatch_us=35),
        Constant("nanotron_collective_us", "us", 100, 0.5, "engine", "Host time to start and await a collective."),
        # On one cluster, each tensor-parallel collective took time in proportion to its ranks whenever a pipeline or
        # the collective itself spanned nodes.
        Constant("pipelined_ring_us", "us", 200, 0.8, "host", "For each rank, under such a pipeline.", quirk=True),
        Constant("spanning_ring_us", "us", 30, 0.8, "host", "For each rank, where they span nodes.", quirk=True),
    )
    supported = (
        ("sharding", ("zero1", "ddp")),
        ("attention", ("flash",)),
        ("method", ("full",)),
        ("offload", ("none",)),
        ("optimizer", ("adamw-fused", "adamw", "sgd")),
        ("loss", ("plain",)),
    )

    def check(self, case: Train, architecture: Architecture, device: Device) -> None:
        super().check(case, architecture, device)
        if case.virtual_stages > 1:
            raise SteptimeError("nanotron has no interleaved schedule, so virtual_stages must be 1")
        if case.checkpointing == "selective":
            raise SteptimeError("nanotron recomputes whole layers or none; set checkpointing to true or false")
        if case.precision == "fp8":
            raise SteptimeError("nanotron's fp8 is experimental and not modelled; use precision mixed-bf16")

    def scheme(self, case: Train, replicas: float) -> Scheme:
        """Both ways all-reduce the fp32 sums. Under ZeRO that waits for the last backward pass (trainer.py)."""
        sharded = case.sharding == "zero1"
        return Scheme(
            weight_shards=1,
            gradient_shards=1,
            optimizer_shards=replicas if sharded else 1,
            gathers=False,
            reduces_always=False,
            gradient_size=4,
            flat_buffers="exposed" if sharded else "overlapped",
            narrow_gradients=True,
        )

    def kernels(self, case: Train, device: Device) -> Kernels:
        return Kernels(
            norm="fused",
            rope="fused",
            joins_projections=True,
            attention="flash",
            experts="permuted",
            regathers_input=True,
            overlapped_axes=("tp",) if case.sequence_parallel else (),
            bookkeeping=6,
        )

    def loss(self, case: Train) -> str:
        return "shifted"

    def recompute(self, case: Train) -> Recompute:
        return "whole" if case.checkpointing else "none"

    def chunk_sizes(self, case: Train, architecture: Architecture) -> list[int]:
        """A rank takes layers until it passes its share of a rough count of weights (models/base.py, build_model)."""
        hidden, block = architecture.hidden, architecture.layers[0][0].feed_forward
        layer_cost = hidden * (4 * hidden + 3 * (block.width if isinstance(block, Mlp) else hidden))
        total = architecture.depth * layer_cost + architecture.vocab * hidden
        sizes, rank = [0] * case.pipeline_parallel, 0
        for cost in accumulate([layer_cost] * architecture.depth):
            sizes[rank] += 1
            if cost > total * (rank + 1) / len(sizes):
                rank += 1
        return sizes

    def launching(self, case: Train, model: Architecture, setup: PassSetup, scheme: Scheme) -> Launching:
        launching, parallel = super().launching(case, model, setup, scheme), setup.parallel
        # Two gathers and two scatters forward, and one more gather each backward: five in an average pass.
        collectives = 5 * model.depth if parallel.tp > 1 else 0
        host_work = {"nanotron_collective_us": collectives}
        if case.pipeline_parallel > 1 and case.node_count > 1:
            host_work["pipelined_ring_us"] = collectives * parallel.tp
        if parallel.group("tp").nodes > 1:
            host_work["spanning_ring_us"] = collectives * parallel.tp
        return launching._replace(each_pass=host_work)

    def assumptions(self, case: Train, parallel: Parallelism) -> Iterator[str]:
        yield "Gradients are summed in fp32 (accumulate_grad_in_fp32), and pipelines run 1F1B."

    def launch_flags(self, case: Train, architecture: Architecture) -> list[str]:
        """It reads a YAML file and no flags, so these are that file's keys."""
        settings: dict[str, object] = {
            "parallelism.dp": case.data_parallel,
            "parallelism.tp": case.tensor_parallel,
            "parallelism.pp": case.pipeline_parallel,
            "parallelism.pp_engine": "1f1b",
            "parallelism.tp_mode": "REDUCE_SCATTER" if case.sequence_parallel else "ALL_REDUCE",
            "parallelism.tp_linear_async_communication": str(case.sequence_parallel).lower(),
            "parallelism.recompute_layer": str(case.checkpointing).lower(),
            "optimizer.zero_stage": 1 if case.sharding == "zero1" else 0,
            "tokens.micro_batch_size": case.batch,
            "tokens.batch_accumulation_per_replica": case.accumulation,
            "tokens.sequence_length": case.seq,
        }
        for axis in ("context_parallel", "expert_parallel"):
            if (size := getattr(case, axis)) > 1:
                settings[f"parallelism.{axis}_size"] = size
        return [f"{key}={value}" for key, value in settings.items()]


ENGINE = Nanotron()
