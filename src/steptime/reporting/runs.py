"""Prints the repeated runs of a command: every run for scripts, and a summary for people."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from steptime.reporting.tables import Format, write_rows
from steptime.reporting.units import quantity
from steptime.reporting.view import Row
from steptime.spec.result import Result


def write_runs(results: Sequence[Result], format: Format) -> None:
    if format.is_for_programs:
        write_rows([result.row() for result in results], format)
        return
    runs = defaultdict(list)
    for result in results:
        for metric, value in result.metrics.items():
            if metric.rpartition("_")[0] not in result.samples:
                runs[result.case.name, metric].append(value)
    rows: list[Row] = [
        {
            "name": name,
            "metric": metric,
            **{summary.__name__: quantity(metric, summary(values)) for summary in (median, min, max)},
            "runs": len(values),
        }
        for (name, metric), values in runs.items()
    ]
    if rows:
        write_rows(rows, format)
