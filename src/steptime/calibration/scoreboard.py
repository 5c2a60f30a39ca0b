"""The scoreboard: each public source, predicted with no host by a fit that never saw that source."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from steptime.calibration.kinds import FITTED_KINDS
from steptime.calibration.rows import RowSeries, build_series, group_rows
from steptime.calibration.suite import (
    PublicRun,
    PublicSource,
    PublicSuite,
    fit_suite,
    rows_to_fit,
    trusted_results,
    without_host,
)
from steptime.prediction.evidence import BlindErrors, error_metric, ranges_of, seen_in, traits
from steptime.prediction.fit_record import Fit
from steptime.prediction.interval import uncertainties
from steptime.prediction.layers import Layers
from steptime.prediction.predictor import predict_cases
from steptime.prediction.profile import Profile
from steptime.prediction.profile_file import write_fit
from steptime.spec.result import Result

#: Scored wherever a run has them, beside the times that it would be fitted on.
_ALSO_SCORED = ("ttft_p99_ms", "tpot_p99_ms", "peak_memory_bytes", "reserved_memory_bytes", "kv_tokens")
# The last is below 1, since the single worst run says little.
_DECILES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97)
# A suite is refitted once for each source, so these fits take at most this many rows of each.
_MAX_ROWS = 600


class ScoreboardLine(NamedTuple):
    """One metric of one source. Errors are shares, over the rows answered, and None if there are none."""

    source: str
    kind: str
    metric: str
    rows: int
    answered: int
    mean_error: float | None = None
    median_error: float | None = None
    #: The geometric mean of predicted over measured, less one.
    bias: float | None = None
    #: The share inside their 90% intervals, or None for a metric that has no interval.
    coverage: float | None = None
    #: The intervals' median half-width.
    width: float | None = None


class Scoreboard(NamedTuple):
    lines: list[ScoreboardLine]
    #: For the suite's layer, where intervals find them.
    blind: tuple[BlindErrors, ...]


def score_suite(suite: PublicSuite, folder: Path, layers: dict[str, Layers], *, is_base: bool = False) -> Scoreboard:
    """`layers` gives, for each source, the other layers of the profile that never saw it."""
    rows = {source.name: rows_to_fit(source, folder, min(suite.most_rows, _MAX_ROWS)) for source in suite.sources}
    with TemporaryDirectory() as drafts:

        def profile_with(fit: Fit, source: PublicSource) -> Profile:
            """The fit becomes a layer, as it would be shipped. As a user's own, its hosts would be the default."""
            path = Path(drafts, f"{len(list(Path(drafts).iterdir()))}.toml")
            write_fit(fit, path, explain=False)
            return Profile(layers=(path, *layers[source.name]) if is_base else (*layers[source.name], path))

        fits: dict[str, Fit] = {}
        made: dict[tuple[tuple[str, ...], Layers], Fit] = {}
        blind: list[BlindErrors] = []
        for source in suite.sources:
            others = {name: own for name, own in rows.items() if own and name != source.name}
            key = (tuple(others), () if is_base else layers[source.name])
            if key not in made:
                # Without a host, only the engine's and the devices' constants change a prediction.
                matters = others and (suite.engine or suite.device)
                made[key] = fit_suite(suite, others, key[1]).profile.own if matters else Fit()
            fits[source.name] = made[key]
            blind += blind_errors(source, folder, profile_with(made[key], source))
        lines: list[ScoreboardLine] = []
        for source in suite.sources:
            widths = tuple(errors for errors in blind if errors.source != source.name)
            lines += score_source(source, folder, profile_with(replace(fits[source.name], blind=widths), source))
    return Scoreboard(lines, tuple(blind))


