"""Answers a serve case by simulating it."""

from collections import OrderedDict
from typing import NamedTuple

from steptime.graph.graph import Stage
from steptime.graph.workloads.serve import ReplicaGroup, kv_pool_of, policy_of, replica_groups, transfer_stage
from steptime.graph.workloads.serve_passes import ServerPasses
from steptime.prediction.interval import Uncertainty, uncertainties
from steptime.prediction.job import Job
from steptime.prediction.profile import Profile
from steptime.prediction.serve_load import load_assumptions, load_warnings, longest_request, run_load
from steptime.prediction.serve_times import PricedSteps, host_us, stage_times_us
from steptime.serving.cluster import Deployment
from steptime.serving.outcome import Outcome
from steptime.serving.scheduler import Pool
from steptime.serving.steps import Intake
from steptime.spec.constant import Constants
from steptime.spec.device_warnings import cuda_kernel_warnings, device_warnings
from steptime.spec.result import Result, Status
from steptime.spec.serve import Serve

_OF_THROUGHPUT = ("tokens_per_s", "requests_per_s", "cost_per_million_tokens")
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


def answer_serve(job: Job, profile: Profile) -> Result:
    """An overloaded server is an answer, with a warning and the rate that it can hold."""
    case, graph, start = job.case, job.graph, job.graph.verdict
    assert isinstance(case, Serve)
    assert job.architecture
    assert start
    outcome = simulate_job(job, profile.constants(job.device, case.host)).outcome
    figures = dict(outcome.metrics)
    if case.price is not None:
        figures["cost_per_million_tokens"] = 1e6 * case.price * case.total_gpus / (3600 * figures["tokens_per_s"])
    (uncertainty,) = uncertainties(profile, [job], None)
    # In its steady state a server keeps pace with the rate, however fast it is.
    is_paced = bool(case.rate) and not case.requests and not outcome.overloaded
    metrics = {}
    for metric, value in figures.items():
        metrics[metric] = value
        if not (is_paced and metric in _OF_THROUGHPUT):
            metrics[f"{metric}_low"], metrics[f"{metric}_high"] = _bounds(uncertainty, metric, value)
    metrics |= {"params": job.architecture.params, "peak_memory_bytes": round(graph.memory.peak_bytes)} | start.metrics
    warnings = [*load_warnings(case, outcome), *graph.warnings, *start.warnings]
    if (context := job.architecture.context) and (longest := longest_request(case)) > context:
        warnings.append(f"{longest:,} tokens is past the model's context of {context:,}.")
    warnings += [*cuda_kernel_warnings(job.device), *device_warnings(case, job.device)]
    status: Status = "ok" if start.fits else "oom"
    return Result(case, "predicted", status, metrics, start.fits, start.message, tuple(warnings), uncertainty.basis)


def _bounds(uncertainty: Uncertainty, metric: str, value: float) -> tuple[float, float]:
    if metric.endswith("_ms"):
        return uncertainty.bounds(metric, value)
    low, high = uncertainty.bounds("tokens_per_s", 1)
    return (value / high, value / low) if metric == "cost_per_million_tokens" else (value * low, value * high)
