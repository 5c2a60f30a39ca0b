"""The JSON of `vllm bench latency` and `vllm bench throughput`."""

from collections.abc import Collection, Iterator
from functools import partial

from steptime.formats.importing import Importing, imported
from steptime.formats.load_test import model_name
from steptime.formats.table import Row, Table
from steptime.spec.result import Result
from steptime.spec.samples import summarise

NAME = "vLLM benchmark"

_NEEDS = ("model", "device", "batch", "prompt", "new_tokens")


def recognises(columns: Collection[str]) -> bool:
    marks = (("avg_latency", "latencies"), ("elapsed_time", "total_num_tokens"))
    return any(first in columns and second in columns for first, second in marks)


def read(table: Table, importing: Importing) -> Iterator[Result]:
    return importing.each(table, partial(_latency if "latencies" in table.columns else _throughput, importing))


def _latency(importing: Importing, row: Row) -> Result:
    """One fixed batch, as in a generate case, but the file names at most its model."""
    row.require("avg_latency")
    model, tags = model_name(row.text("model_id")), {"model_id": row.text("model_id")}
    name = f"vllm latency, {model}" if model and "model" not in importing.defaults else "vllm latency"
    case = importing.case_or_custom("generate", name, _NEEDS, {}, {"engine": "vllm", "model": model})
    if samples := row.numbers("latencies", "s", "ms"):
        return imported(case, summarise("total_ms", samples), tags, samples={"total_ms": samples})
    importing.note_means()
    return imported(case, {"total_ms": row.number("avg_latency", "s", "ms")}, tags)


def _throughput(importing: Importing, row: Row) -> Result:
    """Its tokens a second count the prompts too, so they are only a tag."""
    row.require("elapsed_time", "num_requests")
    parts = ("vllm throughput", model_name(row.text("model_id")), f"{row.whole('num_requests')} requests")
    case = importing.case("custom", {}, {"name": ", ".join(filter(None, parts))})
    tags = {"prompt_and_output_tokens_per_s": row.number("tokens_per_second"), "model_id": row.text("model_id")}
    return imported(case, {"total_ms": row.number("elapsed_time", "s", "ms")}, tags)
