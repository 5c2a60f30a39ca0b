"""What one replica could do under a perfectly even load, from a dozen priced steps.

With no queues in it, this is hopeful. It ranks layouts and rules some out; every figure shown comes from a simulation.
"""

from collections.abc import Sequence
from math import ceil, inf
from typing import NamedTuple

import numpy as np

from steptime.graph.graph import Graph
from steptime.graph.workloads.serve import kv_pool_of, policy_of, replica_groups
from steptime.planning.limits import Limits
from steptime.planning.serving.demand import Demand
from steptime.prediction.cost.common import Array
from steptime.prediction.job import Job
from steptime.prediction.timeline import Timeline
from steptime.serving.steps import StepShape
from steptime.spec.constant import Constants
from steptime.spec.serve import Serve

#: No plan runs a fleet above this share of its greatest throughput, since a rate is never known exactly.
MOST_UTILIZATION = 0.9
_BATCH_NODES = 4


class ReplicaEstimate(NamedTuple):
    #: The latencies of a lone request, by metric.
    idle_ms: dict[str, float]
    #: The most requests that can run at once within the limits on TPOT, and the requests a second that they make.
    batch: float
    requests_per_s: float
    #: The same for a replica that only decodes, and the prompts a second of one that only prefills.
    decode_batch: float
    decodes_per_s: float
    prefills_per_s: float
    #: Requests of the mean length that the cache holds.
    held_requests: float


def estimate_replicas(
    jobs: Sequence[Job], demand: Demand, limits: Limits, constants: Constants
) -> list[ReplicaEstimate]:
    """The jobs are on one device, and are priced together."""
    if not jobs:
        return []
    loads = [_EvenLoad(job, demand) for job in jobs]
    times_ms = Timeline([load.job for load in loads]).stage_times(constants).total.reshape(len(jobs), -1) / 1e3
    tpot_limit_ms = min(limits.get("tpot_ms", inf), limits.get("tpot_p99_ms", inf)) if demand.new_tokens > 1 else inf
    return [load.estimate(own_ms, tpot_limit_ms) for load, own_ms in zip(loads, times_ms, strict=True)]


class _EvenLoad:
    """In a steady batch of b, each step starts b / steps prompts, and Little's law gives b / (steps x step time)."""

    def __init__(self, job: Job, demand: Demand) -> None:
        case = job.case
        assert isinstance(case, Serve)
        assert job.architecture
        passes, ranks = replica_groups(case, job.architecture, job.device)[0]
        self._demand, self._policy, self._copies = demand, policy_of(case, passes), ranks / case.replicas
        context = demand.prompt + demand.new_tokens / 2
        self._steps = max(demand.new_tokens / self._policy.tokens_gained, 1)
        self._held = kv_pool_of(case, passes).requests(context)
        self._step_tokens = self._policy.max_tokens * self._policy.lanes
        self._batches = max(min(self._policy.max_requests, self._held), 1) ** np.linspace(0, 1, _BATCH_NODES)
        # A larger batch would need more prompt tokens than a step takes.
        self._mixed_batches = np.clip(self._step_tokens * self._steps / demand.own_tokens, 1, self._batches)
        prompt_tokens = self._mixed_batches * demand.own_tokens / self._steps

        decodes = [StepShape(round(batch), context) for batch in self._batches.tolist()]
        sizes = zip(self._mixed_batches.tolist(), prompt_tokens.tolist(), strict=True)
        mixed = [self._with_prompts(round(batch), context, tokens) for batch, tokens in sizes]
        self._mixed_share = np.minimum(prompt_tokens / [step.prompt_tokens for step in mixed], 1)
        prefills = [self._chunk(demand.own_tokens), self._chunk(demand.own_tokens_p99)]
        steps = (*decodes, *mixed, *prefills, self._with_prompts(0, 0, self._step_tokens))
        stages = {step: passes.stage(step) for step in set(steps)}
        self.job = job._replace(graph=Graph([stages[step] for step in steps], job.graph.memory, 0))

    def estimate(self, times_ms: Array, tpot_limit_ms: float) -> ReplicaEstimate:
        """`times_ms` has the time of each of the job's stages."""
        demand = self._demand
        decode_ms, mixed_ms = times_ms[:_BATCH_NODES], times_ms[_BATCH_NODES : 2 * _BATCH_NODES]
        chunk_ms, long_chunk_ms, full_ms = times_ms[2 * _BATCH_NODES :].tolist()
        between_ms = np.interp(self._mixed_batches, self._batches, decode_ms)
        step_ms = self._mixed_share * mixed_ms + (1 - self._mixed_share) * between_ms
        tpot_ms = float(decode_ms[0]) / self._policy.tokens_gained if demand.new_tokens > 1 else 0
        ttft_ms = chunk_ms * self._chunks(demand.own_tokens)
        idle_ms = {"ttft_ms": ttft_ms, "ttft_p99_ms": long_chunk_ms * self._chunks(demand.own_tokens_p99)}
        idle_ms |= {"tpot_ms": tpot_ms, "tpot_p99_ms": tpot_ms, "total_ms": ttft_ms + (demand.new_tokens - 1) * tpot_ms}
        return ReplicaEstimate(
            idle_ms,
            *self._fullest(self._mixed_batches, step_ms, tpot_limit_ms),
            *self._fullest(self._batches, decode_ms, tpot_limit_ms),
            prefills_per_s=MOST_UTILIZATION * self._copies * 1e3 * self._step_tokens / (demand.own_tokens * full_ms),
            held_requests=self._copies * self._held,
        )

    def _fullest(self, batches: Array, step_ms: Array, tpot_limit_ms: float) -> tuple[float, float]:
        """The largest batch within the limit, and its requests a second."""
        step_ms = np.maximum.accumulate(step_ms)
        batch = float(np.interp(tpot_limit_ms * self._policy.tokens_gained, step_ms, batches))
        most_per_ms = MOST_UTILIZATION * float((batches / step_ms).max())
        per_ms = min(batch / float(np.interp(batch, batches, step_ms)), most_per_ms)
        return self._copies * batch, self._copies * 1e3 * per_ms / self._steps

    def _chunks(self, own_tokens: float) -> int:
        return ceil(own_tokens / self._policy.max_tokens)

    def _chunk(self, own_tokens: float) -> StepShape:
        """The mean chunk of a lone prompt."""
        tokens, cached = ceil(own_tokens / self._chunks(own_tokens)), self._demand.prompt - self._demand.own_tokens
        return StepShape(0, 0, prompts=1, prompt_tokens=tokens, busiest_tokens=tokens, keys=cached + own_tokens / 2)

    def _with_prompts(self, decoding: int, context: float, tokens: float) -> StepShape:
        """A step with at least `tokens` of prompts. One prompt comes whole, or in whole chunks."""
        chunk = self._chunk(self._demand.own_tokens)
        total = max(round(tokens), chunk.prompt_tokens)
        busiest = max(ceil(total / self._policy.lanes), chunk.prompt_tokens)
        return StepShape(decoding, context, round(total / chunk.prompt_tokens), total, busiest, chunk.keys)
