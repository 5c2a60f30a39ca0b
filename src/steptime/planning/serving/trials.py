"""Judges fleets by simulating them: briefly to rule one out, and as `predict serve` does to accept one."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any

import numpy as np

from steptime.planning.frontier import Search
from steptime.planning.limits import Limits
from steptime.planning.serving.demand import Demand
from steptime.planning.serving.estimate import MOST_UTILIZATION
from steptime.planning.serving.layouts import ReplicaLayout
from steptime.prediction.interval import uncertainties
from steptime.prediction.job import Job, prepare
from steptime.prediction.profile import Profile
from steptime.prediction.serve import simulate_job
from steptime.prediction.serve_answer import answer_serve
from steptime.prediction.serve_load import longest_request
from steptime.serving.benchmark import max_requests_per_s
from steptime.serving.cluster import Deployment, simulate
from steptime.serving.outcome import latencies
from steptime.spec.result import Result
from steptime.spec.serve import Serve

# A few hundred requests give a noisy tail, so a sample rules a fleet out only past this multiple of a limit.
_SAMPLE_ALLOWANCE = 1.05
# The requests that a prediction simulates, and about as many as it does near the server's limit.
_USUAL_EFFORT, _BUSY_EFFORT = 1000, 5000
# Past this share of its estimated throughput, a fleet may be near its real limit, which is then found.
_NEAR_ESTIMATE = 0.8
_LOAD_FIELDS = ("concurrency", "rate", "arrivals", "trace", "prompt_std", "new_tokens_std")


@dataclass
class Trials:
    demand: Demand
    #: On latencies alone.
    limits: Limits
    profile: Profile
    search: Search
    #: The requests simulated so far, which is what a search costs.
    effort: int = 0
    _results: dict[Serve, Result] = field(default_factory=dict)
    _deployments: dict[Serve, Deployment] = field(default_factory=dict)
    _replica_limits: dict[Serve, float] = field(default_factory=dict)

    def run(self, layout: ReplicaLayout, **fields: Any) -> Result:
        """The prediction of a fleet, with its cost for an hour. The search hears of it, unless it is overloaded."""
        case = layout.case.replace(**fields)
        if case not in self._results:
            job = prepare(case, layout.device)
            result = self._results[case] = answer_serve(job, self.profile)
            self._add_cost(result, job, layout)
            self.effort += _BUSY_EFFORT if "max_requests_per_s" in result.metrics else _USUAL_EFFORT
            if (limit := self._limit(layout, case)) < inf:
                result.metrics.setdefault("max_requests_per_s", limit)
            if self.keeps_up(result):
                self.search.add([result])
        return self._results[case]

    def keeps_up(self, result: Result) -> bool:
        most = MOST_UTILIZATION * result.metrics.get("max_requests_per_s", inf)
        return bool(result.fits) and (self.demand.rate or 0) <= most

    def passes(self, result: Result) -> bool:
        return self.keeps_up(result) and self.search.is_fast_enough(result)

    def may_pass(self, layout: ReplicaLayout, replicas: int) -> bool:
        if not self.limits or layout.case.prefill_replicas:
            return True
        if (load := self.demand.sample(replicas)) is None:
            return True
        self.effort += len(load.prompt)
        found = latencies(simulate(self._one_replica(layout), load), np.ones(len(load.prompt)))
        return all(found.get(metric, 0) <= _SAMPLE_ALLOWANCE * limit for metric, limit in self.limits.items())

    def fewest(self, layout: ReplicaLayout, counts: Sequence[int], guess: int) -> Result | None:
        """The smallest fleet that passes, of `counts` replicas in rising order. More replicas are never slower."""
        if not counts or not self.may_pass(layout, counts[-1]):
            return None
        start = min(bisect_left(counts, guess), len(counts) - 1)
        start += _first_true(lambda at: self.may_pass(layout, counts[start + at]), len(counts) - start, 0)
        place = _first_true(lambda at: self._is_enough(layout, counts[at]), len(counts), start)
        return self.run(layout, replicas=counts[place]) if place < len(counts) else None

    def _is_enough(self, layout: ReplicaLayout, replicas: int) -> bool:
        """A fleet near its limit takes a long simulation, so one that is past the limit is not simulated."""
        if (self.demand.rate or 0) > MOST_UTILIZATION * self._limit(layout, layout.case.replace(replicas=replicas)):
            return False
        return self.passes(self.run(layout, replicas=replicas))

    def _limit(self, layout: ReplicaLayout, fleet: Serve) -> float:
        """The requests a second that plain replicas can hold, if a steady rate comes near it. Otherwise infinite.

        A prediction gives this only once it sees a queue, which can be well past the share that a plan may use.
        """
        rate, lengths = self.demand.rate, self.demand.lengths
        if not rate or not lengths or fleet.requests or fleet.prefill_replicas:
            return inf
        if rate < _NEAR_ESTIMATE * fleet.replicas * layout.estimate.requests_per_s:
            return inf
        if layout.case not in self._replica_limits:
            self.effort += _USUAL_EFFORT
            self._replica_limits[layout.case] = max_requests_per_s(self._one_replica(layout), lengths.draw)
        return fleet.replicas * self._replica_limits[layout.case]

    def _one_replica(self, layout: ReplicaLayout) -> Deployment:
        if (case := layout.case) not in self._deployments:
            fields = {name: value for name, value in case.given().items() if name not in _LOAD_FIELDS}
            fields |= {"prompt": max(case.prefix_tokens, 1), "new_tokens": 1, "max_len": longest_request(case)}
            job = prepare(Serve(**fields).replace(requests=1, replicas=1), layout.device)
            self._deployments[case] = simulate_job(job, self.profile.constants(job.device, case.host)).deployment
        return self._deployments[case]

    def _add_cost(self, result: Result, job: Job, layout: ReplicaLayout) -> None:
        case, metrics = result.case, result.metrics
        assert isinstance(case, Serve)
        # A server that is slower by some factor needs that many more replicas.
        slowest, fastest = uncertainties(self.profile, [job], None)[0].bounds("tokens_per_s", 1)
        hourly = case.total_gpus * (case.price or 0)
        metrics |= {"cost": hourly, "cost_low": hourly / fastest, "cost_high": hourly / slowest}
        metrics["hours"] = 1.0
        running = metrics["requests_per_s"] * (metrics["total_ms"] - metrics["ttft_ms"]) / 1e3 / case.replicas
        headroom = max(1 - running / layout.estimate.held_requests, 0)
        result.tags |= {"total_gpus": case.total_gpus, "headroom": headroom}


def _first_true(is_true: Callable[[int], bool], size: int, guess: int) -> int:
    """The first place below `size` from which on it holds, or `size`. The nearer the guess, the fewer the calls."""
    false_at, true_at, place = -1, size, min(guess, size - 1)
    while true_at - false_at > 1:
        if is_true(place):
            true_at = place
        else:
            false_at = place
        stride = max(abs(place - guess), 1)
        if true_at == size:
            place = min(false_at + stride, size - 1)
        else:
            place = max(true_at - stride, 0) if false_at < 0 else (false_at + true_at) // 2
    return true_at
