"""Summarises a simulation: latencies, throughput, and the few kinds of step that they are made of."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from steptime.serving.cluster import Simulation
from steptime.serving.load import Times
from steptime.serving.steps import StepShape
from steptime.spec.metrics import PERCENTILES, percentile_metric

# Steps are of one kind if their tokens are within this factor. Smaller kinds than this share of a wait are dropped.
_KIND_FACTOR = 4
_MIN_SHARE = 0.03


class TypicalStep(NamedTuple):
    """The mean of the steps of one kind, with their share of each time."""

    #: Its place in `Deployment.pools`.
    pool: int
    step: StepShape
    of_first_token: float
    of_later_tokens: float
    of_busy_time: float


class Outcome(NamedTuple):
    #: Named as in `spec.metrics`.
    metrics: dict[str, float]
    #: The requests that the latencies stand for.
    requests: int
    mean_prompt: float
    mean_new_tokens: float
    steps: tuple[TypicalStep, ...]
    preempted_share: float
    #: Requests arrive faster than `max_requests_per_s`.
    overloaded: bool = False


def latencies(run: Simulation, weights: Times) -> dict[str, float]:
    """Means and percentiles over requests, each counted `weights` times. One token alone has no TPOT."""
    later_tokens = run.new_tokens - 1
    series = {
        "ttft_ms": (run.first_token_us - run.arrival_us, weights),
        "tpot_ms": ((run.finish_us - run.first_token_us) / np.maximum(later_tokens, 1), weights * (later_tokens > 0)),
        "total_ms": (run.finish_us - run.arrival_us, weights),
    }
    means, tails = {}, {}
    for name, (times_us, counts) in series.items():
        if counts.any():
            times_ms, counts = times_us[counts > 0] / 1e3, counts[counts > 0]
            means[name] = float(times_ms @ counts / counts.sum())
            for percent, value in zip(PERCENTILES, _percentiles(times_ms, counts), strict=True):
                tails[percentile_metric(name, percent)] = value
    return means | tails


def _percentiles(values: Times, weights: Times) -> list[float]:
    """With equal weights these are `numpy.percentile`'s, which load generators report."""
    order = np.argsort(values)
    ranks = np.cumsum(weights[order]) - weights[order]
    found: list[float] = np.interp(np.array(PERCENTILES) / 100 * ranks[-1], ranks, values[order]).tolist()
    return found


def typical_steps(run: Simulation) -> tuple[TypicalStep, ...]:
    kinds = list(_kinds(run))
    times_us = np.array([kind[2:] for kind in kinds]).reshape(-1, 3)
    shares = times_us / np.maximum(times_us.sum(axis=0), 1e-9)
    shares[shares.max(axis=1) < min(_MIN_SHARE, 1 / len(kinds))] = 0
    shares /= np.maximum(shares.sum(axis=0), 1e-9)
    return tuple(TypicalStep(*kind[:2], *row) for kind, row in zip(kinds, shares.tolist(), strict=True) if any(row))


def _kinds(run: Simulation) -> Iterator[TypicalStep]:
    """With times in place of shares."""
    for pool, schedulers in enumerate(run.schedulers):
        log = [work for scheduler in schedulers for work in scheduler.log]
        if not log:
            continue
        counts, time_us, awaited_us, shapes = zip(*log, strict=True)
        steps, time_us, awaited_us = np.array((counts, time_us, awaited_us))
        sizes = np.array(tuple(zip(*shapes, strict=True)), dtype=float)
        columns = dict(zip(StepShape._fields, sizes, strict=True))
        decoding, prompt_tokens = columns["decoding"], columns["prompt_tokens"]
        # A run of decode steps is logged with its first step's context.
        columns["context"] += (steps - 1) / 2
        scale = np.floor(np.log(decoding + prompt_tokens) / np.log(_KIND_FACTOR)) + 1
        labels = np.where(prompt_tokens > 0, scale, -scale)
        # A step that only prefills holds up the requests that are decoding, as many as decoded last.
        held_up = decoding[np.maximum.accumulate(np.where(decoding > 0, np.arange(len(decoding)), 0))]
        for label in sorted(set(labels.tolist())):
            own = labels == label
            mean = StepShape(*(sizes[:, own] @ steps[own] / steps[own].sum()).tolist())
            step = StepShape(*(round(size) for size in mean))
            waits_us = (awaited_us[own].sum(), time_us[own] @ held_up[own], time_us[own].sum())
            yield TypicalStep(pool, step, *map(float, waits_us))
