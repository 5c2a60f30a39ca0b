"""Simulates a serve job under given constants."""

from collections import OrderedDict
from typing import NamedTuple

from steptime.graph.graph import Stage
from steptime.graph.workloads.serve import ReplicaGroup, kv_pool_of, policy_of, replica_groups, transfer_stage
from steptime.graph.workloads.serve_passes import ServerPasses
from steptime.prediction.job import Job
from steptime.prediction.serve_load import load_assumptions, longest_request, run_load
from steptime.prediction.serve_times import PricedSteps, host_us, stage_times_us
from steptime.serving.cluster import Deployment
from steptime.serving.outcome import Outcome
from steptime.serving.scheduler import Pool
from steptime.serving.steps import Intake
from steptime.spec.constant import Constants
from steptime.spec.serve import Serve

_KEPT_GRIDS = 64
# Grids by replica and context. Each holds on to its constants, so their id stays theirs.
_grids: OrderedDict[tuple[ServerPasses, int, int], PricedSteps] = OrderedDict()


class Simulated(NamedTuple):
    """A job with what its load test came to."""

    job: Job
    groups: list[ReplicaGroup]
    deployment: Deployment
    outcome: Outcome


class RequestPath(NamedTuple):
    """The stages that the mean request meets, with how often it meets each before its first token and after it."""

    stages: list[Stage]
    before: list[float]
    after: list[float]
    #: In proportion to how often the server runs each.
    runs: list[float]


def simulate_job(job: Job, constants: Constants) -> Simulated:
    case = job.case
    assert isinstance(case, Serve)
    assert job.architecture
    groups = replica_groups(case, job.architecture, job.device)
    # A spread makes some requests longer than the longest that was asked for.
    most_context = 1 << longest_request(case).bit_length()
    pools = [
        Pool(
            policy_of(case, passes),
            kv_pool_of(case, passes),
            _priced(job, passes, constants, most_context),
            _front_end(passes, constants),
            replicas,
        )
        for passes, replicas in groups
    ]
    if case.prefill_replicas:
        pools[0] = pools[0]._replace(intake=_transfer(job, case, groups, constants))
    deployment = Deployment(*pools)
    return Simulated(job, groups, deployment, run_load(case, deployment, job.architecture.context))


def _priced(job: Job, passes: ServerPasses, constants: Constants, most_context: int) -> PricedSteps:
    key = (passes, id(constants), most_context)
    if key not in _grids:
        if len(_grids) >= _KEPT_GRIDS:
            _grids.popitem(last=False)
        _grids[key] = PricedSteps(job, passes, constants, most_context)
    return _grids[key]


def _front_end(passes: ServerPasses, constants: Constants) -> Intake:
    none, empty, one_token = (host_us(passes.engine.intake(*sizes), constants) for sizes in ((0, 0), (1, 0), (1, 1)))
    return Intake(none, empty - none, one_token - empty, workers=passes.replica.setup.parallel.dp)


def _transfer(job: Job, case: Serve, groups: list[ReplicaGroup], constants: Constants) -> Intake:
    decode, prefill = (group.passes for group in groups)
    tokens = case.prompt if not case.trace else longest_request(case)
    empty_us, whole_us = stage_times_us(
        job, [transfer_stage(case, decode, prefill, size) for size in (0, tokens)], constants
    )
    return Intake(empty_us, 0, (whole_us - empty_us) / tokens, workers=decode.replica.setup.parallel.dp)


def request_path(simulated: Simulated, constants: Constants) -> RequestPath:
    """Under the constants that it was simulated with, the stages add up to the simulation's mean times."""
    job, groups, _, outcome = simulated
    case, passes = job.case, [group.passes for group in groups]
    assert isinstance(case, Serve)
    once = [Stage("intake", (), blocking=passes[0].engine.intake(1, outcome.mean_prompt))]
    if case.prefill_replicas:
        once.append(transfer_stage(case, passes[0], passes[1], outcome.mean_prompt))
    steps = [passes[kind.pool].stage(kind.step) for kind in outcome.steps]
    times_us = stage_times_us(job, once + steps, constants)
    first_us, total_us = 1e3 * outcome.metrics["ttft_ms"], 1e3 * outcome.metrics["total_ms"]
    waited_us = max(first_us - sum(times_us[: len(once)]), 0)
    path = RequestPath(once + steps, [1.0] * len(once), [0.0] * len(once), [0.0] * len(once))
    for kind, time_us in zip(outcome.steps, times_us[len(once) :], strict=True):
        path.before.append(kind.of_first_token * waited_us / time_us)
        path.after.append(kind.of_later_tokens * (total_us - first_us) / time_us)
        path.runs.append(kind.of_busy_time / time_us)
    return path


def with_mean_request(job: Job, constants: Constants) -> Job:
    """The job with the stages of its mean request, which `explain` can break down."""
    simulated = simulate_job(job, constants)
    path = request_path(simulated, constants)
    stages = [
        stage._replace(repeats=before + after)
        for stage, before, after in zip(path.stages, path.before, path.after, strict=True)
    ]
    assert isinstance(job.case, Serve)
    assumptions = (*job.graph.assumptions, *load_assumptions(job.case, simulated.outcome))
    return job._replace(graph=job.graph._replace(stages=stages, assumptions=assumptions))
