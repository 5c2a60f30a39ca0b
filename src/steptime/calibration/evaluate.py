"""Scores predictions against measurements, on rows that the fit did not see wherever that is possible."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from steptime.calibration.fit import fit_profile
from steptime.calibration.kinds import FITTED_KINDS
from steptime.calibration.rows import fitted_metrics, is_held_out, no_rows_error, reason_to_skip
from steptime.graph.graph import Launch
from steptime.ops.roofline import roofline_us
from steptime.prediction.job import Job, prepare
from steptime.prediction.predictor import predict_cases
from steptime.prediction.profile import Profile, load_profile
from steptime.spec.case import Generate
from steptime.spec.errors import SteptimeError, suggest
from steptime.spec.result import Cell, Result

_FOLDS, _MAX_SINGLE_FOLDS = 5, 6


class ScoredRow(NamedTuple):
    result: Result
    metric: str
    measured: float
    predicted: float
    low: float
    high: float
    #: None for a loaded server, whose times do not follow from its operators alone.
    roofline: float | None

    @property
    def error(self) -> float:
        """Signed, as a share of the measured value."""
        return self.predicted / self.measured - 1


class Score(NamedTuple):
    """Errors are absolute, and every figure but `rows` is a share."""

    rows: int
    mean_error: float
    median_error: float
    p90_error: float
    #: Of the rows, those inside their 90% interval.
    coverage: float
    #: The intervals' median half-width.
    width: float
    #: The mean error of the datasheet's roofline.
    roofline_error: float | None


@dataclass(frozen=True)
class Evaluation:
    #: One sentence on what the fit saw of the scored rows.
    method: str
    #: The field that `groups` is keyed by.
    by: str
    overall: Score
    groups: dict[Cell, Score]
    #: The worst first.
    rows: list[ScoredRow]
    #: How many rows were left out, by reason.
    skipped: dict[str, int]


def evaluate_results(
    results: Iterable[Result], *, hold_out: str | None = None, by: str | None = None, profile: Profile | None = None
) -> Evaluation:
    skipped: Counter[str] = Counter()
    rows = []
    for result in results:
        if reason := reason_to_skip(result):
            skipped[reason] += 1
        else:
            rows.append(result)
    by = by or hold_out or "device"
    if rows:
        _values(rows, by)
    method, splits = _plan(rows, hold_out, profile) if rows else ("", iter(()))
    scored = [row for tested, fitted in splits for row in _score_rows(tested, fitted, skipped)]
    if not scored:
        raise no_rows_error("scored", skipped)
    groups: dict[Cell, list[ScoredRow]] = {}
    for row in scored:
        groups.setdefault(_value(row.result, by), []).append(row)
    scores = {value: _score(groups[value]) for value in _ordered(groups)}
    return Evaluation(
        method, by, _score(scored), scores, sorted(scored, key=lambda row: -abs(row.error)), dict(skipped)
    )


def _plan(
    rows: list[Result], hold_out: str | None, profile: Profile | None
) -> tuple[str, Iterator[tuple[list[Result], Profile]]]:
    """Which rows are scored under which profile. Fits are fresh, since the shipped one may have seen the rows."""
    marked = [row for row in rows if is_held_out(row)]
    if hold_out:
        if profile:
            raise SteptimeError("--hold-out fits its own profiles; remove it or --profile")
        return f"Each {hold_out} is predicted by a fresh fit that never saw it.", _folds(rows, hold_out)
    if marked and not profile and len(marked) < len(rows):
        method = f"Rows marked held_out are predicted by a fresh fit on the other {len(rows) - len(marked):,}."
        return method, iter([(marked, fit_profile(rows, fresh=True).profile)])
    method = "Only rows marked held_out are scored." if marked else "The profile may have been fitted on these rows."
    return method, iter([(marked or rows, profile or load_profile())])


def _folds(rows: list[Result], field: str) -> Iterator[tuple[list[Result], Profile]]:
    """Rows that lack the field are always fitted and never scored."""
    own = _values(rows, field)
    values = _ordered(set(own) - {None})
    if len(values) < 2:
        raise SteptimeError(f"every row has the same {field}, so none is left to fit; hold out another field")
    count = len(values) if len(values) <= _MAX_SINGLE_FOLDS else _FOLDS
    for fold in (set(values[first::count]) for first in range(count)):
        rest = (row for row, value in zip(rows, own, strict=True) if value not in fold)
        yield (
            [row for row, value in zip(rows, own, strict=True) if value in fold],
            fit_profile(rest, fresh=True).profile,
        )


def _value(result: Result, field: str) -> Cell:
    fields = result.case.effective()
    value: Cell = fields[field] if field in fields else result.row().get(field)
    return value


def _values(rows: Sequence[Result], field: str) -> list[Cell]:
    values = [_value(row, field) for row in rows]
    if all(value is None for value in values):
        raise SteptimeError(f"no row has a value for {field!r}.{suggest(field, rows[0].row())}")
    return values


def _ordered(values: Iterable[Cell]) -> list[Cell]:
    return sorted(values, key=lambda value: (0, value, "") if isinstance(value, int | float) else (1, 0, str(value)))


def _score_rows(rows: list[Result], profile: Profile, skipped: Counter[str]) -> Iterator[ScoredRow]:
    for row, answer in zip(rows, predict_cases((row.case for row in rows), profile), strict=True):
        # A generation is fitted on its two parts, and scored on their sum.
        metric = "total_ms" if row.total_ms else fitted_metrics(row)[0]
        if bounds := answer.interval(metric):
            roofline = None if FITTED_KINDS[row.case.kind].simulated else _roofline(prepare(row.case), metric)
            yield ScoredRow(row, metric, row.metrics[metric], answer.metrics[metric], *bounds, roofline)
        else:
            skipped[answer.message if answer.status == "error" else f"{metric} does not apply to the case"] += 1


def _roofline(job: Job, metric: str) -> float:
    """Every operator at the datasheet's rate, with no launch cost, no host and perfect overlap."""

    def total_ms(launches: Sequence[Launch]) -> float:
        return sum(roofline_us(launch.op, job.device) * launch.calls for launch in launches) / 1e3

    first_ms = decode_ms = 0.0
    for stage in job.graph.stages:
        time_ms = stage.repeats * max(total_ms(stage.launches), total_ms(stage.overlapped))
        if stage.name == "decode":
            decode_ms += time_ms
        else:
            first_ms += time_ms
    if metric == "tokens_per_s":
        return 1e3 * job.graph.tokens / (decode_ms or first_ms)
    if metric == "tpot_ms" and isinstance(job.case, Generate):
        return decode_ms / (job.case.new_tokens - 1)
    return {"time_us": first_ms * 1e3, "total_ms": first_ms + decode_ms}.get(metric, first_ms)


def _score(rows: Sequence[ScoredRow]) -> Score:
    measured, predicted, low, high = np.array([(row.measured, row.predicted, row.low, row.high) for row in rows]).T
    rooflines = [abs(row.roofline / row.measured - 1) for row in rows if row.roofline is not None]
    errors = np.abs(predicted / measured - 1)
    return Score(
        rows=len(rows),
        mean_error=float(errors.mean()),
        median_error=float(np.median(errors)),
        p90_error=float(np.quantile(errors, 0.9)),
        coverage=float(np.mean((low <= measured) & (measured <= high))),
        width=float(np.median(np.sqrt(high / low) - 1)),
        roofline_error=float(np.mean(rooflines)) if rooflines else None,
    )
