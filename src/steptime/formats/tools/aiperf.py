"""aiperf's profile_export_aiperf.json and .csv."""

from collections.abc import Collection, Iterator
from functools import partial

from steptime.formats.importing import Importing
from steptime.formats.load_test import STATISTICS, LoadTest, Statistics, serve_result, throughput
from steptime.formats.table import Row, Table
from steptime.spec.result import Result

NAME = "aiperf"

# Its inter-token latency is one mean for each request, which is our TPOT.
_LATENCIES = {"ttft_ms": "time_to_first_token", "tpot_ms": "inter_token_latency", "total_ms": "request_latency"}
_LENGTHS = {"prompt": "input_sequence_length", "new_tokens": "output_sequence_length"}


def recognises(columns: Collection[str]) -> bool:
    return "aiperf_version" in columns or all(name in columns for name in ("request_latency", *_LENGTHS.values()))


def read(table: Table, importing: Importing) -> Iterator[Result]:
    return importing.each(table, partial(_result, importing))


def _result(importing: Importing, row: Row) -> Result:
    def mean(metric: str) -> float | None:
        return row.object(metric).number("avg")

    config = row.object("input_config")
    load, models = config.object("loadgen"), config.object("endpoint").cells.get("model_names")
    failed = row.object("error_request_count").whole("avg") or 0
    if not failed:
        row.require("request_count", *_LENGTHS.values())
    assumed = {f"{name}_std": round(row.object(key).number("std") or 0, 0) for name, key in _LENGTHS.items()}
    if (hit_percent := mean("theoretical_prefix_cache_hit")) and 0 < hit_percent <= 100:
        importing.note("the share of the prompts that a cache could hit is taken as one shared prefix")
        assumed["prefix_tokens"] = (mean(_LENGTHS["prompt"]) or 0) * hit_percent // 100
    pattern = load.keyword("arrival_pattern") or load.keyword("request_rate_mode")
    test = LoadTest(
        completed=row.object("request_count").whole("avg") or 0,
        failed=failed,
        prompt=mean(_LENGTHS["prompt"]),
        new_tokens=mean(_LENGTHS["new_tokens"]),
        latencies={name: _statistics(row.object(key)) for name, key in _LATENCIES.items()},
        tokens_per_s=throughput(
            mean("output_token_throughput"), mean("total_output_tokens"), mean("benchmark_duration")
        ),
        requests_per_s=throughput(mean("request_throughput"), mean("request_count"), mean("benchmark_duration")),
        rate=load.number("request_rate"),
        concurrency=load.whole("concurrency"),
        arrivals="constant" if pattern == "constant" else None,
        model=str(models[0]) if isinstance(models, list) and models else None,
        timestamp=row.timestamp("start_time"),
        assumed=assumed,
    )
    return serve_result(test, importing)


def _statistics(metric: Row) -> Statistics:
    unit = metric.keyword("unit") or "ms"
    return {name: metric.number("avg" if name == "mean" else name, unit, "ms") for name in STATISTICS}
