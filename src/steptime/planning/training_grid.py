"""The set-ups that a training plan chooses among: GPU counts, their splits of a step, sharding and checkpointing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import isqrt, lcm, prod
from typing import Literal, NamedTuple

from steptime.planning.request import PlanRequest
from steptime.planning.space import axis, check_size, size_axis
from steptime.spec.case import GPUS_PER_NODE, Train
from steptime.spec.errors import SteptimeError
from steptime.spec.fields import choices

GPU_COUNTS = (1, 2, 4, 8, 16, 32, 64)
# As many as Llama 3.1 405B was trained on.
MAX_GPUS = 16_384
MICRO_BATCHES = (1, 2, 4, 8, 16, 32, 64, 128)
# zero1 saves less memory than zero2 for about the same traffic, and zero3 is DeepSpeed's fsdp.
SHARDINGS = ("ddp", "zero2", "fsdp")
DEFAULT_GLOBAL_BATCH = 128
SEARCHED = ("gpus", "batch", "accumulation", "sharding", "checkpointing")

Checkpointing = bool | Literal["selective"]


@dataclass(frozen=True)
class TrainingGrid:
    #: For each count of GPUs and nodes, its pairs of micro-batch and accumulation, smallest micro-batch first.
    splits: dict[tuple[int, int | None], list[tuple[int, int]]]
    shardings: list[str]
    checkpointings: list[Checkpointing]


class GpuRoles(NamedTuple):
    """What the given fields make of a count of GPUs. These planners keep such fields, and never search them."""

    #: That share one replica's micro-batch.
    replica_gpus: int
    expert_parallel: int
    #: That only generate.
    generation_gpus: int

    @classmethod
    def of(cls, fields: Mapping[str, object]) -> "GpuRoles":
        def size(name: str, default: int = 1) -> int:
            if len(choices(name, fields.get(name))) > 1:
                raise SteptimeError(f"{name} is not searched for a fine-tuning engine; make a plan for each value")
            try:
                return size_axis(fields, name, [default])[0]
            except SteptimeError as error:
                raise SteptimeError(str(error).replace("gpus", name, 1)) from None

        replica_gpus = prod(map(size, ("tensor_parallel", "pipeline_parallel", "context_parallel")))
        generates = "grpo" in choices("objective", fields.get("objective"))
        return cls(replica_gpus, size("expert_parallel"), size("generation_gpus", 0) if generates else 0)

    @property
    def fewest_gpus(self) -> int:
        return self.generation_gpus + lcm(self.replica_gpus, self.expert_parallel)

    def replicas(self, gpus: int) -> int:
        """0 where the GPUs do not divide into them."""
        replicas, rest = divmod(gpus - self.generation_gpus, self.replica_gpus)
        return 0 if rest else max(replicas, 0)


def further_counts(request: PlanRequest) -> list[int]:
    """GPU counts beyond the usual ones. Those that share out a global batch are part of a node, or whole nodes."""
    if (global_batch := request.global_batch) is None:
        counts = [2**power for power in range(MAX_GPUS.bit_length())]
    else:
        possible = (*range(1, GPUS_PER_NODE), *range(GPUS_PER_NODE, MAX_GPUS + 1, GPUS_PER_NODE))
        roles = GpuRoles.of(request.fields)
        counts = [gpus for gpus in possible if (replicas := roles.replicas(gpus)) and global_batch % replicas == 0]
    return [gpus for gpus in counts if gpus not in GPU_COUNTS]


def grid_of(request: PlanRequest, sizes: Sequence[tuple[int, int | None]]) -> TrainingGrid:
    fields, global_batch = request.fields, request.global_batch
    batches, accumulations = (axis(Train, fields, name, ()) for name in ("batch", "accumulation"))
    shardings = axis(Train, fields, "sharding", SHARDINGS)
    checkpointings = axis(Train, fields, "checkpointing", (False, True))
    settings = {"sharding": len(shardings), "checkpointing": len(checkpointings)}
    if global_batch is None:
        # Nothing thins these lists, so their product is checked before it is built.
        counts = {"gpus": len(sizes), "batch": len(batches) or 1, "accumulation": len(accumulations) or 1}
        check_size(request, SEARCHED, counts | settings)
    roles = GpuRoles.of(fields)
    splits = {
        size: sorted(_splits(replicas, batches, accumulations, global_batch))
        for size in sizes
        if (replicas := roles.replicas(size[0]))
    }
    check_size(request, SEARCHED, {"splits of a step": sum(map(len, splits.values())), **settings})
    return TrainingGrid({size: pairs for size, pairs in splits.items() if pairs}, shardings, checkpointings)


def _splits(
    replicas: int, batches: list[int], accumulations: list[int], global_batch: int | None
) -> list[tuple[int, int]]:
    if global_batch is None and accumulations:
        return list(product(batches or MICRO_BATCHES, accumulations))
    if global_batch is None:
        batches = batches or [
            batch for batch in MICRO_BATCHES if batch == 1 or replicas * batch <= DEFAULT_GLOBAL_BATCH
        ]
        return [(batch, -(-DEFAULT_GLOBAL_BATCH // (replicas * batch))) for batch in batches]
    share, rest = divmod(global_batch, replicas)
    small = [] if rest else [divisor for divisor in range(1, isqrt(share) + 1) if share % divisor == 0]
    pairs = {pair for divisor in small for pair in ((divisor, share // divisor), (share // divisor, divisor))}
    return [(b, a) for b, a in pairs if (not batches or b in batches) and (not accumulations or a in accumulations)]
