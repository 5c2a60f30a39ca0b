"""Fits a profile to measurements, and says how well it holds on rows that it did not see."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steptime.calibration.kinds import FITTED_KINDS
from steptime.calibration.rows import RowSeries, build_series, group_rows, no_rows_error
from steptime.calibration.solver import Solver
from steptime.calibration.unknowns import Freedom, Unknowns
from steptime.prediction.constants import DECLARED
from steptime.prediction.cost.common import Array
from steptime.prediction.evidence import Evidence, error_metric, model_key, ranges_of, seen_in, traits
from steptime.prediction.fit_record import DeviceFit, Fit
from steptime.prediction.profile import Profile
from steptime.spec.result import Result

Marks = NDArray[np.bool_]

_CHECKED_AT_ONCE = 2000
# A few rows are left out one or two at a time, or a fold could take all of a kind and make the error look larger.
_FOLDS, _FEW_ROW_FOLDS, _FEW_ROWS = 5, 50, 100
# A row is bad when it is off by this factor, and by this many times the typical error of its series.
_BAD_FACTOR, _BAD_TYPICAL_ERRORS = 1.4, 8
# The width assumed before any row is seen, and the rows that this assumption counts as.
_PRIOR_WIDTH, _PRIOR_WIDTH_ROWS = 0.16, 1.5
# 90% of a Laplace distribution lies within this many mean absolute errors.
_MEAN_ERRORS_IN_90 = 2.3


class SeriesError(NamedTuple):
    """Mean absolute errors, as shares, of one workload and engine on one device in one host. Bad rows count too."""

    device: str
    host: str
    workload: str
    rows: int
    error_before: float
    #: On rows held out of the fit.
    error_after: float
    #: With whole models held out, if there were several.
    new_model_error: float | None


class BadRow(NamedTuple):
    result: Result
    metric: str
    predicted: float


@dataclass(frozen=True)
class Calibration:
    profile: Profile
    errors: list[SeriesError]
    #: Rows so far from the others that the fit gave them almost no weight, the worst first.
    bad_rows: list[BadRow]
    #: How many rows were left out, by reason.
    skipped: dict[str, int]
    #: By device, the constants that bear on the rows but that the rows could not identify.
    unidentified: dict[str, list[str]]
    #: The engine of each of `errors`, empty for operators.
    engines: list[str] = field(default_factory=list)


def fit_profile(results: Iterable[Result], *, fresh: bool = False, pinned: Collection[str] = ()) -> Calibration:
    """Start from the shipped fit, or if `fresh` from datasheets and priors. `pinned` constants are not fitted.

    Over the shipped fit, what the rows say of an engine is kept with their host, and changes no other host.
    """
    return fit_over(Profile(Fit(fresh=fresh)), results, Freedom(engine=["*"] if fresh else [], pinned=pinned))


def fit_over(
    start: Profile, results: Iterable[Result], freedom: Freedom, series_rows: int | None = None
) -> Calibration:
    """Fit what `freedom` allows, and take the rest from the layers of `start`."""
    skipped: Counter[str] = Counter()
    groups = group_rows(results, skipped)
    series = [
        item
        for key, rows in groups.items()
        if (item := build_series(key, rows[: _most_rows(rows, series_rows)], skipped))
    ]
    if not series:
        raise no_rows_error("fitted", skipped)
    unknowns = Unknowns(series, start, freedom)
    solver = Solver(series, unknowns)
    before = solver.residuals
    frozen = solver.solve()
    fit = replace(_fitted_values(series, unknowns, solver.factors, frozen), fresh=start.own.fresh)
    fitted = Profile(fit, start.layers)

    new_rows, new_models = solver.held_out(_row_folds(series)), solver.held_out(_model_folds(series))
    errors, evidence = [], []
    bad_rows: list[BadRow] = []
    for item, initial, held, by_model in zip(series, before, new_rows, new_models, strict=True):
        key, rows = item.key, groups[item.key]
        count, is_bad = _check(item, rows[_most_rows(rows, series_rows) :], fitted, skipped, bad_rows)
        new_model = by_model if len(set(_models(item))) > 1 else None
        errors.append(
            SeriesError(
                device=key.device.name,
                host=key.host,
                workload=key.workload,
                rows=count,
                error_before=_mean_error(item, initial),
                error_after=_mean_error(item, held),
                new_model_error=None if new_model is None else _mean_error(item, new_model),
            )
        )
        evidence.append(_evidence(item, count, held, new_model, is_bad))
    bad_rows.sort(key=lambda row: -abs(math.log(row.predicted / row.result.metrics[row.metric])))
    unidentified: dict[str, list[str]] = {}
    stayed = {(slot.device, slot.name) for slot in compress(unknowns.slots, frozen) if slot.device}
    for device, name in sorted(stayed):
        unidentified.setdefault(device, []).append(name)
    profile = Profile(replace(fit, evidence=tuple(evidence)), start.layers)
    return Calibration(profile, errors, bad_rows, dict(skipped), unidentified, [item.key.engine for item in series])


def _most_rows(rows: Sequence[Result], asked: int | None) -> int:
    return asked or FITTED_KINDS[rows[0].case.kind].most_rows


def _fitted_values(series: Sequence[RowSeries], unknowns: Unknowns, factors: Array, frozen: Array) -> Fit:
    fit = Fit()
    for key in (item.key for item in series):
        fit.devices.setdefault(key.device.name, DeviceFit(key.device.generation, key.device.type)).hosts[key.host] = {}
    for slot, value, is_frozen in zip(unknowns.slots, np.exp(unknowns.logs(factors)), frozen, strict=True):
        if is_frozen:
            continue
        if slot.device is None:
            values = fit.engine
        else:
            device = fit.devices[slot.device]
            values = device.constants if slot.host is None else device.hosts[slot.host]
        constant = DECLARED[slot.name]
        # Rounded as the file will hold it, so that a saved profile predicts the same.
        values[slot.name] = _rounded(np.clip(value, constant.prior / 1e5, min(constant.maximum, constant.prior * 1e5)))
    return fit


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def _row_folds(series: Sequence[RowSeries]) -> list[Array]:
    """Repeats of a case share a fold."""
    count = _FEW_ROW_FOLDS if sum(len(item.results) for item in series) <= _FEW_ROWS else _FOLDS
    return [1.0 * (np.unique(item.fingerprints, return_inverse=True)[1] % count)[item.rows] for item in series]


def _models(series: RowSeries) -> list[str]:
    return [model_key(job.architecture) if job.architecture else "" for job in series.jobs]


def _model_folds(series: Sequence[RowSeries]) -> list[Array]:
    """Each host's models are assigned to folds in turn. -1 marks rows that are never held out."""
    models: dict[str, set[str]] = {}
    for item in series:
        if len(own := set(_models(item))) > 1:
            models.setdefault(item.key.host, set()).update(own)
    folds = {(host, model): place % _FOLDS for host, own in models.items() for place, model in enumerate(sorted(own))}
    return [
        np.array([folds.get((item.key.host, model), -1.0) for model in _models(item)])[item.rows] for item in series
    ]


