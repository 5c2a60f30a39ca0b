"""Joins kernel times, host time and transfers into the time of a step, for many jobs on one device at once."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, count
from math import nan
from typing import NamedTuple

import numpy as np

from steptime.graph.graph import KERNEL_KINDS, HostWork, Ramp, Ratios
from steptime.ops.catalogue import SERVING_BACKENDS
from steptime.prediction.cost.common import Array, Timer, smooth_max
from steptime.prediction.job import Job
from steptime.prediction.queues import Queues
from steptime.spec.constant import Constants

# Where compute and transfers take about as long, neither hides the other cleanly.
_OVERLAP_SHARPNESS = 8
_IS_KIND = {"op": (1, nan, nan), "train": (nan, 1, nan), "generate": (nan, nan, 1), "serve": (1, nan, nan)}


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


def timer_of(job: Job) -> Timer:
    case = job.case
    if case.kind != "op":
        return "step"
    # `steptime measure` flushes a GPU's L2 between calls. The benchmarks of serving kernels leave it warm.
    flushed = case.timer == "graph" and job.device.type == "gpu" and case.backend not in SERVING_BACKENDS
    return "cold" if flushed else case.timer


class _HostWork:
    """Units of host work in each stage, with the place of the constant that prices each."""

    def __init__(self, by_stage: list[HostWork], places: dict[str | None, int]) -> None:
        self._stages = len(by_stage)
        self._stage = np.arange(self._stages).repeat(list(map(len, by_stage)))
        self._price = np.fromiter(map(places.__getitem__, chain(*by_stage)), np.intp, len(self._stage))
        self._units = np.fromiter(chain(*[work.values() for work in by_stage]), float, len(self._stage))

    def time_us(self, values: Array) -> Array:
        return np.bincount(self._stage, self._units * values[self._price], self._stages).astype(float, copy=False)


class _Ramps:
    """The stages that have a `Ramp`, with the places of its constants."""

    def __init__(self, ramps: list[tuple[int, Ramp]], places: dict[str | None, int]) -> None:
        self.stages = np.array([stage for stage, _ in ramps])
        self._level = np.array([ramp.level for _, ramp in ramps])
        self._start = np.array([places[ramp.start] for _, ramp in ramps])
        self._width = np.array([places[ramp.width] for _, ramp in ramps])

    def climbed(self, values: Array) -> Array:
        share: Array = (self._level - values[self._start]) / values[self._width]
        return np.minimum(np.maximum(share, 0), 1)


class Timeline:
    """The jobs become arrays once. Every time is then a pure function of the constants."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._serial = jobs[0].device.type == "cpu"
        self._queues = queues = Queues()
        self._latest: tuple[Constants, Array] | None = None
        self._on_device: tuple[object, Array, Array] | None = None
        stages = [stage for job in jobs for stage in job.graph.stages]
        timers = [timer for job in jobs for timer in [timer_of(job)] * len(job.graph.stages)]
        self._launches = np.array(list(map(queues.add, [stage.launches for stage in stages], timers)))
        overlapped = list(map(queues.add, [stage.overlapped for stage in stages], timers))
        self._overlapped, self._any_overlapped = np.array(overlapped), any(overlapped)
        queues.build(jobs[0].device)

        # Each constant that a stage names gets a place in one array, whose first value is 1.
        places: dict[str | None, int] = defaultdict(count(1).__next__, {None: 0})
        self._scale = np.array([places[stage.scaled_by] for stage in stages])
        self._exposure = np.array([places[stage.exposed_by if stage.overlapped else None] for stage in stages])
        self._queued = _HostWork([stage.queued for stage in stages], places)
        self._blocking = _HostWork([stage.blocking for stage in stages], places)
        ramps = [(number, stage.ramp) for number, stage in enumerate(stages) if stage.ramp]
        self._ramps = _Ramps(ramps, places) if ramps else None
        # Stages share a few sets of ratios. The first is the empty one.
        sets: dict[Ratios, int] = defaultdict(count(1).__next__, {(): 0})
        self._ratio_set = np.array([sets[stage.ratios] for stage in stages])
        self._ratios = [[(KERNEL_KINDS.index(kind), places[name]) for kind, name in ratios] for ratios in sets]
        self._names = [name for name in places if name]

        self._repeats = np.array([stage.repeats for stage in stages], dtype=float)
        self._early = np.array([number for number, stage in enumerate(stages) if stage.queued_early], dtype=np.intp)
        # Each job has two sums: its decode stage, and all the others.
        self._slot = np.array(
            [
                number + len(jobs) if stage.name == "decode" else number
                for number, job in enumerate(jobs)
                for stage in job.graph.stages
            ],
            dtype=np.intp,
        )
        # These turn each job's times into its metrics, and are NaN where it has no such metric.
        cases = [job.case for job in jobs]
        self._is_op, self._is_train, self._is_generate = np.array([_IS_KIND[case.kind] for case in cases]).T
        self._later_tokens = np.array(
            [case.new_tokens - 1 or nan if case.kind == "generate" else nan for case in cases]
        )
        self._tokens = np.array([job.graph.tokens or nan for job in jobs])

    def stage_times(self, constants: Constants) -> StageTimes:
        values = np.array([1.0, *map(constants.__getitem__, self._names)])
        # An interval's fast and slow hosts seldom change what a kernel takes.
        inputs = self._queues.inputs(constants), [values[place] for ratios in self._ratios for _, place in ratios]
        if self._on_device is None or self._on_device[0] != inputs:
            self._on_device = inputs, *self._device_us(constants, values)
        _, kernels, transfers = self._on_device
        kernels = kernels * values[self._scale]
        queued, blocking = self._queued.time_us(values), self._blocking.time_us(values)
        if self._ramps:
            blocking[self._ramps.stages] *= self._ramps.climbed(values)
        longer = busy = kernels
        if self._any_overlapped:
            longer = smooth_max(kernels, transfers, _OVERLAP_SHARPNESS)
            busy = longer + values[self._exposure] * (kernels + transfers - longer)
        # A CPU runs each kernel on the thread that dispatched it. On a GPU, exposed transfers hide no host work,
        # since FSDP stops the host two gathers ahead (limit_all_gathers).
        waiting = queued if self._serial else self._waiting_us(longer, queued, max(constants["queue_sharpness"], 1))
        return StageTimes(kernels, busy - kernels, waiting + blocking)

    def _device_us(self, constants: Constants, values: Array) -> tuple[Array, Array]:
        """Each stage's launches, and its overlapped transfers."""
        if len(self._ratios) == 1:
            queues = self._queues.time_us(constants)
            return queues[self._launches], queues[self._overlapped]
        factors = np.ones((len(KERNEL_KINDS), len(self._ratios)))
        for number, ratios in enumerate(self._ratios):
            for kind, place in ratios:
                factors[kind, number] *= values[place]
        by_kind = self._queues.kind_us(constants)
        kernels = by_kind[:, self._launches] * factors[:, self._ratio_set]
        return kernels.sum(axis=0), by_kind[:, self._overlapped].sum(axis=0)

    def _waiting_us(self, busy: Array, queued: Array, sharpness: float) -> Array:
        waiting = smooth_max(busy, queued, sharpness) - busy
        if len(self._early):
            # The host starts on such a stage as soon as it has queued the one before, so it has that much longer.
            early, before = self._early, self._early - 1
            available = busy[early] + np.maximum(busy[before] + waiting[before] - queued[before], 0)
            waiting[early] = smooth_max(available, queued[early], sharpness) - available
        return waiting

    def phases_ms(self, constants: Constants) -> Array:
        """Two rows: each job's time before its decode stage, and in it."""
        if self._latest is None or self._latest[0] is not constants:
            stages_us = self.stage_times(constants).total * self._repeats
            self._latest = constants, np.bincount(self._slot, stages_us, 2 * len(self._tokens)).reshape(2, -1) / 1e3
        return self._latest[1]

    def metrics(self, constants: Constants) -> dict[str, Array]:
        """Each timing metric for each job, NaN where it does not apply."""
        first_ms, decode_ms = self.phases_ms(constants)
        return {
            "time_us": first_ms * 1e3 * self._is_op,
            "step_ms": first_ms * self._is_train,
            "tokens_per_s": 1e3 * self._tokens / np.where(decode_ms > 0, decode_ms, first_ms),
            "ttft_ms": first_ms * self._is_generate,
            "tpot_ms": decode_ms / self._later_tokens,
            "total_ms": (first_ms + decode_ms) * self._is_generate,
        }
