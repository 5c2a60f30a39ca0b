"""Recognises the results that release 0.1.0 imported under another case.

It stored a serving benchmark as a `generate` or `custom` case with medians, left the model out of vLLM's other
benchmarks, and knew a test of llama-bench by its name alone. Their digests differ from today's, so they are matched by
the figures that both forms hold.
"""

import json
import sqlite3
from collections import Counter
from collections.abc import Sequence

from steptime.spec.other_names import catalogue_name
from steptime.store.records import Record

_STORED = """
    SELECT fields, details, timestamp, git_commit FROM results JOIN cases ON cases.id = case_id
    WHERE source = 'imported' AND (
        instr(details, '"output_tokens_per_s"') OR instr(fields, '"name":"vllm ')
        OR instr(details, '"tokens_per_s_mean"')
    )
"""
# Only today's importers write these.
_NEW_TAGS = ('"mean_prompt"', '"model_id"', '"llama_bench_test"')

_Figures = tuple[object, ...]


def without_earlier_forms(connection: sqlite3.Connection, records: Sequence[Record]) -> list[Record]:
    """Each stored result accounts for one record."""
    if not any(map(_is_new_form, records)):
        return list(records)
    stored = Counter(
        _figures(case, details, timestamp, commit)
        for case, details, timestamp, commit in connection.execute(_STORED)
        if not any(tag in details for tag in _NEW_TAGS)
    )
    kept = []
    for record in records:
        figures = _figures(record.case, record.details, record.timestamp, record.commit)
        if _is_new_form(record) and stored[figures]:
            stored[figures] -= 1
        else:
            kept.append(record)
    return kept


def _is_new_form(record: Record) -> bool:
    return record.source == "imported" and any(tag in record.details for tag in _NEW_TAGS)


def _figures(case: str, details: str, timestamp: str | None, commit: str | None) -> _Figures:
    given, held = json.loads(case)["given"], json.loads(details)
    metrics, tags = held.get("metrics", {}), held.get("tags", {})
    # The catalogue has gained names since, and Vulkan adds the driver's name in brackets.
    device = given.get("device") and catalogue_name(given["device"].partition(" (")[0])
    origin = (device, given.get("host"), timestamp, commit)
    if "output_tokens_per_s" in tags:
        median_ttft_ms = metrics.get("ttft_p50_ms") or tags.get("request_ttft_ms") or metrics.get("ttft_ms")
        completed = tags.get("completed", tags.get("requests"))
        return (*origin, completed, round(tags["output_tokens_per_s"], 1), median_ttft_ms)
    if "tokens_per_s_mean" in metrics:
        return (*origin, metrics["tokens_per_s_mean"], metrics.get("tokens_per_s_std"))
    return (*origin, metrics.get("total_ms"))
