"""Finds the smallest changes that make a case fit."""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import Any

from steptime.graph.engines import generate_engine, train_engine
from steptime.graph.shard import splits_over
from steptime.graph.workloads.generate import replica_of
from steptime.prediction.job import Job, prepare
from steptime.prediction.layout_remedies import keeping_samples, wider_layouts
from steptime.spec.case import Case, Generate, Serve, Train
from steptime.spec.device import load_device
from steptime.spec.engines import TRAIN_ENGINES
from steptime.spec.errors import SteptimeError

Change = dict[str, Any]
#: Settings of one thing, from the mildest to the strongest.
Knob = list[Change]

MOST_REMEDIES = 5
MOST_CHANGES = 2
MOST_GPUS = 16_384


def find_remedies(job: Job, fits: Callable[[Case, Change], bool]) -> list[Change]:
    """Sets of changes with nothing to spare. Those that leave the job's result and hardware alone come first."""
    case = job.case
    if isinstance(case, Train):
        groups = _runnable(case, _free_train_knobs(job, case)), _runnable(case, _costly_train_knobs(job, case))
    elif isinstance(case, Generate):
        groups = _free_generate_knobs(case), _costly_generate_knobs(job, case)
    elif isinstance(case, Serve):
        groups = _free_serve_knobs(case), _costly_serve_knobs(job, case)
    else:
        return []
    free, costly = (list(filter(None, knobs)) for knobs in groups)
    found = _free_remedies(case, free, fits)
    # Beside a free remedy, a costly one is worth naming only if it is enough by itself.
    helpers = [] if found else free
    found += filter(None, (_mildest(case, [*helpers, knob], fits) for knob in costly))
    return found[:MOST_REMEDIES] or list(filter(None, [_mildest(case, free + costly, fits)]))


def _free_remedies(case: Case, knobs: Sequence[Knob], fits: Callable[[Case, Change], bool]) -> list[Change]:
    """The smallest sets of knobs that are enough."""
    if not (fallback := _mildest(case, knobs, fits)):
        return []
    for size in range(1, MOST_CHANGES + 1):
        if found := list(filter(None, (_mildest(case, subset, fits) for subset in combinations(knobs, size)))):
            return found
    return [fallback]


def _mildest(case: Case, knobs: Sequence[Knob], fits: Callable[[Case, Change], bool]) -> Change | None:
    """Turn every knob fully, then turn each back as far as the case still fits, the most drastic first."""

    def merged(settings: Sequence[Change]) -> Change:
        change = {name: value for setting in settings for name, value in setting.items()}
        return keeping_samples(case, change) if isinstance(case, Train) else change

    chosen = [knob[-1] for knob in knobs]
    if not fits(case, merged(chosen)):
        return None
    for index, knob in reversed(list(enumerate(knobs))):
        trials = ([*chosen[:index], setting, *chosen[index + 1 :]] for setting in ({}, *knob))
        chosen = next(trial for trial in trials if fits(case, merged(trial)))
    return merged(chosen)


def _runnable(case: Train, knobs: Iterator[Knob]) -> Iterator[Knob]:
    """Without the strongest settings that the engine refuses, since one of those would hide every other remedy."""
    for knob in knobs:
        while knob and not _runs(case, keeping_samples(case, knob[-1])):
            knob.pop()
        yield knob


def _runs(case: Train, change: Change) -> bool:
    try:
        prepare(case.replace(**change))
    except SteptimeError:
        return False
    return True


