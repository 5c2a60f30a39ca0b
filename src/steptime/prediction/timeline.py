"""Joins kernel times, host time and transfers into the time of a step, for many jobs on one device at once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steptime.graph.graph import Launch
from steptime.ops.catalogue import SERVING_BACKENDS
from steptime.prediction.cost.common import Array, Timer, smooth_max
from steptime.prediction.cost.table import KernelTable
from steptime.prediction.job import Job
from steptime.spec.case import Generate, Op, Train
from steptime.spec.constant import Constants

# Where compute and transfers take about as long, neither hides the other cleanly.
_OVERLAP_SHARPNESS = 8


class StageTimes(NamedTuple):
    """Microseconds of one run of each stage, in the order of the jobs and their stages."""

    kernels: Array
    #: Transfers that compute does not hide.
    exposed: Array
    #: The device is idle, waiting for the host.
    waiting: Array

    @property
    def total(self) -> Array:
        return self.kernels + self.exposed + self.waiting


class _Queues:
    """Lists of launches, each priced once however many stages share it."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}
        self._lists: list[tuple[Sequence[Launch], Timer]] = []

    def add(self, launches: Sequence[Launch], timer: Timer) -> int:
        number = self._numbers.setdefault(id(launches), len(self._lists))
        if number == len(self._lists):
            self._lists.append((launches, timer))
        return number

    def build(self, job: Job) -> None:
        self._tables = []
        for timer in dict.fromkeys(timer for _, timer in self._lists):
            lists = [launches if own == timer else () for launches, own in self._lists]
            flat = [launch for launches in lists for launch in launches]
            owners = np.repeat(np.arange(len(lists)), [len(launches) for launches in lists])
            calls = np.array([launch[2] for launch in flat], dtype=float)
            self._tables.append((KernelTable([launch[0] for launch in flat], job.device, timer), owners, calls))

    def time_us(self, constants: Constants) -> Array:
        total = np.zeros(len(self._lists))
        for table, owners, calls in self._tables:
            total += np.bincount(owners, table.time_us(constants) * calls, len(total))
        return total


def timer_of(job: Job) -> Timer:
    case = job.case
    if not isinstance(case, Op):
        return "step"
    # `steptime measure` flushes a GPU's L2 between calls. The benchmarks of serving kernels leave it warm.
    flushed = case.timer == "graph" and job.device.type == "gpu" and case.backend not in SERVING_BACKENDS
    return "cold" if flushed else case.timer


class Timeline:
    """The jobs become arrays once. Every time is then a pure function of the constants."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._serial = jobs[0].device.type == "cpu"
        self._queues = _Queues()
        self._latest: tuple[Constants, dict[str, Array]] | None = None
        names: dict[str | None, int] = {None: 0}
        indices, host_work, early = [], [], []
        repeats: list[float] = []
        for number, job in enumerate(jobs):
            timer = timer_of(job)
            for stage in job.graph.stages:
                for blocks, work in enumerate((stage.queued, stage.blocking)):
                    for name, units in work.items():
                        host_work.append((2 * len(repeats) + blocks, names.setdefault(name, len(names)), units))
                indices.append(
                    (
                        2 * number + (stage.name == "decode"),
                        self._queues.add(stage.launches, timer),
                        self._queues.add(stage.overlapped or (), timer),
                        names.setdefault(stage.scaled_by, len(names)),
                        names.setdefault(stage.exposed_by if stage.overlapped else None, len(names)),
                    )
                )
                if stage.queued_early:
                    early.append(len(repeats))
                repeats.append(stage.repeats)
        self._queues.build(jobs[0])
        self._names = [name for name in names if name]
        self._slot, self._launches, self._overlapped, self._scale, self._exposure = np.array(indices).T
        self._repeats, self._early = np.array(repeats, dtype=float), np.array(early, dtype=np.intp)
        slots, prices, self._host_units = np.array(host_work, dtype=float).reshape(-1, 3).T
        self._host_slot, self._host_price = slots.astype(np.intp), prices.astype(np.intp)
        self._op, self._train, self._generate, self._later_tokens, self._tokens = np.array(
            [_scales(job) for job in jobs], dtype=float
        ).T

    def stage_times(self, constants: Constants) -> StageTimes:
        values = np.array([1.0, *map(constants.__getitem__, self._names)])
        queues = self._queues.time_us(constants)
        kernels, transfers = queues[self._launches] * values[self._scale], queues[self._overlapped]
        host_us = np.bincount(self._host_slot, self._host_units * values[self._host_price], 2 * len(kernels))
        queued, blocking = host_us.astype(float, copy=False).reshape(-1, 2).T
        longer = smooth_max(kernels, transfers, _OVERLAP_SHARPNESS)
        busy = longer + values[self._exposure] * (kernels + transfers - longer)
        # A CPU runs each kernel on the thread that dispatched it. On a GPU, exposed transfers hide no host work,
        # since FSDP stops the host two gathers ahead (limit_all_gathers).
        waiting = queued if self._serial else self._waiting_us(longer, queued, max(constants["queue_sharpness"], 1))
        return StageTimes(kernels, busy - kernels, waiting + blocking)

    def _waiting_us(self, busy: Array, queued: Array, sharpness: float) -> Array:
        waiting = smooth_max(busy, queued, sharpness) - busy
        early, before = self._early, self._early - 1
        runway = busy[early] + np.maximum(busy[before] + waiting[before] - queued[before], 0)
        waiting[early] = smooth_max(runway, queued[early], sharpness) - runway
        return waiting

    def metrics(self, constants: Constants) -> dict[str, Array]:
        """Each timing metric for each job, NaN where it does not apply."""
        if self._latest is None or self._latest[0] is not constants:
            self._latest = constants, self._metrics(constants)
        return self._latest[1]

    def _metrics(self, constants: Constants) -> dict[str, Array]:
        times_us = np.bincount(self._slot, self.stage_times(constants).total * self._repeats, 2 * len(self._tokens))
        first_ms, decode_ms = times_us[::2] / 1e3, times_us[1::2] / 1e3
        counted_ms = np.where(decode_ms > 0, decode_ms, first_ms)
        return {
            "time_us": times_us[::2] * self._op,
            "step_ms": first_ms * self._train,
            "tokens_per_s": 1e3 * self._tokens / counted_ms,
            "ttft_ms": first_ms * self._generate,
            "tpot_ms": decode_ms / self._later_tokens,
            "total_ms": (first_ms + decode_ms) * self._generate,
        }


def _scales(job: Job) -> tuple[float, ...]:
    case, nan = job.case, float("nan")
    if isinstance(case, Generate):
        return nan, nan, 1, case.new_tokens - 1 or nan, job.graph.tokens or nan
    return (nan, 1, nan, nan, job.graph.tokens) if isinstance(case, Train) else (1, nan, nan, nan, nan)
