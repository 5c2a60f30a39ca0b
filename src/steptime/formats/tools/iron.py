"""Results of AMD IRON's tests: the CSV that its CI writes, and the tables of its pull-request comments."""

import math
import re
from collections.abc import Collection, Iterator
from functools import partial

from steptime.formats.cells import is_total
from steptime.formats.importing import Importing, check_possible, imported, present
from steptime.formats.table import Row, Table
from steptime.spec.errors import SteptimeError
from steptime.spec.metrics import METRICS
from steptime.spec.result import Result

NAME = "IRON results"

# IRON's name for a quantity, then our metric and the unit that IRON prints.
_QUANTITIES = {
    "latency": ("time_us", "us"),
    "bandwidth": ("gbps", "GB/s"),
    "throughput": ("gflops", "GFLOP/s"),
    "gflops": ("gflops", "GFLOP/s"),
    "gflop_per_s": ("gflops", "GFLOP/s"),
    "ttft": ("ttft_ms", "s"),
    "tps": ("tokens_per_s", "tokens/s"),
    "total": ("total_ms", "s"),
}
_SUFFIXES = {"median": "", "mean": "_mean", "min": "_min", "max": "_max", "stddev": "_std"}
_STATISTIC = re.compile(rf"(.+?)(?:_us|_gbps|(?<!_per)_s)?_({'|'.join(_SUFFIXES)})")
_CHECKS = re.compile(r"\W*(\d{1,9}) ?/ ?(\d{1,9})")


def recognises(columns: Collection[str]) -> bool:
    marks = ("checks", "checks_total", "metric", "s1")
    return "test" in columns and "commit" in columns and any(mark in columns for mark in marks)


def read(table: Table, importing: Importing) -> Iterator[Result]:
    if "metric" in table.columns:
        return _join_metrics(table, importing)
    if "s1" in table.columns:
        repeats = [column for column in table.columns if re.fullmatch(r"s\d+", column)]
        return (run for runs in importing.each(table, partial(_runs, importing, repeats)) for run in runs)
    statistics = {column: (match[1], match[2]) for column in table.columns if (match := _STATISTIC.fullmatch(column))}
    return importing.each(table, partial(_summary, importing, statistics))


def _result(importing: Importing, row: Row, metrics: dict[str, float], repeats: int | None) -> Result:
    row.require("test")
    if is_total(row.text("test") or "") and "commit" not in row.cells:
        raise SteptimeError("it is the total of the rows above")
    commit = row.text("commit")
    return imported(
        importing.case("custom", {"name": row.text("test")}),
        metrics,
        {"repeats": repeats, "suite": row.text("suite"), "test_path": row.text("test_path")},
        commit=None if commit == "unknown" else commit,
        timestamp=row.timestamp("date"),
    )


def _summary(importing: Importing, statistics: dict[str, tuple[str, str]], row: Row) -> Result:
    """One row: a test at a commit, with statistics over its repeats."""
    metrics: dict[str, float] = {}
    for column, (quantity, statistic) in statistics.items():
        metrics |= _statistic(importing, row, column, quantity, statistic)
    passed, checks = _checks(row)
    result = _result(importing, row, _with_headlines(metrics, importing), checks)
    result.metrics |= present({"checks_passed": passed, "checks": checks})
    if passed != checks or row.keyword("status") == "fail":
        result.status, result.message = "failed", f"{passed} of {checks} checks passed"
    return result


def _join_metrics(table: Table, importing: Importing) -> Iterator[Result]:
    """One row for each metric of a test at a commit."""
    joined: dict[tuple[object, ...], list[Result]] = {}
    for part in importing.each(table, partial(_one_metric, importing)):
        results = joined.setdefault((part.case.name, part.commit, part.timestamp), [])
        if results and results[-1].metrics.keys().isdisjoint(part.metrics):
            results[-1].metrics |= part.metrics
        else:
            results.append(part)
    return (result for results in joined.values() for result in results)


def _one_metric(importing: Importing, row: Row) -> Result | None:
    quantity = (row.keyword("metric") or "").replace("/", "_per_")
    if quantity == "num tokens":
        return None
    if quantity not in _QUANTITIES:
        raise SteptimeError(f"the unit of the metric {row.text('metric')!r} is not known")
    metrics: dict[str, float] = {}
    for statistic in _SUFFIXES:
        metrics |= _statistic(importing, row, statistic, quantity, statistic)
    repeats, deviation = row.whole("n"), f"{_QUANTITIES[quantity][0]}_std"
    # These tables divide by n, where IRON's own CSV and steptime divide by n - 1.
    if repeats and 1 < repeats < 10**9 and deviation in metrics:
        metrics[deviation] *= math.sqrt(repeats / (repeats - 1))
    return _result(importing, row, _with_headlines(metrics, importing), repeats)


def _runs(importing: Importing, columns: list[str], row: Row) -> list[Result]:
    """One row with the latency of each repeat, each of which is a run of the test."""
    times_us = [time_us for column in columns if (time_us := row.number(column, "us")) is not None]
    runs = [_result(importing, row, {"time_us": time_us}, None) for time_us in times_us]
    for run in runs or [_result(importing, row, {}, None)]:
        check_possible(run)
    return runs


def _statistic(importing: Importing, row: Row, column: str, quantity: str, statistic: str) -> dict[str, float]:
    if quantity not in _QUANTITIES:
        importing.note(f"left out {quantity}, whose unit is not known")
        return {}
    metric, unit = _QUANTITIES[quantity]
    return present({metric + _SUFFIXES[statistic]: row.number(column, unit, METRICS[metric].unit)})


def _with_headlines(metrics: dict[str, float], importing: Importing) -> dict[str, float]:
    means = {name.removesuffix("_mean"): value for name, value in metrics.items() if name.endswith("_mean")}
    if means.keys() - metrics.keys():
        importing.note_means()
    return means | metrics


def _checks(row: Row) -> tuple[int | None, int | None]:
    if (text := row.text("checks")) is None:
        return row.whole("checks_passed"), row.whole("checks_total")
    if not (match := _CHECKS.fullmatch(text)):
        raise SteptimeError(f"column checks: {text!r} is not like 5/5; a spreadsheet may have made it a date")
    return int(match[1]), int(match[2])
