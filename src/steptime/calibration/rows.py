"""Chooses the measurements that can be fitted, and groups them into series."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import NamedTuple
from zlib import crc32

import numpy as np

from steptime.prediction.constants import Constants
from steptime.prediction.cost.common import Array
from steptime.prediction.evidence import UNNAMED_HOST, workload_of
from steptime.prediction.job import Job, prepare
from steptime.prediction.timeline import Timeline
from steptime.spec.case import Case
from steptime.spec.device import Device, load_device
from steptime.spec.errors import SteptimeError
from steptime.spec.result import Result

# The first choice that a row has. The others follow from it, and would count the same run twice.
_FITTED_METRICS: dict[str, list[tuple[str, ...]]] = {
    "op": [("time_us",)],
    "train": [("step_ms",), ("tokens_per_s",)],
    "generate": [("ttft_ms", "tpot_ms"), ("total_ms",), ("tpot_ms",), ("tokens_per_s",), ("ttft_ms",)],
}
_NOT_THE_WORK = ("name", "device", "memory_gb", "host", "price", "model")
_STRATA = ("gpus", "nodes", "precision", "model", "method", "engine", "phase", "op", "backend", "timer")


class Key(NamedTuple):
    device: Device
    host: str
    workload: str


def fitted_metrics(result: Result) -> tuple[str, ...]:
    usable = {name for name, value in result.metrics.items() if math.isfinite(value) and value > 0}
    return next((names for names in _FITTED_METRICS[result.case.kind] if usable.issuperset(names)), ())


def is_held_out(result: Result) -> bool:
    return str(result.tags.get("held_out")).lower() in ("true", "1", "yes")


def reason_to_skip(result: Result) -> str | None:
    """Why a row is no evidence of a time, if it is not."""
    if result.source == "predicted":
        return "predicted, not measured"
    if result.status != "ok":
        return f"status {result.status}"
    if result.case.kind not in _FITTED_METRICS:
        return f"kind {result.case.kind}, which names no model or operator"
    if not result.case.device:
        return "no device"
    return None if fitted_metrics(result) else "no measured time"


def group_rows(results: Iterable[Result], skipped: Counter[str]) -> dict[Key, list[Result]]:
    """Usable rows, in an order that does not depend on the input's. Any first few of a list are a fair sample."""
    device_named = cache(load_device)
    by_name: dict[str, Device] = {}
    groups: dict[tuple[str, str, str], list[Result]] = {}
    for result in results:
        if reason := reason_to_skip(result) or ("held_out is true" if is_held_out(result) else None):
            skipped[reason] += 1
            continue
        try:
            device = device_named(result.case.device)
        except SteptimeError as error:
            skipped[str(error)] += 1
            continue
        if by_name.setdefault(device.name, device) != device:
            raise SteptimeError(f"two different devices are named {device.name}; give each file its own name")
        groups.setdefault((device.name, result.case.host or UNNAMED_HOST, workload_of(result.case)), []).append(result)
    return {Key(by_name[name], host, kind): _shuffled(rows) for (name, host, kind), rows in sorted(groups.items())}


def fingerprint(case: Case) -> int:
    """Equal for repeats of a workload, on any device and wherever its model's file lies."""
    work = [value for name, value in case.__dict__.items() if name not in _NOT_THE_WORK and value is not None]
    return crc32(repr((work, case.__dict__.get("model", "").rpartition("/")[2])).encode())


def _shuffled(rows: list[Result]) -> list[Result]:
    """Rare kinds of row come early and repeats late, so that thinning drops what is most redundant."""
    marked = sorted(
        ((fingerprint(row.case), sorted(row.metrics.items()), row) for row in rows), key=lambda item: item[:2]
    )
    repeats: Counter[int] = Counter()
    places: Counter[object] = Counter()
    ranked = []
    for number, (mark, _, row) in enumerate(marked):
        stratum = (repeats[mark], *map(row.case.__dict__.get, _STRATA))
        ranked.append((repeats[mark], places[stratum], number, row))
        repeats[mark] += 1
        places[stratum] += 1
    return [row for *_, row in sorted(ranked)]


class Series:
    """The rows of one workload on one device in one host. An observation is one metric of one row."""

    def __init__(self, key: Key, results: Sequence[Result], jobs: Sequence[Job]) -> None:
        self.key, self.results, self.jobs = key, results, jobs
        self._timeline = Timeline(jobs)
        self.fingerprints = [fingerprint(result.case) for result in results]
        pairs = [(row, metric) for row, result in enumerate(results) for metric in fitted_metrics(result)]
        self.rows = np.array([row for row, _ in pairs])
        self.metrics = [metric for _, metric in pairs]
        self._names = list(dict.fromkeys(self.metrics))
        self._columns = np.array([self._names.index(metric) for metric in self.metrics])
        self.measured = np.array([results[row].metrics[metric] for row, metric in pairs])
        self.signs = np.array([-1.0 if metric == "tokens_per_s" else 1.0 for metric in self.metrics])

    def residuals(self, constants: Constants) -> Array:
        """The logarithm of predicted over measured time. It is 0 for a metric that the case does not have."""
        metrics = self._timeline.metrics(constants)
        predicted = np.stack([metrics[name] for name in self._names])[self._columns, self.rows]
        logs: Array = np.where(predicted > 0, self.signs * np.log(predicted / self.measured), 0)
        return logs


def build_series(key: Key, results: Iterable[Result], skipped: Counter[str]) -> Series | None:
    """Lowers each row. Those that cannot be predicted are counted in `skipped`."""
    lower = partial(prepare, device=key.device)
    # Lowering a model is dear, and a table may repeat its cases many times.
    lower_once = cache(lower)
    kept, jobs = [], []
    for result in results:
        try:
            jobs.append(lower(result.case) if result.case.kind == "op" else lower_once(result.case))
        except SteptimeError as error:
            skipped[str(error)] += 1
        else:
            kept.append(result)
    return Series(key, kept, jobs) if jobs else None
