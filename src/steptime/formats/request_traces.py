"""Traces of requests: steptime's own, Azure's, BurstGPT's and Mooncake's."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from steptime.formats.table import Row
from steptime.formats.table_file import read_table
from steptime.serving.load import Load
from steptime.spec.errors import SteptimeError

_MAX_TOKENS = 10**8
# Above any Unix time in seconds, and below one in milliseconds that was mistaken for seconds.
_MAX_SECONDS = 10**10


class _Columns(NamedTuple):
    arrival: str
    prompt: str
    new_tokens: str
    #: Of the arrival, or None for a date and time.
    unit: str | None


_FORMATS = (
    _Columns("arrival_s", "prompt", "new_tokens", "s"),
    _Columns("timestamp", "contexttokens", "generatedtokens", None),  # Azure
    _Columns("timestamp", "request_tokens", "response_tokens", "s"),  # BurstGPT
    _Columns("timestamp", "input_length", "output_length", "ms"),  # Mooncake
)
_EXPECTED = (
    "A trace has the columns arrival_s, prompt and new_tokens, or is in Azure's, BurstGPT's or Mooncake's format."
)


class RequestTrace(NamedTuple):
    #: In order of arrival, the first at time 0.
    load: Load
    #: Rows with no prompt or no answer, which is how BurstGPT records a request that failed.
    empty_rows: int


def read_trace(path: Path, max_requests: int) -> RequestTrace:
    """The file's first `max_requests` requests."""
    table = read_table(path, lambda names: len(_columns_of(names) or ()), _EXPECTED)
    columns = _columns_of(table.columns)
    assert columns
    arrivals_s, sizes, blocks, empty_rows = [], [], [], 0
    for row in table:
        try:
            arrival_s, lengths = _arrival_s(row, columns), _lengths(row, columns)
            names = _blocks(row)
        except SteptimeError as error:
            raise SteptimeError(f"{path}, {table.counted_in} {row.line}: {error}") from None
        if not all(lengths[:2]):
            empty_rows += 1
            continue
        arrivals_s.append(arrival_s)
        sizes.append(lengths)
        blocks.append(names)
        if len(sizes) == max_requests:
            break
    if not sizes:
        raise SteptimeError(f"{path} has no request with both a prompt and an answer")
    arrival_us = (np.array(arrivals_s) - min(arrivals_s)) * 1e6
    prompt, new_tokens, cached = np.array(sizes).T
    load = Load(prompt, new_tokens, cached, arrival_us, blocks=blocks if any(blocks) else ())
    return RequestTrace(load.take(np.argsort(arrival_us, kind="stable")), empty_rows)


def _columns_of(names: Sequence[str]) -> _Columns | None:
    return next((columns for columns in _FORMATS if set(columns[:3]) <= set(names)), None)


def _arrival_s(row: Row, columns: _Columns) -> float:
    if row.fault:
        raise SteptimeError(row.fault)
    row.require(columns.arrival, columns.prompt, columns.new_tokens)
    if columns.unit:
        seconds = row.number(columns.arrival, columns.unit, "s") or 0
        if not abs(seconds) < _MAX_SECONDS:
            raise SteptimeError(
                f"{columns.arrival} is {seconds:g} seconds, which is no time; it counts in {columns.unit}"
            )
        return seconds
    moment = datetime.fromisoformat(row.timestamp(columns.arrival) or "")
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _lengths(row: Row, columns: _Columns) -> tuple[int, int, int]:
    names = (columns.prompt, columns.new_tokens, "prefix_tokens")
    read = [row.whole(name) for name in names]
    if None in read[:2]:
        raise SteptimeError(f"{names[read.index(None)]} is not a number")
    prompt, new_tokens, cached = lengths = [length or 0 for length in read]
    for name, length in zip(names, lengths, strict=True):
        if not 0 <= length <= _MAX_TOKENS:
            raise SteptimeError(f"{name} is {length:,}, and must lie between 0 and {_MAX_TOKENS:,}")
    if cached > prompt:
        raise SteptimeError(f"prefix_tokens {cached} is a part of the prompt, which is only {prompt}")
    return prompt, new_tokens, cached


def _blocks(row: Row) -> Sequence[int]:
    names = row.cells.get("hash_ids", ())
    if not isinstance(names, list | tuple) or not all(isinstance(name, int | float | str) for name in names):
        raise SteptimeError("hash_ids is not a list of ids; keep such a trace as JSON lines")
    return names
