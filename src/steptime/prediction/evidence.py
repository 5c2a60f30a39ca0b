"""What a fit has seen, and how far off it was on rows that it had not."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

from steptime.ops.collective import COLLECTIVES
from steptime.prediction.constants import Constants
from steptime.prediction.cost.common import Array
from steptime.spec.architecture import Architecture
from steptime.spec.case import Case, Op
from steptime.spec.device import Device

#: The label of rows that name no host.
UNNAMED_HOST = "unnamed"

Ranges = dict[str, tuple[float, float]]
Seen = dict[str, tuple[str, ...]]


class Prepared(Protocol):
    """A case whose names are resolved, such as a `Job`."""

    @property
    def case(self) -> Any: ...
    @property
    def device(self) -> Device: ...
    @property
    def architecture(self) -> Architecture | None: ...


class Timed(Protocol):
    """Prepared cases whose times are a function of the constants, such as a `Timeline`."""

    def metrics(self, constants: Constants) -> Mapping[str, Array]:
        """Each timing metric for each case, NaN where it does not apply."""


@dataclass(frozen=True, slots=True)
class Evidence:
    """The rows of one workload and engine on one device in one host."""

    workload: str
    device: str
    host: str
    rows: int
    #: Mean absolute error on held-out rows, as a share.
    error: float
    #: 90% of held-out times lie within this factor of the prediction.
    spread: float
    #: The least and greatest of each of `scales`.
    ranges: Ranges
    #: The values that occurred of each of `traits`.
    seen: Seen
    #: The spread when whole models are held out, if there were several.
    new_model_spread: float | None = None
    #: Empty for operators.
    engine: str = ""
    #: The spread of each measured metric, for a workload that has several.
    spreads: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class BlindErrors:
    """One public source's runs of one workload and engine, predicted with no host by a fit that never saw them."""

    workload: str
    engine: str
    source: str
    rows: int
    #: Median absolute error, as a share.
    error: float
    #: For each metric, the deciles of the log error that unknown host constants do not account for.
    deciles: dict[str, tuple[float, ...]]
    ranges: Ranges
    #: As in `Evidence`, with the devices and their types.
    seen: Seen


class KindOfEvidence(NamedTuple):
    """What tells the cases of one kind apart."""

    #: Fields whose value changes which mechanisms matter. A case need not have them all.
    choices: tuple[str, ...]
    #: Fields that are sizes.
    sizes: tuple[str, ...] = ()
    #: Metrics that are the inverse of another, and so have its errors.
    inverses: Mapping[str, str] = {}


KINDS = {
    "op": KindOfEvidence(("op", "backend", "timer")),
    "train": KindOfEvidence(
        ("method", "phase", "attention", "optimizer", "loss", "offload", "compile", "checkpointing", "objective"),
        ("tensor_parallel", "pipeline_parallel", "context_parallel", "expert_parallel"),
        {"tokens_per_s": "step_ms"},
    ),
    "generate": KindOfEvidence(("compile", "backend"), ("batch",), {"tokens_per_s": "tpot_ms"}),
    "serve": KindOfEvidence((), ("concurrency",)),
}


def workload_of(case: Case) -> str:
    """Cases that share their mechanisms, and so their errors."""
    if not isinstance(case, Op):
        return case.kind
    if case.op in ("gemm", "gemv"):
        return "gemm"
    return "attention" if case.op == "attention" else "collective" if case.op in COLLECTIVES else "row-wise"


def engine_name(case: Case) -> str:
    return str(case.__dict__.get("engine", ""))


def error_metric(kind: str, metric: str) -> str:
    """The name under which this metric's errors are kept."""
    return KINDS[kind].inverses.get(metric, metric)


def is_rate(metric: str) -> bool:
    return metric.endswith(("_per_s", "gbps", "gflops"))


def model_key(architecture: Architecture) -> str:
    """Tells models apart however they were named."""
    return f"{architecture.family}-{architecture.params / 1e9:.3g}b"


def deciding_fields(kind: str) -> tuple[str, ...]:
    """Cases of one model that agree in these have the same workload, engine, `traits` and GPUs."""
    return (
        *KINDS[kind].choices,
        "engine",
        "precision",
        "quantization",
        "sharding",
        "head_dim",
        "phase",
        "gpus",
        "nodes",
    )


def traits(job: Prepared) -> dict[str, str]:
    """The choices that change which mechanisms matter."""
    case, architecture, values = job.case, job.architecture, job.case.__dict__
    found = {name: str(values[name]).lower() for name in KINDS[case.kind].choices if values.get(name) is not None}
    found["precision"] = case.precision.replace("fp16", "bf16")
    if values.get("op") == "attention":
        found |= {"head_dim": str(case.head_dim), "phase": case.phase}
    if "sharding" in values and case.gpus > 1:
        found["sharding"] = case.sharding
    if architecture is None:
        # A user's own script runs a model that no measurement had.
        return found if case.kind == "op" else found | dict.fromkeys(("model", "family", "blocks"), "unknown")
    if "quantization" in values:
        found["quantization"] = case.quantization or architecture.quantization or "none"
    return found | _model_traits(architecture)


@lru_cache(maxsize=256)
def _model_traits(architecture: Architecture) -> dict[str, str]:
    blocks = {type(block).__name__ for layer, _ in architecture.layers for block in (layer.mixer, layer.feed_forward)}
    return {"model": model_key(architecture), "family": architecture.family, "blocks": "+".join(sorted(blocks))}


def scales(job: Any) -> dict[str, float]:
    """The sizes beyond whose measured range a prediction extrapolates."""
    case, values = job.case, job.case.__dict__
    found: dict[str, float] = {"gpus": case.gpus, "nodes": case.node_count}
    if case.kind == "op":
        return found | {"bytes": job.graph.memory.peak_bytes}
    if job.architecture:
        found["params"] = job.architecture.params
    found |= {name: values[name] for name in KINDS[case.kind].sizes if values.get(name)}
    if "seq" in values:
        found["tokens"] = case.batch * case.seq
    elif not values.get("trace"):
        found["tokens"] = case.prompt + case.new_tokens
    return found


def ranges_of(jobs: Iterable[Prepared]) -> Ranges:
    sizes = _gathered(map(scales, jobs))
    return {name: (float(f"{min(own):.4g}"), float(f"{max(own):.4g}")) for name, own in sizes.items()}


def seen_in(choices: Iterable[dict[str, str]]) -> Seen:
    return {name: tuple(sorted(set(own))) for name, own in sorted(_gathered(choices).items())}


def _gathered(records: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    values: dict[str, list[Any]] = {}
    for record in records:
        for name, value in record.items():
            values.setdefault(name, []).append(value)
    return values
