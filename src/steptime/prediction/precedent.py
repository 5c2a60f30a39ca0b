"""Finds the measurements that say most about a case's error, and what is new in the case beside them.

A host that was measured has its own held-out errors. Any other has the errors of public sources that a fit never saw.
Widths are natural logarithms of a factor.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from math import hypot, log, log2
from typing import NamedTuple

from steptime.prediction.cost.table import SLOWDOWN
from steptime.prediction.evidence import UNNAMED_HOST, BlindErrors, Evidence, Ranges, Seen
from steptime.prediction.profile import Profile
from steptime.spec.device import Device
from steptime.spec.engines import GENERATE_ENGINES, TRAIN_ENGINES

# docs/accuracy.md gives the held-out runs behind the widths for a device, a host and a model. The rest are judgement.
_UNSEEN_TRAIT = {
    "engine": 0.25, "blocks": 0.25, "offload": 0.25, "precision": 0.2, "quantization": 0.2, "op": 0.15, "timer": 0.15,
    "backend": 0.15, "compile": 0.15, "objective": 0.15, "method": 0.12, "head_dim": 0.12, "attention": 0.1,
    "phase": 0.08, "sharding": 0.06, "loss": 0.05, "family": 0.04, "optimizer": 0.04, "checkpointing": 0.04,
}  # fmt: skip
_EACH_DOUBLING = {"nodes": 0.1, "gpus": 0.06, "params": 0.025, "tokens": 0.03, "bytes": 0.02}
_EACH_OTHER_DOUBLING, _MOST_DOUBLINGS = 0.05, 4
_UNSEEN_MODEL = 0.06
_OTHER_HOST = 0.08
#: The same for llama.cpp, whose kernels change with its build and the driver.
_OTHER_BUILD = 0.2
#: When the workload was measured on another device, by where this one's kernels were.
_OTHER_DEVICE = {"here": 0.2, "relative": 0.21, "datasheet": 0.28}
#: The same beside blind errors, which already hold a change of machine.
_OTHER_DEVICE_BLIND = {"here": 0.05, "relative": 0.08, "datasheet": 0.2}
_NO_EVIDENCE = {"gpu": 0.45, "cpu": 0.8, "mps": 0.8}
# A source's runs err alike, so past this many rows it counts no more than another source.
_ROWS_OF_A_WHOLE_SOURCE = 20
# The blind width assumed before any source is seen, and the number of sources that this assumption counts as.
_PRIOR_BLIND_WIDTH, _PRIOR_BLIND_SOURCES = 0.25, 0.5
#: Stands for every metric, where they were not measured apart.
WHOLE_TIME = "time"

_NOUNS = {"train": "training", "generate": "generation", "serve": "serving", "gemm": "GEMM"}
#: What stands in for runs on a device, by where its kernels were measured.
_DEVICE_NOTES = {"here": "only its kernels were measured", "relative": "scaled from {}", "datasheet": "datasheet only"}


class Situation(NamedTuple):
    """As much of a case as decides which measurements are nearest."""

    device: Device
    host: str | None
    workload: str
    engine: str
    choices: tuple[tuple[str, str], ...]
    gpus: float
    nodes: float


class Precedent(NamedTuple):
    #: For each metric, the width that held 90% of the errors.
    widths: dict[str, float]
    #: The choices that the measurements lack, with the width that each adds.
    novelties: dict[str, float]
    ranges: Ranges
    #: The start of a sentence on the measurements.
    summary: str
    #: Where the device is among the novelties, what stands in for it.
    device_note: str = ""


@lru_cache(maxsize=4096)
def precedent(profile: Profile, case: Situation) -> Precedent:
    host = profile.host_for(case.device, case.host)
    if own := _comparable(profile, case.device, workload=case.workload, host=host):
        return _from_evidence(profile, case, own)
    # llama.cpp's blind errors are largely those of a backend that only the held-out source has. For a device that was
    # measured, its own runs say more.
    if _runs_ggml(case.engine) and (
        here := profile.evidence(workload=case.workload, engine=case.engine, device=case.device.name)
    ):
        return _from_evidence(profile, case, here)
    # Operators have no engine, and their held-out errors span several hosts already.
    if case.engine and (blind := _blind_errors(profile, case)):
        return _from_blind_errors(profile, case, blind)
    others = _comparable(profile, case.device, workload=case.workload)
    if others := [item for item in others if _runs_ggml(item.engine) == _runs_ggml(case.engine)]:
        return _from_evidence(profile, case, others)
    width = hypot(_NO_EVIDENCE[case.device.type], _odd_host_width(profile, case))
    _, note = _kernel_source(profile, case, [])
    return Precedent(
        {WHOLE_TIME: width}, {}, {}, f"No {_noun(case)} run was measured on this device ({note}) or any like it"
    )


def extrapolation(ranges: Ranges, sizes: dict[str, float]) -> dict[str, float]:
    """The width that each size outside its measured range adds."""
    beyond = {}
    for name, size in sizes.items():
        least, most = ranges.get(name, (size, size))
        # The bounds were rounded when they were written.
        if not 0.99 * least <= size <= 1.01 * most:
            doublings = min(log2(max(size / most, least / size)), _MOST_DOUBLINGS)
            beyond[name] = _EACH_DOUBLING.get(name, _EACH_OTHER_DOUBLING) * doublings
    return beyond


def _runs_ggml(engine: str) -> bool:
    """Its kernels are then its own, so its errors and those of other engines say nothing of each other."""
    return engine in GENERATE_ENGINES and GENERATE_ENGINES[engine].reads_gguf


def _comparable(profile: Profile, device: Device, **keys: str) -> list[Evidence]:
    """Evidence from this device, or for a GPU from any other GPU."""
    return [
        item
        for item in profile.evidence(**keys)
        if item.device in profile.devices
        and (item.device == device.name or profile.devices[item.device].type == device.type == "gpu")
    ]


def _from_evidence(profile: Profile, case: Situation, items: list[Evidence]) -> Precedent:
    where, note = _kernel_source(profile, case, items)
    host = profile.host_for(case.device, case.host)

    def novelties(item: Evidence) -> dict[str, float]:
        found = {}
        if item.host != host:
            found["host"] = hypot(
                _OTHER_BUILD if _runs_ggml(case.engine) else _OTHER_HOST, _odd_host_width(profile, case)
            )
        if item.device != case.device.name:
            found["device"] = _OTHER_DEVICE[where]
        if item.engine != case.engine:
            found["engine"] = _UNSEEN_TRAIT["engine"]
        unseen = _unseen(item.seen, case)
        if "model" in unseen:
            # Holding out whole models measures part of what a new one adds, and the more so the more there were.
            found["model"] = _UNSEEN_MODEL / max(len(item.seen["model"]), 1) ** 0.5
        return found | {name: _UNSEEN_TRAIT[name] for name in unseen if name != "model"}

    def distance(item: Evidence) -> tuple[float, int]:
        beyond = extrapolation(item.ranges, {"gpus": case.gpus, "nodes": case.nodes})
        return hypot(*novelties(item).values(), *beyond.values()), -item.rows

    item = min(items, key=distance)
    new = novelties(item)
    widths = {metric: log(spread) for metric, spread in (item.spreads or {WHOLE_TIME: item.spread}).items()}
    if "model" in new:
        added = max(log(item.new_model_spread or 1) ** 2 - log(item.spread) ** 2, 0) ** 0.5
        widths = {metric: hypot(width, added) for metric, width in widths.items()}
    runs = _runs(item.rows, _noun(case))
    if item.device != case.device.name:
        summary = f"Fitted to {runs} on {item.device}"
    elif item.host != host:
        summary = f"Fitted to {runs} on {item.device} in another machine"
    else:
        place = "" if item.host == UNNAMED_HOST else f" in host {item.host}"
        summary = f"Fitted to {runs} on {item.device}{place}, with {item.error:.0%} error on held-out runs"
    return Precedent(widths, new, item.ranges, summary, note)


def _blind_errors(profile: Profile, case: Situation) -> list[BlindErrors]:
    """Those of this engine on this type of device, or failing that of the engines like it."""

    def found(*engines: str) -> list[BlindErrors]:
        records = (item for name in engines for item in profile.blind_errors(workload=case.workload, engine=name))
        return [item for item in records if case.device.type in item.seen.get("type", ())]

    return found(case.engine) or found(*_engines_like(case))


def _engines_like(case: Situation) -> list[str]:
    """Fine-tuning tools all run transformers' kernels, and err in other ways than pre-training frameworks do."""
    engines = TRAIN_ENGINES if case.workload == "train" else GENERATE_ENGINES
    own = engines[case.engine]
    return [
        name
        for name, entry in engines.items()
        if (entry.is_large_scale, entry.reads_gguf) == (own.is_large_scale, own.reads_gguf)
    ]


