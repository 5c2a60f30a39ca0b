"""Answers cases: times with their intervals, memory, hours and cost."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import islice

from steptime.prediction.interval import Uncertainty, uncertainties
from steptime.prediction.job import Job, prepare
from steptime.prediction.memory import verdict
from steptime.prediction.profile import Profile
from steptime.prediction.timeline import Timeline
from steptime.spec.case import Case
from steptime.spec.collector import collector_paused
from steptime.spec.constant import Constants
from steptime.spec.device import Device, load_device
from steptime.spec.device_warnings import cuda_kernel_warnings, device_warnings
from steptime.spec.dtypes import PRECISIONS
from steptime.spec.errors import SteptimeError
from steptime.spec.result import Result

# Enough to share numpy's overhead, and few enough that memory stays flat.
_CHUNK_CASES = 2048


def predict_cases(cases: Iterable[Case], profile: Profile) -> list[Result]:
    """One result for each case, in order. A case that cannot be predicted gets the status error."""
    device_named = cache(load_device)
    results: list[Result] = []
    for chunk in _chunks(cases):
        # Graphs are many small tuples with no cycles. Searching them for garbage would take a third of the time.
        with collector_paused():
            results += _predict_chunk(chunk, profile, device_named)
    return results


def _predict_chunk(cases: list[Case], profile: Profile, device_named: Callable[[str | None], Device]) -> list[Result]:
    jobs, answered = [], {}
    for place, case in enumerate(cases):
        try:
            job = prepare(case, device_named(case.device))
            if case.kind == "serve":
                answered[place] = _answer_serve(job, profile)
            else:
                jobs.append(job)
        except SteptimeError as error:
            answered[place] = Result(case, "predicted", "error", message=str(error))
    answers = iter(predict_jobs(jobs, profile))
    return [answered.get(place) or next(answers) for place in range(len(cases))]


def predict_jobs(jobs: Sequence[Job], profile: Profile) -> list[Result]:
    groups: dict[tuple[str | None, tuple[object, ...]], list[int]] = {}
    results = {}
    for place, job in enumerate(jobs):
        if job.case.kind == "serve":
            results[place] = _answer_serve(job, profile)
        else:
            case = job.case
            hardware = (case.device, job.device.memory_mib, case.network_gbit, case.nvlink_domain)
            groups.setdefault((case.host, hardware), []).append(place)
    for (host, _), places in groups.items():
        members = [jobs[place] for place in places]
        timeline = Timeline(members)
        constants = profile.constants(members[0].device, host)
        times = timeline.metrics(constants)
        rows = zip(*(column.tolist() for column in times.values()), strict=True)
        for place, row, uncertainty in zip(places, rows, uncertainties(profile, members, timeline), strict=True):
            timings = {metric: value for metric, value in zip(times, row, strict=True) if value == value}
            results[place] = _answer(jobs[place], timings, uncertainty, constants)
    return [results[place] for place in range(len(jobs))]


def _generation_ms(job: Job, constants: Constants) -> float:
    times_us = Timeline([job]).stage_times(constants).total.tolist()
    stages = zip(job.graph.stages, times_us, strict=True)
    return float(sum(stage.repeats * time_us for stage, time_us in stages if stage.name == "generation")) / 1e3


def _answer_serve(job: Job, profile: Profile) -> Result:
    # Other kinds of case need not pay for importing the simulator.
    from steptime.prediction.serve_answer import answer_serve

    return answer_serve(job, profile)


def _chunks(cases: Iterable[Case]) -> Iterator[list[Case]]:
    rest = iter(cases)
    while chunk := list(islice(rest, _CHUNK_CASES)):
        yield chunk


def _answer(job: Job, timings: dict[str, float], uncertainty: Uncertainty, constants: Constants) -> Result:
    case, graph, device = job.case, job.graph, job.device
    seconds = (
        timings["time_us"] / 1e6 if "time_us" in timings else (timings.get("step_ms") or timings["total_ms"]) / 1e3
    )
    if case.kind == "train" and case.objective == "grpo":
        timings["generation_ms"] = _generation_ms(job, constants)
    metrics = uncertainty.with_bounds(timings | _derived(job, seconds))
    if job.architecture:
        metrics["params"] = job.architecture.params
        peak_flops = device.peak_flops(graph.fastest_matmul or PRECISIONS[case.precision].matmul)
        metrics["mfu"] = graph.model_flops / (seconds * case.gpus * peak_flops)
    metrics["peak_memory_bytes"] = round(graph.memory.peak_bytes)
    if graph.memory.host_bytes:
        metrics["host_memory_bytes"] = round(graph.memory.host_bytes)
    if graph.memory.loading_host_bytes:
        metrics["loading_host_memory_bytes"] = round(graph.memory.loading_host_bytes)
    memory = verdict(job)
    metrics |= memory.metrics
    return Result(
        case,
        "predicted",
        "ok" if memory.fits else "oom",
        metrics,
        memory.fits,
        memory.message,
        (
            *graph.warnings,
            *_ramp_warnings(job, constants),
            *memory.warnings,
            *_context_warning(job),
            *_device_warnings(job),
        ),
        uncertainty.basis,
    )


def _derived(job: Job, seconds: float) -> dict[str, float]:
    """Figures that follow from the time, and so share its interval."""
    case, graph = job.case, job.graph
    if case.kind == "train":
        if not case.job_tokens:
            return {}
        hours = case.job_tokens / graph.tokens * seconds / 3600
    elif case.kind == "generate":
        if case.price is None:
            return {}
        hours = seconds / 3600
    else:
        rates = {"gbps": sum(launch.op.bytes for launch in graph.stages[0].launches), "gflops": graph.model_flops}
        return {metric: work / seconds / 1e9 for metric, work in rates.items() if work}
    return {"hours": hours} if case.price is None else {"hours": hours, "cost": hours * case.gpus * case.price}


def _ramp_warnings(job: Job, constants: Constants) -> list[str]:
    return [
        stage.ramp.warning
        for stage in job.graph.stages
        if stage.ramp and stage.ramp.level > constants[stage.ramp.start] and any(map(constants.get, stage.blocking))
    ]


def _device_warnings(job: Job) -> tuple[str, ...]:
    if job.case.kind == "generate" and job.case.reads_gguf:
        return tuple(device_warnings(job.case, job.device))
    return (*cuda_kernel_warnings(job.device), *device_warnings(job.case, job.device))


def _context_warning(job: Job) -> tuple[str, ...]:
    case = job.case
    if not (job.architecture and (context := job.architecture.context)):
        return ()
    length = case.seq if case.kind == "train" else case.longest_request if case.kind == "generate" else 0
    return (f"{length:,} tokens is past the model's context of {context:,}.",) if length > context else ()
