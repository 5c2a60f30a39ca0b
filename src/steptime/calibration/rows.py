"""Chooses the measurements that can be fitted, and groups them into series."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple
from zlib import crc32

import numpy as np

from steptime.calibration.kinds import FITTED_KINDS
from steptime.prediction.constants import Constants
from steptime.prediction.cost.common import Array
from steptime.prediction.evidence import UNNAMED_HOST, Prepared, engine_name, is_rate, workload_of
from steptime.spec.case import Case
from steptime.spec.device import Device, load_device
from steptime.spec.errors import SteptimeError
from steptime.spec.identity import identity_of
from steptime.spec.result import Result

_NOT_THE_WORK = ("name", "device", "host", "price")
_FILES = ("model", "trace")
_STRATA = ("gpus", "nodes", "precision", "model", "method", "quantization", "phase", "op", "backend", "timer")


class SeriesKey(NamedTuple):
    device: Device
    host: str
    workload: str
    engine: str


def fitted_metrics(result: Result) -> tuple[str, ...]:
    return FITTED_KINDS[result.case.kind].first_choice(_usable_metrics(result))


def observed_metrics(result: Result) -> list[str]:
    """The fitted metrics, and then those that are only checked."""
    checked = (name for name in FITTED_KINDS[result.case.kind].checked if name in _usable_metrics(result))
    return list(dict.fromkeys((*fitted_metrics(result), *checked)))


def _usable_metrics(result: Result) -> set[str]:
    return {name for name, value in result.metrics.items() if math.isfinite(value) and value > 0}


def is_held_out(result: Result) -> bool:
    return str(result.tags.get("held_out")).lower() in ("true", "1", "yes")


def reason_to_skip(result: Result) -> str | None:
    """Why a row is no evidence of a time, if it is not."""
    if result.source == "predicted":
        return "predicted, not measured"
    if result.status != "ok":
        return f"status {result.status}"
    if result.case.kind not in FITTED_KINDS:
        return f"kind {result.case.kind}, which names no model or operator"
    if not result.case.device:
        return "no device"
    return None if fitted_metrics(result) else "no measured time"


def no_rows_error(verb: str, skipped: Counter[str]) -> SteptimeError:
    reasons = "; ".join(f"{count:,}: {reason}" for reason, count in skipped.most_common(3)) or "there are none"
    return SteptimeError(f"no row can be {verb} ({reasons})")


def group_rows(results: Iterable[Result], skipped: Counter[str]) -> dict[SeriesKey, list[Result]]:
    """Usable rows, in an order that does not depend on the input's. Any first few of a list are a fair sample."""
    device_named = cache(load_device)
    by_name: dict[str, Device] = {}
    groups: dict[tuple[str, str, str, str], list[Result]] = {}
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
        case = result.case
        key = (device.name, case.host or UNNAMED_HOST, workload_of(case), engine_name(case))
        groups.setdefault(key, []).append(result)
    return {SeriesKey(by_name[key[0]], *key[1:]): _shuffled(rows) for key, rows in sorted(groups.items())}


def fingerprint(case: Case) -> int:
    """Equal for repeats of a workload, on any device and wherever its files lie."""
    identity = identity_of(case)
    fields = identity.original | identity.added
    work = sorted((name, value) for name, value in fields.items() if name not in (*_NOT_THE_WORK, *_FILES))
    files = [str(fields.get(name, "")).rpartition("/")[2] for name in _FILES]
    return crc32(repr((work, files)).encode())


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


class RowSeries:
    """The rows of one workload and engine on one device in one host. An observation is one metric of one row."""

    def __init__(self, key: SeriesKey, results: Sequence[Result], jobs: Sequence[Prepared]) -> None:
        self.key, self.results, self.jobs = key, results, jobs
        self.kind = FITTED_KINDS[results[0].case.kind]
        self.timeline = self.kind.timeline(jobs)
        self.fingerprints = [fingerprint(result.case) for result in results]
        pairs = [(row, metric) for row, result in enumerate(results) for metric in observed_metrics(result)]
        #: These hold one entry for each observation.
        self.rows = np.array([row for row, _ in pairs])
        self.metrics = np.array([metric for _, metric in pairs])
        self.is_fitted = np.array([metric in fitted_metrics(results[row]) for row, metric in pairs])
        self.measured = np.array([results[row].metrics[metric] for row, metric in pairs])
        self.signs = np.array([-1.0 if is_rate(metric) else 1.0 for _, metric in pairs])
        names, self._columns = np.unique(self.metrics, return_inverse=True)
        self.metric_names: list[str] = names.tolist()

    def predicted(self, constants: Constants) -> Array:
        """NaN for a metric that the case does not have."""
        metrics, absent = self.timeline.metrics(constants), np.full(len(self.jobs), np.nan)
        predicted: Array = np.stack([metrics.get(name, absent) for name in self.metric_names])[self._columns, self.rows]
        return predicted

    def residuals(self, constants: Constants) -> Array:
        """The logarithm of predicted over measured time, or 0 where there is no prediction."""
        ratios = self.predicted(constants) / self.measured
        logs: Array = self.signs * np.log(np.where(np.isfinite(ratios) & (ratios > 0), ratios, 1))
        return logs


def build_series(key: SeriesKey, results: Iterable[Result], skipped: Counter[str]) -> RowSeries | None:
    """Lowers each row. Those that cannot be predicted are counted in `skipped`."""

    def lower(case: Case) -> Prepared:
        return FITTED_KINDS[case.kind].prepare(case, key.device)

    # Lowering a model is slow, and a table may repeat its cases many times.
    lower_once = cache(lower)
    kept, jobs = [], []
    for result in results:
        try:
            jobs.append(lower(result.case) if result.case.kind == "op" else lower_once(result.case))
        except SteptimeError as error:
            skipped[str(error)] += 1
        else:
            kept.append(result)
    return RowSeries(key, kept, jobs) if jobs else None
