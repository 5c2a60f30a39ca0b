"""One record for each case: its latest measurements beside its prediction."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isfinite
from statistics import median

from steptime.reporting.html.wording import descriptions
from steptime.spec.case import Case
from steptime.spec.metrics import METRICS, TIMINGS
from steptime.spec.result import Result
from steptime.tracking.cases import Key, by_case, case_names, evidence, metric_names, run_values
from steptime.tracking.directions import better
from steptime.tracking.order import moment

_NO_USABLE_VALUE = "zero or not finite"


@dataclass(slots=True)
class Summary:
    key: Key
    #: As its history names it.
    name: str
    #: Its label, and all that tells it from other cases of its kind.
    description: str
    case: Case
    #: Those of the commit that was measured last.
    runs: list[Result]
    #: Medians over the runs.
    measured: dict[str, float]
    prediction: Result | None

    @property
    def status(self) -> str:
        results = self.runs or ([self.prediction] if self.prediction else [])
        if status := next((result.status for result in results if result.status != "ok"), None):
            return status
        tracked = [metric for run in self.runs for metric in run.metrics if better(metric)]
        return _NO_USABLE_VALUE if tracked and not self.headline else "ok"

    @property
    def is_faulty(self) -> bool:
        return self.status not in ("ok", "oom")

    @property
    def headline(self) -> str | None:
        """The metric that stands for the case."""
        metrics = self.measured or (self.prediction.metrics if self.prediction and not self.runs else {})
        if self.case.kind == "train" and "tokens_per_s" in metrics:
            return "tokens_per_s"
        # At a fixed rate a server's throughput is the load's own, and says nothing of the server.
        if getattr(self.case, "rate", None) and "tpot_ms" in metrics:
            return "tpot_ms"
        own = sorted((metric for metric in metrics if better(metric)), key=lambda metric: metric in METRICS)
        known = [metric for metric in TIMINGS if metric in metrics]
        return next(iter(own + known if own and own[0] not in METRICS else known + own), None)

    def predicted(self, metric: str) -> float | None:
        return self.prediction.metrics.get(metric) if self.prediction else None


def summarise_cases(results: Sequence[Result]) -> list[Summary]:
    groups = by_case(results)
    summaries = []
    keys = list(groups)
    for key, name, description in zip(keys, case_names(keys), descriptions(keys), strict=True):
        group = groups[key]
        runs = _latest(evidence(group))
        measured = {metric: median(values) for metric in metric_names(runs) if (values := run_values(runs, metric))}
        stored = (result for result in reversed(group) if result.source == "predicted" and _is_drawable(result))
        summaries.append(Summary(key, name, description, group[-1].case, runs, measured, next(stored, None)))
    return summaries


def _is_drawable(prediction: Result) -> bool:
    return bool(prediction.metrics) and all(map(isfinite, prediction.metrics.values()))


def _latest(runs: list[Result]) -> list[Result]:
    if len({run.commit for run in runs}) < 2:
        return runs
    last = max(reversed(runs), key=lambda run: moment([run]) or 0)
    return [run for run in runs if run.commit == last.commit]
