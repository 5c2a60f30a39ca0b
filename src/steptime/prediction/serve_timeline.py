"""The metrics of serve jobs as a cheap function of the constants, for calibration.

Each job is simulated once, and its few typical steps are priced again. In a closed loop that is nearly exact, since
slower steps stretch every time alike. In an open loop they also lengthen the queues, which further simulations of a
faster or slower load supply, on a grid and only as they are needed.
"""

from collections.abc import Sequence
from functools import cache
from math import floor, log, nan
from typing import NamedTuple

import numpy as np

from steptime.prediction.cost.common import Array
from steptime.prediction.fit_record import Fit
from steptime.prediction.job import Job, prepare
from steptime.prediction.profile import Profile
from steptime.prediction.serve import RequestPath, Simulated, request_path, simulate_job
from steptime.prediction.serve_load import run_load
from steptime.prediction.timeline import Timeline
from steptime.spec.architecture import Architecture
from steptime.spec.constant import Constants
from steptime.spec.device import Device
from steptime.spec.metrics import LATENCIES, PERCENTILES, percentile_metric
from steptime.spec.serve import Serve

_RATES = ("tokens_per_s", "requests_per_s")
#: Each time, with the mean whose steps it is taken to be made of.
_TIMES = {name: mean for mean in LATENCIES for name in (mean, *(percentile_metric(mean, p) for p in PERCENTILES))}
_METRICS = (*_TIMES, *_RATES)
_LOAD_STEP = 2 ** (1 / 6)
_KEPT_JOBS = 4096
_known: dict[tuple[object, ...], tuple[Simulated, RequestPath]] = {}


class ServeJob(NamedTuple):
    case: Serve
    device: Device
    architecture: Architecture | None
    simulated: Simulated
    path: RequestPath
    #: Those of the simulation.
    constants: Constants


def prepare_serve(case: Serve, device: Device) -> ServeJob:
    """Simulated with the generic priors, so that a fresh fit owes nothing to a shipped one."""
    job = prepare(case, device)
    assert isinstance(job.case, Serve)
    constants = _priors().constants(job.device, None)
    # Held-out fits meet the same rows many times. A trace's file may change in between.
    key = (case.model_copy(update={"host": None}), job.device, job.architecture)
    if case.trace or key not in _known:
        if len(_known) >= _KEPT_JOBS:
            _known.clear()
        simulated = simulate_job(job, constants)
        _known[key] = simulated, request_path(simulated, constants)
    return ServeJob(job.case, job.device, job.architecture, *_known[key], constants)


@cache
def _priors() -> Profile:
    return Profile(Fit(fresh=True))


class ServeTimeline:
    def __init__(self, jobs: Sequence[ServeJob]) -> None:
        self._jobs = jobs
        self._timeline = Timeline([_with_stages(job) for job in jobs])
        self._owner = np.arange(len(jobs)).repeat([len(job.path.stages) for job in jobs])
        before, after, self._runs = (np.concatenate([job.path[field] for job in jobs]) for field in (1, 2, 3))
        self._weights = {"ttft_ms": before, "tpot_ms": after, "total_ms": before + after}
        self._start_us = self._timeline.stage_times(jobs[0].constants).total
        self._simulated = np.array([_row(job.simulated.outcome.metrics) for job in jobs])
        self._open_loops = [place for place, job in enumerate(jobs) if job.case.rate or job.case.trace]
        self._loaded = {(place, 0): self._simulated[place] for place in self._open_loops}

    def metrics(self, constants: Constants) -> dict[str, Array]:
        times_us = self._timeline.stage_times(constants).total
        slowdowns = {mean: self._slowdown(weights, times_us) for mean, weights in self._weights.items()}
        overall, values = self._slowdown(self._runs, times_us), self._simulated.copy()
        for place in self._open_loops:
            # A server that is s times slower behaves like this one under s times the load, in units s times as long.
            level = log(overall[place], _LOAD_STEP)
            below, above = self._under_load(place, floor(level)), self._under_load(place, floor(level) + 1)
            values[place] = below * (above / below) ** (level - floor(level))
        columns = dict(zip(_METRICS, values.T, strict=True))
        times = {name: columns[name] * slowdowns[mean] for name, mean in _TIMES.items()}
        return times | {name: columns[name] / overall for name in _RATES}

    def _slowdown(self, weights: Array, times_us: Array) -> Array:
        now, start = (np.bincount(self._owner, weights * us, len(self._jobs)) for us in (times_us, self._start_us))
        return np.divide(now, start, out=np.ones(len(now)), where=start > 0)

    def _under_load(self, place: int, level: int) -> Array:
        if (place, level) not in self._loaded:
            job = self._jobs[place]
            context = job.architecture.context if job.architecture else None
            outcome = run_load(job.case, job.simulated.deployment, context, speedup=_LOAD_STEP**level)
            self._loaded[place, level] = _row(outcome.metrics)
        row: Array = self._loaded[place, level]
        return row


def _with_stages(job: ServeJob) -> Job:
    plain = job.simulated.job
    return plain._replace(graph=plain.graph._replace(stages=job.path.stages))


def _row(metrics: dict[str, float]) -> Array:
    return np.array([metrics.get(name, nan) for name in _METRICS])