def _free_train_knobs(job: Job, case: Train) -> Iterator[Knob]:
    """The same hardware trains the same model."""
    yield [{"eval_batch": size} for size in _halvings(case.eval_batch or 1)]
    yield [{"optimizer": "adamw-fused"}] * (case.optimizer == "adamw")
    yield [{"attention": "flash"}] * (
        case.attention == "eager" and job.device.supports("bf16") and "32" not in case.precision
    )
    yield [{"sync_each_batch": True}] * (case.sharding == "fsdp" and case.gpus > 1 and case.accumulation > 1)
    yield [{"loss": "chunked"}] * (case.loss == "plain")
    yield [{"batch": size} for size in range(min(case.batch // 2, 64), 0, -1) if case.batch % size == 0]
    yield [{"checkpointing": True}] * (case.checkpointing is not True)
    if case.gpus > 1 and not TRAIN_ENGINES[case.engine].is_large_scale:
        yield [{"sharding": mode} for mode in ("fsdp", "zero3") if case.sharding not in (mode, "zero3")]
    yield wider_layouts(job, case)


def _costly_train_knobs(job: Job, case: Train) -> Iterator[Knob]:
    yield [{"precision": case.precision[4:]}] * (case.precision.startswith("amp-") and case.method != "full")
    if job.architecture and job.architecture.has_experts and train_engine(case.engine).quantizes_experts:
        yield [{"quantize_experts": True}] * (case.method == "qlora" and not case.quantize_experts)
    yield [{"optimizer": "adamw-8bit"}] * (case.optimizer in ("adamw", "adamw-fused") and case.method == "full")
    yield [{"method": method} for method in {"full": ("lora", "qlora"), "lora": ("qlora",)}.get(case.method, ())]
    yield _more_gpus(case, [case.gpus * 2**power for power in range(1, 11) if case.gpus * 2**power <= MOST_GPUS])
    yield _larger_devices(job)
    yield [{"offload": "optimizer"}] * (case.offload == "none" and case.method == "full")
    yield [{"seq": seq} for seq in _halvings(case.seq) if seq >= max(case.mean_seq or 0, 128)]


def _free_generate_knobs(case: Generate) -> Iterator[Knob]:
    request = case.prompt + case.new_tokens
    yield [
        {"max_len": size} for size in (*_halvings(case.max_len or 1), request) if request <= size < (case.max_len or 0)
    ]
    # Too large a share fails as surely as too small a one.
    yield [{"memory_utilization": 0.95 if case.memory_utilization < 0.95 else 0.9}] * case.is_server
    yield [{"batch": size} for size in _halvings(case.batch)]


def _costly_generate_knobs(job: Job, case: Generate) -> Iterator[Knob]:
    assert job.architecture
    own = generate_engine(case.engine).remedies(case, replica_of(case, job.architecture, job.device))
    if own is not None:
        yield from own
        return
    yield [{"kv_dtype": "fp8"}] * (case.is_server and case.kv_dtype != "fp8")
    sizes = [case.gpus * 2**power for power in range(1, 6)]
    yield _more_gpus(case, [gpus for gpus in sizes if splits_over(job.architecture, gpus)])
    yield _larger_devices(job)
    yield [
        {"quantization": kind} for kind in ("int8", "int4") if case.quantization not in (kind, "int4", "nvfp4", "mxfp4")
    ]


def _free_serve_knobs(case: Serve) -> Iterator[Knob]:
    request = 0 if case.trace else case.prompt + case.new_tokens
    # With a trace, a shorter max_len would turn requests away.
    lengths = (*_halvings(case.max_len), request) if case.max_len and request else ()
    yield [{"max_len": size} for size in lengths if request <= size < (case.max_len or 0)]
    yield [{"memory_utilization": share} for share in (0.9, 0.95) if share != case.memory_utilization]


def _costly_serve_knobs(job: Job, case: Serve) -> Iterator[Knob]:
    yield [{"kv_dtype": "fp8"}] if case.kv_dtype != "fp8" else []
    wider = _more_gpus(case, [case.gpus * 2**power for power in range(1, 6)])
    if "tensor_parallel" in case.model_fields_set:
        others = case.data_parallel * case.pipeline_parallel
        wider = [change | {"tensor_parallel": change["gpus"] // others} for change in wider]
    yield wider
    yield _larger_devices(job)
    yield [{"quantization": kind} for kind in ("fp8", "int4") if case.quantization in (None, "none")]


def _more_gpus(case: Case, counts: Sequence[int]) -> Knob:
    return [{"gpus": gpus} | ({"nodes": None} if case.nodes else {}) for gpus in counts]


def _larger_devices(job: Job) -> Knob:
    """GPUs that are commonly rented, by memory."""
    names = ("l4", "l40s", "a100-sxm-80gb", "h200-sxm", "b200")
    larger = [device for device in map(load_device, names) if device.memory_mib > 1.05 * job.device.memory_mib]
    # These belong to the device that they were given for.
    forget = {name: None for name in ("price", "host", "memory_gb") if getattr(job.case, name) is not None}
    return [{"device": device.name} | forget for device in larger]


def _halvings(size: int) -> list[int]:
    return [size >> shift for shift in range(1, size.bit_length())]