def _from_blind_errors(profile: Profile, case: Situation, records: list[BlindErrors]) -> Precedent:
    seen: Seen = {}
    ranges: Ranges = {}
    for item in records:
        seen |= {name: (*seen.get(name, ()), *values) for name, values in item.seen.items()}
        for name, bounds in item.ranges.items():
            both = (*bounds, *ranges.get(name, ()))
            ranges[name] = min(both), max(both)
    # The models of a source that was never seen are new already.
    new = {name: _UNSEEN_TRAIT[name] for name in _unseen(seen, case) if name not in ("model", "family")}
    same_engine = all(item.engine == case.engine for item in records)
    if not same_engine:
        new = {"engine": _UNSEEN_TRAIT["engine"]} | new
    if slow := _odd_host_width(profile, case):
        new["host"] = slow
    runs = _runs(
        sum(item.rows for item in records), f"public {case.engine} {_noun(case)}" if same_engine else _noun(case)
    )
    errors = sorted(item.error for item in records)
    median_error = (errors[(len(errors) - 1) // 2] + errors[len(errors) // 2]) / 2
    summary = f"Typically {median_error:.0%} off in blind tests on {runs}"
    note = ""
    if case.device.name not in seen.get("device", ()):
        where, note = _kernel_source(profile, case, [])
        new = {"device": _OTHER_DEVICE_BLIND[where]} | new
    metrics = {metric for item in records for metric in item.deciles}
    widths = {metric: blind_width(_nearest_sources(records, case, metric), metric) for metric in metrics}
    return Precedent(widths, new, ranges, summary, note)


def _nearest_sources(records: list[BlindErrors], case: Situation, metric: str) -> list[BlindErrors]:
    """A server has other kernels for each kind of GPU, so its errors on this one count, if several sources have it."""
    own = [item for item in records if metric in item.deciles and case.device.name in item.seen.get("device", ())]
    whole_sources = sum(item.rows >= _ROWS_OF_A_WHOLE_SOURCE for item in own)
    return own if case.workload == "serve" and whole_sources > 1 else records


def blind_width(records: Sequence[BlindErrors], metric: str) -> float:
    """The 90th percentile of the sources' errors taken together, drawn towards a prior while sources are few."""
    sources = [
        (item.deciles[metric], min(item.rows / _ROWS_OF_A_WHOLE_SOURCE, 1))
        for item in records
        if metric in item.deciles
    ]
    points = sorted((error, weight / len(deciles)) for deciles, weight in sources for error in deciles)
    count = sum(weight for _, weight in sources)
    below = accumulate(weight for _, weight in points)
    width = next(error for (error, _), share in zip(points, below, strict=True) if share > 0.899 * count)
    variance = (count * width**2 + _PRIOR_BLIND_SOURCES * _PRIOR_BLIND_WIDTH**2) / (count + _PRIOR_BLIND_SOURCES)
    return float(variance**0.5)


def _unseen(seen: Seen, case: Situation) -> list[str]:
    """A choice that the measurements did not record is taken to be theirs."""
    return [name for name, value in case.choices if value not in seen.get(name, (value,))]


def _odd_host_width(profile: Profile, case: Situation) -> float:
    """A host that is slow in what was measured may be as slow, or not at all, in what was not."""
    return abs(0.7 * log(profile.constants(case.device, case.host)[SLOWDOWN]))


def _kernel_source(profile: Profile, case: Situation, nearby: list[Evidence]) -> tuple[str, str]:
    """Where the kernels that take most of the time were measured (here, relative or datasheet), and that in words."""
    items = nearby
    if case.engine:
        items = [*nearby, *(item for item in profile.own.evidence if item.engine)]
    relatives = [
        name
        for name, fit in profile.devices.items()
        if fit.type == case.device.type == "gpu" and fit.generation == case.device.generation
    ]
    matmul = dict(case.choices)["precision"].rpartition("-")[2]
    for name in (case.device.name, *relatives):
        measured = [item for item in items if item.device == name]
        measured += profile.evidence(workload="gemm" if case.engine else case.workload, device=name)
        if any(precision.endswith(matmul) for item in measured for precision in item.seen.get("precision", ())):
            where = "here" if name == case.device.name else "relative"
            return where, _DEVICE_NOTES[where].format(name)
    return "datasheet", _DEVICE_NOTES["datasheet"]


def _noun(case: Situation) -> str:
    return _NOUNS.get(case.workload, case.workload)


def _runs(count: int, noun: str) -> str:
    return f"{count:,} {noun} {'run' if count == 1 else 'runs'}"
