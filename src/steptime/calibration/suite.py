"""Suites of public measurements, each of which is fitted into one layer of the shipped profile."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from steptime.calibration.fit import Calibration, fit_over
from steptime.calibration.rows import group_rows
from steptime.calibration.unknowns import Freedom
from steptime.prediction.fit_record import Fit
from steptime.prediction.layers import Layers
from steptime.prediction.profile import Profile
from steptime.spec.case import Case
from steptime.spec.result import Result


class PublicRun(NamedTuple):
    kind: str
    #: None where steptime cannot express the run.
    case: Case | None
    metrics: dict[str, float]


class PublicTable(NamedTuple):
    #: Takes the folder of public measurements.
    read: Callable[[Path], Iterable[PublicRun]]
    #: False for runs that are only scored.
    fitted: bool = True
    #: Metrics that are scored, but too doubtful to fit or to set intervals by.
    doubtful: tuple[str, ...] = ()
    #: The runs used other software than the engine that they are filed under, so they set none of its intervals.
    stand_in: bool = False


class PublicSource(NamedTuple):
    """One group's measurements, which the scoreboard holds out together."""

    name: str
    tables: Sequence[PublicTable]
    #: Its hosts get no constants of their own, so its rows set the engine's values in full.
    typical: bool = False


class PublicSuite(NamedTuple):
    sources: Sequence[PublicSource]
    #: The engine constants that this suite fits. Names may hold wildcards, as in `vllm_*`.
    engine: Collection[str] = ()
    #: The device constants that it fits.
    device: Collection[str] = ()
    #: Constants that not even its hosts may change.
    pinned: Collection[str] = ()
    #: Of each source, at most this many rows are fitted, spread over its devices, hosts and models.
    most_rows: int = 200
    #: The same for each device, host and engine, where it should be fewer than in a user's calibration.
    series_rows: int | None = None


def trusted_results(table: PublicTable, folder: Path) -> list[Result]:
    return [
        Result(run.case, "imported", metrics={name: run.metrics[name] for name in run.metrics.keys() - table.doubtful})
        for run in table.read(folder)
        if run.case
    ]


def rows_to_fit(source: PublicSource, folder: Path, most_rows: int) -> list[Result]:
    results = [result for table in source.tables if table.fitted for result in trusted_results(table, folder)]
    in_turn = chain.from_iterable(zip_longest(*group_rows(results, Counter()).values()))
    return list(islice(filter(None, in_turn), most_rows))


def fit_suite(suite: PublicSuite, rows: dict[str, list[Result]], layers: Layers) -> Calibration:
    """Fit the `rows` of each named source over `layers`, or with no layers afresh."""
    start = Profile(Fit(fresh=not layers), layers)
    typical = [source.name for source in suite.sources if source.typical and source.name in rows]
    freedom = Freedom(
        device=suite.device,
        engine=suite.engine,
        pinned=suite.pinned,
        typical_hosts={row.case.host or "" for name in typical for row in rows[name]},
        settled_hosts={host for device in start.fit.devices.values() for host, own in device.hosts.items() if own},
    )
    return fit_over(start, chain.from_iterable(rows.values()), freedom, suite.series_rows)


def without_host(result: Result) -> Result:
    return replace(result, case=result.case.replace(host=None))
