"""The reprs and HTML views of results, sweeps, plans, comparisons and diagnoses. They say what the terminal says."""

from collections.abc import Sequence

from steptime.diagnosis.findings import Diagnosis
from steptime.planning.plan import Plan
from steptime.reporting.comparison import comparison_view
from steptime.reporting.diagnosis import diagnosis_view
from steptime.reporting.figures import fit_word, is_overloaded, speed_of
from steptime.reporting.html.blocks import as_html
from steptime.reporting.measured import measured_view
from steptime.reporting.plan import plan_headline, plan_view, plan_warnings
from steptime.reporting.prediction import prediction_view
from steptime.reporting.results import USUAL_METRICS, labelled_warnings, results_headline, results_view
from steptime.reporting.settings import subject
from steptime.reporting.text import printable
from steptime.reporting.units import heading, quantity
from steptime.reporting.view import Block, Grid, Headline, Sentences, View
from steptime.spec.display import Displayed
from steptime.spec.metrics import base_metric
from steptime.spec.result import Result, Results
from steptime.tracking.comparison import Comparison

_LONGEST_REPR = 240
_MOST_ROWS = 40
_MOST_WARNINGS = 8
_MOST_OWN_METRICS = 6
_FITS = {"yes": "fits", "barely": "barely fits", "unsure": "fit undecided", "no": "does not fit"}
_THE_REST = "to_pandas()"


def one_line(answer: Displayed) -> str:
    if isinstance(answer, Result):
        sentences = [_result_line(answer)]
    elif isinstance(answer, Results):
        headline = results_headline(answer)
        sentences = [*headline.remarks[-1:], headline.text]
    elif isinstance(answer, Plan):
        sentences = [plan_headline(each).text for each in answer.workloads]
    else:
        sentences = [block.text for block in _view(answer) if isinstance(block, Headline)]
    line = printable(" ".join(sentences)).removesuffix(".")
    return line if len(line) <= _LONGEST_REPR else f"{line[: _LONGEST_REPR - 3]}..."


def html_view(answer: Displayed) -> str:
    return as_html([part for block in _view(answer) for part in _shortened(block)])


def _view(answer: Displayed) -> View:
    match answer:
        case Result():
            return _results_view([answer])
        case Results():
            return _results_view(answer)
        case Plan():
            return [*plan_view(answer), _warnings(plan_warnings(answer))]
        case Comparison():
            return comparison_view(answer, every=True)
        case Diagnosis():
            return diagnosis_view(answer)
    raise NotImplementedError(f"{type(answer).__name__} has no view")


def _results_view(results: Sequence[Result]) -> View:
    if any(name.startswith("predicted_") for result in results for name in result.tags):
        return measured_view(results)
    if len(results) == 1 and results[0].source == "predicted" and speed_of(results[0]):
        view = prediction_view(results[0], getattr(results[0], "explanation", None))
    else:
        view = results_view(results, (*USUAL_METRICS, *_own_metrics(results)))
    return [*view, _warnings(labelled_warnings(results, _THE_REST))]


def _own_metrics(results: Sequence[Result]) -> list[str]:
    """Those that a user's command printed."""
    names = dict.fromkeys(name for result in results for name in result.metrics)
    return [name for name in names if not base_metric(name)][:_MOST_OWN_METRICS]


def _warnings(warnings: Sequence[str]) -> Sentences:
    lines = [f"Warning: {warning}" for warning in warnings[:_MOST_WARNINGS]]
    if len(warnings) > _MOST_WARNINGS:
        lines.append(f"{_THE_REST} has {len(warnings) - _MOST_WARNINGS:,} more warnings.")
    return Sentences(lines, "doubtful")


def _shortened(block: Block) -> View:
    if not isinstance(block, Grid) or len(block.rows) <= _MOST_ROWS:
        return [block]
    note = f"These are the first {_MOST_ROWS} of {len(block.rows):,} rows; {_THE_REST} has them all."
    return [block._replace(rows=block.rows[:_MOST_ROWS]), Sentences([note], "dim")]


def _result_line(result: Result) -> str:
    what = f"{result.source} {subject(result.case.effective()) or result.case.kind}"
    if result.status != "ok":
        state = "does not fit" if result.status == "oom" else result.status
        return f"{what}: {', '.join(filter(None, (state, result.message)))}"
    others = (f"{heading(name)} {quantity(name, value)}" for name, value in list(result.metrics.items())[:3])
    parts = [speed_of(result) or ", ".join(others) or "no metrics"]
    if result.cost is not None and result.case.kind == "train":
        parts.append(f"{quantity('cost', result.cost)} in all")
    if result.source == "predicted" and result.case.kind != "op":
        parts.append("overloaded" if is_overloaded(result) else _FITS[fit_word(result)])
    return f"{what}: {', '.join(parts)}"
