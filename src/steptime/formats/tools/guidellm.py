"""guidellm's benchmarks.json, in its layout of 2025 and in the later ones, which keep settings under `config`."""

from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any

from steptime.formats.importing import Importing
from steptime.formats.load_test import LoadTest, Statistics, serve_result
from steptime.formats.table import Row, Table
from steptime.spec.errors import SteptimeError
from steptime.spec.metrics import PERCENTILES
from steptime.spec.result import Result

NAME = "guidellm"

# Its time_per_output_token_ms divides by every token, the first included, so it is not our TPOT.
_LATENCIES = {
    "ttft_ms": ("time_to_first_token_ms", "ms"),
    "tpot_ms": ("inter_token_latency_ms", "ms"),
    "total_ms": ("request_latency", "s"),
}
_LENGTHS = {"prompt": "prompt_token_count", "new_tokens": "output_token_count"}


def recognises(columns: Collection[str]) -> bool:
    return "benchmarks" in columns and set(columns) <= {"benchmarks", "metadata", "args", "config"}


def read(table: Table, importing: Importing) -> Iterator[Result]:
    table.counted_in = "benchmark"
    benchmarks = (benchmark for report in table for benchmark in report.objects("benchmarks"))
    return importing.each(benchmarks, partial(_result, importing))


def _result(importing: Importing, row: Row) -> Result:
    row.require("metrics")
    metrics, settings = row.object("metrics"), row.object("config" if "config" in row.cells else "args")
    # Requests that were cut off by the end of the run are `incomplete`, and no failures.
    totals = (metrics if "request_totals" in metrics.cells else row).object("request_totals")
    totals.require("successful")

    def of_successful(name: str) -> Row:
        return metrics.object(name).object("successful")

    spreads = {f"{name}_std": of_successful(column).number("std_dev") or 0 for name, column in _LENGTHS.items()}
    test = LoadTest(
        completed=totals.whole("successful") or 0,
        failed=totals.whole("errored") or 0,
        prompt=of_successful(_LENGTHS["prompt"]).number("mean"),
        new_tokens=of_successful(_LENGTHS["new_tokens"]).number("mean"),
        latencies={name: _statistics(of_successful(column), unit) for name, (column, unit) in _LATENCIES.items()},
        tokens_per_s=of_successful("output_tokens_per_second").number("mean"),
        requests_per_s=of_successful("requests_per_second").number("mean"),
        model=settings.object("backend").text("model") or row.object("worker").text("backend_model"),
        timestamp=_timestamp(row.number("start_time") or row.object("scheduler_metrics").number("start_time")),
        assumed={name: round(spread, 0) for name, spread in spreads.items()},
        **_load(settings, peak_in_flight=of_successful("request_concurrency").number("max")),
    )
    return serve_result(test, importing)


def _statistics(summary: Row, unit: str) -> Statistics:
    percentiles = summary.object("percentiles")
    found = {f"p{percent}": percentiles.number(f"p{percent}", unit, "ms") for percent in PERCENTILES}
    columns = {"mean": "mean", "std": "std_dev", "p50": "median"}
    return found | {name: summary.number(column, unit, "ms") for name, column in columns.items()}


def _load(settings: Row, peak_in_flight: float | None) -> dict[str, Any]:
    strategy, profile = settings.object("strategy"), settings.object("profile")
    kind = strategy.keyword("type") or strategy.keyword("kind")
    if kind in ("synchronous", "concurrent"):
        return {"concurrency": strategy.whole("streams") or 1}
    if kind == "throughput" and peak_in_flight and 1 <= peak_in_flight < 1e9:
        return {"concurrency": round(peak_in_flight), "chosen_load": "most throughput"}
    if kind not in ("constant", "poisson"):
        return {}
    load: dict[str, Any] = {"rate": strategy.number("rate"), "arrivals": kind}
    if "sweep" in (profile.keyword("type"), profile.keyword("kind")):
        load["chosen_load"] = f"sweep step {settings.whole('strategy_index') or settings.whole('run_index')}"
    return load


def _timestamp(epoch_s: float | None) -> str | None:
    try:
        return datetime.fromtimestamp(epoch_s, UTC).isoformat(timespec="milliseconds") if epoch_s else None
    except (ValueError, OverflowError, OSError):
        raise SteptimeError(f"start_time {epoch_s:g} is no time") from None
