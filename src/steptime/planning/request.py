"""What a planner is asked, and the split of a question into the workloads that it holds."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from math import prod

from steptime.planning.limits import Limits
from steptime.planning.prices import Prices
from steptime.prediction.profile import Profile
from steptime.spec.errors import SteptimeError
from steptime.spec.fields import choices

#: Fields that say where and how a job runs, so that a plan may pick among their listed values. Every other field says
#: what the job is, and a plan that picked among those would answer for the easiest job alone.
CHOICE_FIELDS = frozenset(
    {"device", "host", "gpus", "nodes", "batch", "accumulation", "sharding", "checkpointing", "offload"}
    | {"engine", "backend", "method", "precision", "autocast", "quantization", "kv_dtype", "memory_utilization"}
    | {"attention", "optimizer", "loss", "compile", "packing", "fused_kernels"}
    | {"tensor_parallel", "pipeline_parallel", "virtual_stages", "context_parallel", "expert_parallel"}
    | {"data_parallel", "sequence_parallel", "replicas", "max_batch", "max_batch_tokens"}
    | {"prefill_replicas", "prefill_gpus", "prefill_tensor_parallel", "prefill_data_parallel"}
    | {"prefill_expert_parallel"}
    | {"gpu_layers", "cpu_experts", "ubatch"}
)
MAX_WORKLOADS = 20


@dataclass(frozen=True)
class PlanRequest:
    """One workload to plan."""

    #: As `spec.fields.expand` takes them. Only those in `CHOICE_FIELDS` have several values.
    fields: Mapping[str, object]
    limits: Limits
    prices: Prices
    profile: Profile
    #: Sequences in an optimizer step.
    global_batch: int | None = None
    #: Requests a second.
    rate: float | None = None
    #: How many workloads were asked for together. They share the limit on a search's size.
    workload_count: int = 1


def listed(fields: Mapping[str, object]) -> dict[str, list[object]]:
    """The fields that have several values, with those values."""
    values = {name: list(dict.fromkeys(choices(name, value))) for name, value in fields.items()}
    return {name: each for name, each in values.items() if len(each) > 1}


def split_workloads(fields: Mapping[str, object], apart: Iterable[str] = ()) -> list[dict[str, object]]:
    """Each combination of the listed values that say what the job is. With no such list, one empty combination.

    The choices in `apart` count as such values too.
    """
    searched = CHOICE_FIELDS.difference(apart)
    needs = {name: values for name, values in listed(fields).items() if name not in searched}
    if (count := prod(map(len, needs.values()))) > MAX_WORKLOADS:
        raise SteptimeError(
            f"the lists for {', '.join(needs)} make {count:,} workloads, and each needs a plan of its own;"
            f" give at most {MAX_WORKLOADS}"
        )
    return [dict(zip(needs, values, strict=True)) for values in product(*needs.values())]
