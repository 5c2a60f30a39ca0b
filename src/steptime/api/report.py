"""Writes the HTML report."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from steptime.api.sources import read_source
from steptime.planning.plan import Plan
from steptime.prediction.explain import Explanation, explain_job
from steptime.prediction.job import prepare
from steptime.prediction.predictor import predict_cases
from steptime.prediction.profile import Profile, load_profile
from steptime.reporting.html.breakdown import MAX_BARS
from steptime.reporting.html.sampling import spread
from steptime.reporting.html.summaries import Summary, summarise_cases
from steptime.spec.errors import SteptimeError, require_extra
from steptime.spec.paths import PathLike
from steptime.spec.result import Result
from steptime.spec.whole_file import write_whole
from steptime.tracking.cases import is_launch
from steptime.tracking.directions import MetricChoice
from steptime.tracking.history import find_history

_MAX_PREDICTED = {"train": 2000, "generate": 2000, "serve": 200, "op": 12_000}
_FITTED = (
    "A profile may have been fitted on these very measurements, which flatters it. "
    "For the error on cases that the fit never saw, run steptime evaluate."
)


def report(
    *sources: PathLike | Iterable[Result] | Plan,
    output: PathLike = "report.html",
    title: str = "steptime report",
    profile: PathLike | None = None,
    store: PathLike | None = None,
    warn: Callable[[str], None] = lambda line: None,
) -> Path:
    """Write one self-contained HTML page about result files, lists of results or plans; with none, about the store.

    Measured cases are predicted too, under `profile` and the shipped profiles.
    """
    require_extra("report", "jinja2", "vl_convert")
    from steptime.reporting.html.page import Contents, render_page

    output = _checked_output(Path(output))
    constants = load_profile(profile or None)
    plans = [source for source in sources if isinstance(source, Plan)]
    readings = [read_source(_results_of(source), store) for source in sources] or [read_source(None, store)]
    for source, (found, _) in zip(sources, readings, strict=False):
        # Traces in different files must not be added up as one.
        for launch in filter(is_launch, found if isinstance(source, str | os.PathLike) else ()):
            launch.run = launch.run or Path(str(source)).stem
    results = [result for found, _ in readings for result in found]
    if not results:
        raise SteptimeError("there are no results to report; measure or import some, or name a result file")
    summaries = summarise_cases(results)
    notes = [note for _, found in readings for note in found] + _add_predictions(summaries, constants)
    for note in notes:
        warn(note)
    if any(summary.prediction and summary.measured for summary in summaries):
        notes.append(_FITTED)
    history = find_history(results, MetricChoice())
    page = render_page(Contents(title, plans, results, summaries, _explain_some(summaries, constants), history, notes))
    write_whole(output, page.encode(errors="replace"))
    return output


def _results_of(source: PathLike | Iterable[Result] | Plan) -> PathLike | Iterable[Result]:
    if isinstance(source, Plan):
        return [*source.choices, *(each.closest for each in source.workloads if each.closest)]
    return source


def _checked_output(output: Path) -> Path:
    if output.suffix.lower() not in (".html", ".htm"):
        raise SteptimeError(f"the report is a web page, so {output} should end in .html")
    if not output.parent.is_dir():
        raise SteptimeError(f"cannot write {output}: the folder {output.parent} does not exist")
    return output


def _add_predictions(summaries: Sequence[Summary], profile: Profile) -> list[str]:
    """Predict the measured cases that have no stored prediction, and say which were left without."""
    wanted = [s for s in summaries if s.measured and not s.prediction and s.case.kind in _MAX_PREDICTED]
    chosen = [
        summary
        for kind, limit in _MAX_PREDICTED.items()
        for summary in spread([summary for summary in wanted if summary.case.kind == kind], limit)
    ]
    errors = []
    for summary, prediction in zip(chosen, predict_cases((summary.case for summary in chosen), profile), strict=True):
        if prediction.status == "error":
            errors.append(prediction.message)
        else:
            summary.prediction = prediction
    notes = []
    if len(chosen) < len(wanted):
        notes.append(f"Predicted an even sample of {len(chosen):,} of {len(wanted):,} cases.")
    if errors:
        notes.append(f"Cases with no prediction: {len(errors):,}. The first: {errors[0][:400]}")
    return notes


def _explain_some(summaries: Sequence[Summary], profile: Profile) -> list[tuple[Summary, Explanation]]:
    """A few whole workloads, from the first to the last."""
    workloads = [
        summary for summary in summaries if summary.prediction and summary.case.kind in ("train", "generate", "serve")
    ]
    explained = []
    for summary in spread(workloads, MAX_BARS):
        # A stored prediction's model or device file may be gone.
        with suppress(SteptimeError):
            explained.append((summary, explain_job(prepare(summary.case), profile)))
    return explained
