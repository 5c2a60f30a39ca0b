"""How each kind of case is fitted."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from steptime.prediction.evidence import Prepared, Timed
from steptime.prediction.job import prepare
from steptime.prediction.serve_timeline import ServeTimeline, prepare_serve
from steptime.prediction.timeline import Timeline
from steptime.spec.device import Device


class FittedKind(NamedTuple):
    #: Resolves one case on a device, or raises `SteptimeError`.
    prepare: Callable[[Any, Device], Prepared]
    timeline: Callable[[Sequence[Any]], Timed]
    #: A row is fitted on the first choice that it has. The others follow from it, and would count the run twice.
    metrics: Sequence[tuple[str, ...]]
    #: More rows of one series than these change no constant. The rest are only checked against the fit.
    most_rows: int
    #: Metrics that are not fitted, but whose errors are kept for their intervals.
    checked: tuple[str, ...] = ()
    #: How many times noisier than the others a metric is expected to be.
    noise: Mapping[str, float] = {}
    #: Its times come from a simulation, so they are slow to work out and not quite smooth in the constants.
    simulated: bool = False

    def first_choice(self, measured: Collection[str]) -> tuple[str, ...]:
        return next((names for names in self.metrics if all(name in measured for name in names)), ())


FITTED_KINDS = {
    "op": FittedKind(prepare, Timeline, [("time_us",)], most_rows=1500),
    "train": FittedKind(prepare, Timeline, [("step_ms",), ("tokens_per_s",)], most_rows=600),
    "generate": FittedKind(
        prepare,
        Timeline,
        [
            ("ttft_ms", "tpot_ms"), ("total_ms",), ("ttft_ms", "tokens_per_s"), ("tpot_ms",), ("tokens_per_s",),
            ("ttft_ms",),
        ],
        most_rows=600,
    ),
    "serve": FittedKind(
        prepare_serve,
        ServeTimeline,
        [
            ("tpot_ms", "ttft_ms"), ("tpot_p50_ms", "ttft_p50_ms"), ("tpot_ms",), ("tokens_per_s",), ("total_ms",),
            ("requests_per_s",), ("ttft_ms",),
        ],
        most_rows=150,
        checked=("ttft_p50_ms", "ttft_p99_ms", "tpot_p50_ms", "tpot_p99_ms", "total_ms", "tokens_per_s"),
        # Queueing magnifies any error in the wait for the first token.
        noise={"ttft_ms": 4, "ttft_p50_ms": 4},
        simulated=True,
    ),
}  # fmt: skip