def _check(
    series: RowSeries, rest: Sequence[Result], profile: Profile, skipped: Counter[str], bad_rows: list[BadRow]
) -> tuple[int, Marks]:
    """Add the outliers among a series' rows and the `rest` to `bad_rows`.

    Returns the number of rows checked, and which of the series' own observations are outliers.
    """
    constants = profile.constants(series.key.device, series.key.host)
    count, is_bad = 0, []
    limits: dict[str, float] = {}
    for part in _parts(series, rest, skipped):
        count += len(part.results)
        residuals = part.residuals(constants)
        for metric in part.metric_names:
            typical = float(np.median(np.abs(residuals[part.metrics == metric])))
            limits.setdefault(metric, max(math.log(_BAD_FACTOR), _BAD_TYPICAL_ERRORS * typical))
        is_bad.append(part.is_fitted & (np.abs(residuals) > [limits[metric] for metric in part.metrics]))
        predicted = part.measured * np.exp(part.signs * residuals)
        for place in np.flatnonzero(is_bad[-1]):
            bad_rows.append(BadRow(part.results[part.rows[place]], str(part.metrics[place]), float(predicted[place])))
    return count, is_bad[0]


def _parts(series: RowSeries, rest: Sequence[Result], skipped: Counter[str]) -> Iterator[RowSeries]:
    yield series
    for first in range(0, len(rest), _CHECKED_AT_ONCE):
        if part := build_series(series.key, rest[first : first + _CHECKED_AT_ONCE], skipped):
            yield part


def _mean_error(series: RowSeries, residuals: Array, among: Marks | bool = True) -> float:
    return float(np.mean(np.abs(np.expm1(residuals * series.signs))[series.is_fitted & among]))


def _evidence(series: RowSeries, count: int, held: Array, new_model: Array | None, is_bad: Marks) -> Evidence:
    # A few outliers among a few rows are faults of the measurement. More than a tenth are faults of the model.
    bad, fitted = is_bad.sum(), series.is_fitted.sum()
    good = ~is_bad if bad <= max(0.1 * fitted, 1) and bad < fitted < _FEW_ROWS else np.full(len(is_bad), True)
    cases, kind = len(set(series.fingerprints)), series.results[0].case.kind
    kept_as = np.array([error_metric(kind, metric) for metric in series.metrics])
    spreads = {
        metric: _spread(held[good & (kept_as == metric)], cases) for metric in sorted(set(kept_as[good].tolist()))
    }
    return Evidence(
        workload=series.key.workload,
        engine=series.key.engine,
        device=series.key.device.name,
        host=series.key.host,
        rows=count,
        error=round(_mean_error(series, held, good), 3),
        spread=_spread(held[good & series.is_fitted], cases),
        spreads={} if spreads.keys() <= {"time_us", "step_ms"} else spreads,
        ranges=ranges_of(series.jobs),
        seen=seen_in(map(traits, series.jobs)),
        new_model_spread=None if new_model is None else _spread(new_model[good & series.is_fitted], cases),
    )


def _spread(residuals: Array, cases: int) -> float:
    """The factor that holds 90% of the residuals, with the small-sample rank of split conformal prediction."""
    width = float(np.quantile(np.abs(residuals), min(0.9 * (1 + 1 / len(residuals)), 1)))
    if len(residuals) < _FEW_ROWS:
        # With few rows that quantile is one of the two worst residuals, which is noisy, so the mean caps it.
        width = min(width, _MEAN_ERRORS_IN_90 * float(np.abs(residuals).mean()))
    pooled = (cases * width**2 + _PRIOR_WIDTH_ROWS * _PRIOR_WIDTH**2) / (cases + _PRIOR_WIDTH_ROWS)
    return _rounded(math.exp(min(pooled**0.5, 10)))
