"""Where a prediction's time and memory go."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from steptime.graph.graph import Launch
from steptime.ops.collective import Collective, HostCopy
from steptime.ops.ggml import GgmlCopy
from steptime.prediction.cost.table import KernelTable
from steptime.prediction.job import Job
from steptime.prediction.memory import verdict
from steptime.prediction.profile import Profile
from steptime.prediction.timeline import Timeline, timer_of

Group = Literal["operators", "communication", "host"]


@dataclass(frozen=True)
class TimePart:
    """Time that one role adds to one stage. Transfers count only as far as compute does not hide them."""

    stage: str
    role: str
    group: Group
    time_us: float
    #: What limits most of it: compute, memory, launch, latency, link or host.
    bound: str


@dataclass(frozen=True)
class Explanation:
    #: They sum to the predicted time.
    time: tuple[TimePart, ...]
    #: Bytes by part, which sum to `peak_memory_bytes`.
    memory: dict[str, float]
    #: Bytes by part, which with `memory` sum to `reserved_memory_bytes`.
    overhead: dict[str, float]
    #: When the peak falls.
    moment: str
    capacity_bytes: int
    assumptions: tuple[str, ...]

    def __repr__(self) -> str:
        time_ms, peak_gib = sum(part.time_us for part in self.time) / 1e3, sum(self.memory.values()) / 2**30
        return f"<Explanation: {time_ms:,.3f} ms in {len(self.time)} parts, {peak_gib:.3g} GiB {self.moment}>"


def explain_job(job: Job, profile: Profile) -> Explanation:
    constants = profile.constants(job.device, job.case.host)
    if job.case.kind == "serve":
        from steptime.prediction.serve import with_mean_request

        job = with_mean_request(job, constants)
    stages = job.graph.stages
    times = Timeline([job]).stage_times(constants)
    operators = [launch.op for stage in stages for launch in (*stage.launches, *stage.overlapped)]
    table = KernelTable(operators, job.device, timer_of(job))
    priced = dict(
        zip(operators, zip(table.time_us(constants).tolist(), table.bounds(constants), strict=True), strict=True)
    )
    bounds: dict[tuple[str, str, Group], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for stage, kernels, exposed, waiting in zip(stages, *(column.tolist() for column in times), strict=True):
        for launches, share_us in ((stage.launches, kernels), (stage.overlapped, exposed)):
            whole_us = sum(priced[launch.op][0] * launch.calls for launch in launches)
            for launch in launches if whole_us else ():
                time_us, bound = priced[launch.op]
                part_us = stage.repeats * share_us * time_us * launch.calls / whole_us
                bounds[stage.name, launch.role, _group(launch)][bound] += part_us
        bounds[stage.name, "allocating" if stage.name == "allocator" else "waiting for the host", "host"]["host"] += (
            stage.repeats * waiting
        )
    parts = [TimePart(*key, sum(by.values()), max(by, key=by.__getitem__)) for key, by in bounds.items()]
    memory = job.graph.memory
    return Explanation(
        tuple(part for part in parts if part.time_us > 0),
        dict(memory.parts),
        verdict(job).overhead,
        memory.moment,
        job.device.memory_bytes,
        job.graph.assumptions,
    )


def _group(launch: Launch) -> Group:
    return "communication" if isinstance(launch.op, Collective | HostCopy | GgmlCopy) else "operators"
