"""The 90% interval of a predicted time, and the sentence that says what it rests on.

Widths are natural logarithms of a factor, and add in quadrature: the errors of the nearest measurements, a term for
each way in which the case differs from them, and the effect of the host constants that nobody measured.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from math import exp, hypot
from typing import NamedTuple

import numpy as np

from steptime.prediction.basis import basis_of
from steptime.prediction.constants import DECLARED, Constants
from steptime.prediction.cost.table import SLOWDOWN
from steptime.prediction.evidence import (
    Prepared,
    Timed,
    deciding_fields,
    engine_name,
    error_metric,
    is_rate,
    scales,
    traits,
    workload_of,
)
from steptime.prediction.precedent import WHOLE_TIME, Precedent, Situation, extrapolation, precedent
from steptime.prediction.profile import Profile
from steptime.prediction.timeline import Timeline
from steptime.spec.device import Device

#: A metric that was not measured takes the width of the first of these that was.
_STAND_INS = (WHOLE_TIME, "time_us", "step_ms", "total_ms", "tpot_ms", "tokens_per_s")
# What it adds to judge the first token by the others or the reverse, and a percentile by its mean. Judgement.
_OTHER_PHASE, _MEDIAN, _TAIL = 0.2, 0.1, 0.4
# The 95th percentile is 1.645 spreads for one constant, and less for each of several that move together.
_HOST_SPREADS = 1.3
# Of an engine constant's spread, the part by which hosts differ.
_HOST_PART_OF_ENGINE = 0.5
# These scale every kernel. The width for another host covers them, which saves pricing the kernels again.
_KERNEL_SCALES = (SLOWDOWN, "step_clock")


class HostRange(NamedTuple):
    """The widths by which a fast and a slow host would change a time."""

    faster: float = 0.0
    slower: float = 0.0


class Uncertainty(NamedTuple):
    basis: str
    kind: str
    #: The nearest measurements' width for each metric that they have.
    widths: dict[str, float]
    #: What the case's differences from them add.
    novelty: float
    whole_time: HostRange
    #: The first token is a small and often host-bound part of a generation.
    first_token: HostRange

    def bounds(self, metric: str, value: float) -> tuple[float, float]:
        """The interval of a predicted time or rate, or of a figure such as cost that follows from the time."""
        _, low, high = self.with_bounds({metric: value}).values()
        return low, high

    def with_bounds(self, figures: dict[str, float]) -> dict[str, float]:
        """Each figure, followed by its `_low` and `_high`."""
        kind, widths, novelty = self.kind, self.widths, self.novelty
        metrics = {}
        for metric, value in figures.items():
            measured_as, low, high, rate = _about(kind, metric)
            width = widths.get(measured_as) or _width(widths, measured_as)
            faster, slower = self.host_range(metric)
            below, above = (slower, faster) if rate else (faster, slower)
            metrics[metric] = value
            metrics[low] = value / exp(hypot(width, novelty, below))
            metrics[high] = value * exp(hypot(width, novelty, above))
        return metrics

    def host_range(self, metric: str) -> HostRange:
        return self.first_token if metric == "ttft_ms" else self.whole_time


def uncertainties(profile: Profile, jobs: Sequence[Prepared], timeline: Timed | None) -> list[Uncertainty]:
    """For jobs of one kind on one device in one host, whose times `timeline` gives."""
    device, host = jobs[0].device, jobs[0].case.host
    found = []
    precedents: dict[tuple[object, ...], Precedent] = {}
    deciding = deciding_fields(jobs[0].case.kind)
    for job, (whole_time, first_token) in zip(jobs, _host_ranges(profile, jobs, timeline), strict=True):
        case, sizes = job.case, scales(job)
        settings = (job.architecture, *map(case.__dict__.get, deciding))
        if (nearest := precedents.get(settings)) is None:
            choices = tuple(traits(job).items())
            situation = Situation(
                device, host, workload_of(case), engine_name(case), choices, case.gpus, case.node_count
            )
            nearest = precedents[settings] = precedent(profile, situation)
        novelties = nearest.novelties | extrapolation(nearest.ranges, sizes)
        basis = basis_of(nearest.summary, tuple(novelties), nearest.device_note)
        found.append(Uncertainty(basis, case.kind, nearest.widths, hypot(*novelties.values()), whole_time, first_token))
    return found


@lru_cache(maxsize=256)
def _about(kind: str, metric: str) -> tuple[str, str, str, bool]:
    """The name that its errors are kept under, the names of its bounds, and whether more of it is faster."""
    return error_metric(kind, metric), f"{metric}_low", f"{metric}_high", is_rate(metric)


def _width(widths: dict[str, float], metric: str) -> float:
    if metric in widths:
        return widths[metric]
    if "_p" in metric and (percentile := re.search(r"_p\d+", metric)):
        return hypot(_width(widths, metric.replace(percentile[0], "")), _MEDIAN if percentile[0] == "_p50" else _TAIL)
    for stand_in in _STAND_INS:
        if stand_in in widths:
            return hypot(widths[stand_in], _OTHER_PHASE) if metric == "ttft_ms" else widths[stand_in]
    return hypot(max(widths.values()), _OTHER_PHASE)


def _host_ranges(
    profile: Profile, jobs: Sequence[Prepared], timeline: Timed | None
) -> list[tuple[HostRange, HostRange]]:
    """For each job, of its whole time and of its first token."""
    # A simulation is too slow to run again for a fast and a slow host.
    if not isinstance(timeline, Timeline):
        return [(HostRange(), HostRange())] * len(jobs)
    hosts = _usual_fast_and_slow(profile, jobs[0].device, jobs[0].case.host)
    # For each host, two rows: the times to the first token, and the whole times.
    usual, fast, slow = np.log(np.array([timeline.phases_ms(constants) for constants in hosts]).cumsum(axis=1))
    (faster_first, faster), (slower_first, slower) = (usual - fast).tolist(), (slow - usual).tolist()
    return list(zip(map(HostRange, faster, slower), map(HostRange, faster_first, slower_first), strict=True))


@lru_cache(maxsize=256)
def _usual_fast_and_slow(profile: Profile, device: Device, host: str | None) -> tuple[Constants, Constants, Constants]:
    """The constants as they are, and with those that the host has not measured at their fast and slow ends."""
    usual, measured = profile.constants(device, host), profile.host_values(device, host)
    fast, slow = dict(usual), dict(usual)
    for name, constant in DECLARED.items():
        if (constant.scope == "host" or constant.is_host_time) and name not in measured and name not in _KERNEL_SCALES:
            spread = constant.spread * (_HOST_PART_OF_ENGINE if constant.scope == "engine" else 1)
            slowing = exp(_HOST_SPREADS * (-spread if constant.is_rate else spread))
            fast[name] = min(usual[name] / slowing, constant.maximum)
            slow[name] = constant.prior if constant.quirk else min(usual[name] * slowing, constant.maximum)
    return usual, fast, slow
