"""Load tests' reports that are not tables, as rows with the keys of the same tools' JSON."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from steptime.formats.cells import column_name
from steptime.formats.source import check_size
from steptime.formats.table import RawRow, Table, object_cells

_SERVING_RESULT = re.compile(r"Successful requests:\s+\d")
_AIPERF_HEADER = re.compile(r'^[ "]*metric[ "]*([,;\t])[ "]*avg\b', re.IGNORECASE | re.MULTILINE)
_MAX_CHARACTERS_ABOVE = 4096

# vLLM prints these above its block of results too, and SGLang prints them first in its own.
_OPENING_LABELS = {
    "Backend": "backend",
    "Traffic request rate": "request_rate",
    "Request rate configured (RPS)": "request_rate",
    "Maximum request concurrency": "max_concurrency",
    "Max request concurrency": "max_concurrency",
    "Max reqeuest concurrency": "max_concurrency",
    "Successful requests": "completed",
}
_LABELS = _OPENING_LABELS | {
    "Failed requests": "failed",
    "Benchmark duration (s)": "duration",
    "Total input tokens": "total_input_tokens",
    "Total generated tokens": "total_output_tokens",
    "Request throughput (req/s)": "request_throughput",
    "Output token throughput (tok/s)": "output_throughput",
}
_FIGURE = re.compile(
    rf"(?:(?P<label>{'|'.join(map(re.escape, _LABELS))})"
    r"|(?P<statistic>Mean|Median|P\d\d) (?P<latency>TTFT|TPOT|ITL|E2EL|E2E Latency) \(ms\))"
    r":[^\S\r\n]*(?P<value>[\w.,+-]+)"
    r"|\bmodel='(?P<model>[^'\r\n]{1,300})'"
)
_NOT_SET = ("None", "not")


def load_test_table(text: str, path: Path) -> Table | None:
    """None unless `text` is what `vllm bench serve` or SGLang's benchmark prints, or aiperf's CSV."""
    header = _AIPERF_HEADER.search(text, 0, _MAX_CHARACTERS_ABOVE)
    # Anyone's table may have these two headings.
    if header and "sequence length" in text.lower():
        rows = [RawRow(1, _aiperf_cells(text[header.start() :], delimiter=header[1]))]
    elif "Successful requests:" in text and _SERVING_RESULT.search(text):
        rows = [row for row in _printed_rows(text) if "completed" in row.cells]
    else:
        return None
    check_size(path, rows=len(rows))
    columns = list(dict.fromkeys(name for row in rows for name in row.cells))
    return Table(path, columns, lambda: rows, may_hold_commas=bool(header and header[1] != ","))


def _printed_rows(text: str) -> Iterator[RawRow]:
    """Labels are found anywhere, so a log's prefixes, a quote's marks and lost line breaks do no harm."""
    cells: dict[str, Any] = {}
    line, first_line, counted = 1, 1, 0
    for found in _FIGURE.finditer(text):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        if "duration" in cells and (found["model"] or found["label"] in _OPENING_LABELS):
            yield RawRow(first_line, cells)
            cells = {}
        if found["label"] == "Successful requests":
            first_line = line
        if found["model"]:
            cells["model_id"] = found["model"]
        elif found["value"] not in _NOT_SET:
            key = _LABELS.get(found["label"]) or column_name(f"{found['statistic']} {found['latency']} ms")
            cells[key] = found["value"]
    yield RawRow(first_line, cells)


def _aiperf_cells(text: str, delimiter: str) -> dict[str, Any]:
    """Its tables have a metric in each row, named with its unit, as in `Request Latency (ms)`."""
    metrics: dict[str, dict[str, str]] = {}
    headings: list[str] = []
    records = csv.reader(text.strip().splitlines(), delimiter=delimiter, skipinitialspace=True)
    for label, *values in filter(None, records):
        if column_name(label) == "metric":
            headings = ["avg" if heading == "value" else heading for heading in map(column_name, values)]
        else:
            name, _, unit = label.strip().partition(" (")
            metrics.setdefault(name, {"unit": unit.removesuffix(")"), **dict(zip(headings, values, strict=False))})
    return object_cells(metrics)
