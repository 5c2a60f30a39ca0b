"""What measuring needs to know about a training engine."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from steptime.measurement.timer import Rule
from steptime.spec.case import Train
from steptime.spec.result import Result

#: These can update FSDP's shards, and weights in host memory.
TORCH_OPTIMIZERS = ("adamw", "adamw-fused", "sgd")
#: Every engine runs these as given, or they only describe the machine or the job.
COMMON_FIELDS = frozenset(
    {"kind", "name", "model", "engine", "engine_version", "price", "tokens", "samples", "epochs"}
    | {"device", "memory_gb", "host", "gpus", "nodes", "network_gbit", "nvlink_domain"}
    | {"method", "batch", "seq", "accumulation", "mean_seq", "packing", "eval_batch", "compile", "autocast"}
    | {"lora_rank", "lora_targets", "lora_dropout"}
)


class TrainRunner(NamedTuple):
    """A field that neither this nor `COMMON_FIELDS` names is refused unless it has its default."""

    #: Takes the case, when to stop timing, and whether to load real weights. It imports torch when called.
    measure: Callable[[Train, Rule, bool], Result]
    #: Fields of which it runs every value.
    fields: tuple[str, ...]
    #: Fields of which it runs only these values.
    choices: Mapping[str, tuple[object, ...]]
    #: Why it cannot run a combination of those on a type of device.
    refusals: Callable[[Train, str], Iterable[str]]
    #: The extra, and the module of that name, that it needs besides `measure`.
    extra: str | None = None
    can_trace: bool = False


def uses_fsdp(case: Train) -> bool:
    """Offloading parameters is FSDP's work even on one GPU."""
    return case.offload == "parameters" or (case.gpus > 1 and case.sharding in ("zero2", "fsdp", "zero3"))