def score_source(source: PublicSource, folder: Path, profile: Profile) -> Iterator[ScoreboardLine]:
    runs = [run for table in source.tables for run in table.read(folder) if _scored_metrics(run)]
    answers = iter(predict_cases((run.case.replace(host=None) for run in runs if run.case), profile))
    groups: dict[tuple[str, str], list[tuple[float, Result | None]]] = {}
    for run in runs:
        answer = next(answers) if run.case else None
        for metric in _scored_metrics(run):
            groups.setdefault((run.kind, metric), []).append((run.metrics[metric], answer))
    for (kind, metric), pairs in groups.items():
        answered = [(measured, answer) for measured, answer in pairs if answer and answer.metrics.get(metric)]
        line = ScoreboardLine(source.name, kind, metric, len(pairs), len(answered))
        yield _with_errors(line, answered) if answered else line


def _scored_metrics(run: PublicRun) -> list[str]:
    measured = {name for name, value in run.metrics.items() if value > 0}
    return [*FITTED_KINDS[run.kind].first_choice(measured), *(name for name in _ALSO_SCORED if name in measured)]


def _with_errors(line: ScoreboardLine, answered: Sequence[tuple[float, Result]]) -> ScoreboardLine:
    measured = np.array([value for value, _ in answered])
    ratios = np.array([answer.metrics[line.metric] for _, answer in answered]) / measured
    errors = np.abs(ratios - 1)
    line = line._replace(
        mean_error=float(errors.mean()),
        median_error=float(np.median(errors)),
        bias=float(np.expm1(np.log(ratios).mean())),
    )
    low, high = np.array([answer.interval(line.metric) or (np.nan, np.nan) for _, answer in answered]).T
    if np.isnan(low).all():
        return line
    inside = (low <= measured) & (measured <= high)
    return line._replace(coverage=float(inside.mean()), width=float(np.nanmedian(np.sqrt(high / low) - 1)))


def blind_errors(source: PublicSource, folder: Path, profile: Profile) -> Iterator[BlindErrors]:
    """One record for each workload and engine that the source ran."""
    tables = (table for table in source.tables if not table.stand_in)
    results = (without_host(result) for table in tables for result in trusted_results(table, folder))
    groups: dict[tuple[str, str], list[RowSeries]] = {}
    for key, rows in group_rows(results, Counter()).items():
        if key.engine and (series := build_series(key, rows, Counter())):
            groups.setdefault((key.workload, key.engine), []).append(series)
    for (workload, engine), members in sorted(groups.items()):
        observations = [item for series in members for item in _observations(series, profile)]
        if not observations:
            continue
        jobs = [job for series in members for job in series.jobs]
        choices = (traits(job) | {"device": job.device.name, "type": job.device.type} for job in jobs)
        # The first token is harder to predict, and a small part of most runs, so it is not what a user is quoted.
        headline = [item.error for item in observations if item.metric in ("step_ms", "tpot_ms")]
        yield BlindErrors(
            workload=workload,
            engine=engine,
            source=source.name,
            rows=len(jobs),
            error=round(float(np.median(headline or [item.error for item in observations])), 3),
            deciles=_deciles(observations),
            ranges=ranges_of(jobs),
            seen={name: values for name, values in seen_in(choices).items() if name not in ("model", "family")},
        )


class _Observation(NamedTuple):
    metric: str
    #: Absolute, as a share of the measured value.
    error: float
    #: The least width that would cover it, once the range of unknown hosts is added in quadrature.
    width: float


def _observations(series: RowSeries, profile: Profile) -> Iterable[_Observation]:
    ratios = series.predicted(profile.constants(series.key.device, None)) / series.measured
    by_row = uncertainties(profile, series.jobs, series.timeline)
    for row, metric, sign, ratio in zip(series.rows, series.metrics.tolist(), series.signs, ratios, strict=True):
        if 0 < ratio < np.inf:
            residual, host = sign * np.log(ratio), by_row[row].host_range(metric)
            explained = host.faster if residual > 0 else host.slower
            width = max(residual**2 - explained**2, 0) ** 0.5
            yield _Observation(error_metric(by_row[row].kind, metric), abs(ratio - 1), width)


def _deciles(observations: Collection[_Observation]) -> dict[str, tuple[float, ...]]:
    return {
        metric: tuple(
            np.quantile([item.width for item in observations if item.metric == metric], _DECILES).round(3).tolist()
        )
        for metric in sorted({item.metric for item in observations})
    }
