"""The results of `vllm bench serve`, and of SGLang's serving benchmark, which grew out of it."""

import re
from collections.abc import Collection, Iterator
from functools import partial
from math import sqrt
from statistics import pstdev
from typing import Any

from steptime.formats.importing import Importing, present
from steptime.formats.load_test import STATISTICS, LoadTest, Statistics, serve_result, throughput
from steptime.formats.table import Row, Table
from steptime.spec.result import Result

NAME = "vLLM or SGLang serving benchmark"

_DATE = re.compile(r"(\d{4})(\d\d)(\d\d)-(\d\d)(\d\d)(\d\d)")
#: By the start of the benchmark's `--backend`. Its other backends say nothing of the server.
_ENGINES = {"sglang": "sglang", "trt": "trtllm", "tensorrt": "trtllm"}
_SIDES = {"prompt": "input", "new_tokens": "output"}
_LAYOUT_FIELDS = ("gpus", "tensor_parallel", "data_parallel", "pipeline_parallel", "expert_parallel", "replicas")


def recognises(columns: Collection[str]) -> bool:
    return "completed" in columns and ("output_throughput" in columns or "total_output_tokens" in columns)


def read(table: Table, importing: Importing) -> Iterator[Result]:
    return importing.each(table, partial(_result, importing))


def _result(importing: Importing, row: Row) -> Result:
    row.require("completed", "total_input_tokens", "total_output_tokens")
    completed, server = row.whole("completed") or 0, row.object("server_info")
    inputs, outputs = (row.whole(f"total_{side}_tokens") or 0 for side in _SIDES.values())
    tpot = _statistics(row, "tpot")
    if not present(tpot) and present(gaps := _statistics(row, "itl")):
        # The tails of single gaps are far longer than those of a request's mean, so only the centre carries over.
        importing.note("the file has no TPOT, so the time between streamed chunks (ITL) stands in for it")
        tpot = {name: gaps[name] for name in ("mean", "p50")}
    backend = row.keyword("backend") or ""
    engine = next((engine for start, engine in _ENGINES.items() if backend.startswith(start)), None)
    test = LoadTest(
        completed=completed,
        failed=row.whole("failed") or max((row.whole("num_prompts") or 0) - completed, 0),
        prompt=inputs / completed if completed else None,
        new_tokens=outputs / completed if completed else None,
        latencies={
            "ttft_ms": _statistics(row, "ttft"),
            "tpot_ms": tpot,
            "total_ms": present(_statistics(row, "e2el")) or _statistics(row, "e2e_latency"),
        },
        tokens_per_s=throughput(row.number("output_throughput"), outputs, row.number("duration", "s")),
        requests_per_s=throughput(row.number("request_throughput"), completed, row.number("duration", "s")),
        rate=None if row.keyword("request_rate") == "trace" else row.number("request_rate"),
        concurrency=row.whole("max_concurrency"),
        arrivals=_arrivals(row, importing),
        model=row.text("model_id") or server.text("model_path"),
        timestamp=_timestamp(row),
        assumed={"engine": engine} | _spreads(row) | _server_fields(server, importing),
    )
    return serve_result(test, importing)


def _statistics(row: Row, latency: str) -> Statistics:
    found = {name: row.number(f"{name}_{latency}_ms", "ms") for name in STATISTICS}
    return found | present({"p50": row.number(f"median_{latency}_ms", "ms")})


def _arrivals(row: Row, importing: Importing) -> str | None:
    """Gaps follow a gamma distribution whose shape is `burstiness`: 1 is Poisson, and a large one is even."""
    burstiness = row.number("burstiness") or 1
    if burstiness >= 100:
        return "constant"
    if burstiness != 1:
        importing.note(f"arrivals of burstiness {burstiness:g} are taken as Poisson")
    return None


def _spreads(row: Row) -> dict[str, int]:
    """From each request's lengths, or else from SGLang's draw, which is uniform between ratio x length and length."""
    ratio, spreads = row.number("random_range_ratio"), {}
    is_sglang = "total_output_tokens_retokenized" in row.cells
    is_drawn = is_sglang and (row.keyword("dataset_name") or "").startswith("random")
    for name, side in _SIDES.items():
        if lengths := [length for length in row.numbers(f"{side}_lens") if 0 < length < 1e9]:
            spreads[f"{name}_std"] = round(pstdev(lengths))
        elif is_drawn and ratio is not None and 0 <= ratio < 1:
            spreads[f"{name}_std"] = round((row.whole(f"random_{side}_len") or 0) * (1 - ratio) / sqrt(12))
    return spreads


def _server_fields(server: Row, importing: Importing) -> dict[str, Any]:
    """SGLang's own settings. Its tp_size counts the ranks of data-parallel attention too."""
    fields: dict[str, Any] = {"engine_version": server.text("version")}
    for name, column in (("quantization", "quantization"), ("kv_dtype", "kv_cache_dtype")):
        if (server.keyword(column) or "").startswith("fp8"):
            fields[name] = "fp8"
    if "tp_size" not in server.cells or any(name in importing.defaults for name in _LAYOUT_FIELDS):
        return fields
    tensor, data, stages, experts = (server.whole(f"{axis}_size") or 1 for axis in ("tp", "dp", "pp", "ep"))
    copies = "data_parallel" if server.flag("enable_dp_attention") else "replicas"
    return fields | {"gpus": tensor * stages, "pipeline_parallel": stages, "expert_parallel": experts, copies: data}


def _timestamp(row: Row) -> str | None:
    if match := _DATE.fullmatch(row.text("date") or ""):
        row.cells["date"] = match.expand(r"\1-\2-\3T\4:\5:\6")
    return row.timestamp("date")
