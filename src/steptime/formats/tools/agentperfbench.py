"""Labelled kernels in AgentPerfBench's 22 columns, which `steptime trace` writes too."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from statistics import median

from steptime.formats.cells import column_name
from steptime.formats.columns import tags_note
from steptime.formats.importing import Importing, imported
from steptime.formats.table import Row, Table
from steptime.spec.case import Case
from steptime.spec.errors import SteptimeError
from steptime.spec.result import Cell, Result

NAME = "AgentPerfBench kernels"
COLUMNS = (
    *("source", "gpu", "model", "kernel_family", "kernel_name", "dtype", "held_out"),
    *("M", "N", "K", "bs", "seq", "n_heads", "head_dim", "kv_heads", "numel", "op_type"),
    *("gpu_time_duration_ms", "launch_block_size", "launch_grid_size", "dram_bytes_sum", "launch_registers_per_thread"),
)

# The data set's own names for its GPUs, all timed under Nsight Compute. Its card says which A100 and H100.
_ITS_GPUS = {"A100": "a100-sxm-40gb", "H100": "h100-sxm", "RTX3090": "rtx-3090", "RTX2080Ti": "rtx-2080-ti"}
# What `steptime trace` adds to the 22.
_TRACE_TAGS = ("stage", "module", "batch_count", "kv_len", "scale")
_PRECISIONS = ("bf16", "fp16", "fp32", "tf32", "fp8")
_DIMENSIONS = ("m", "n", "k", "bs", "seq", "n_heads", "kv_heads", "head_dim", "numel")
_TEXT_TAGS = {"trace": "source", "traced_model": "model", "kernel_family": "kernel_family", "role": "op_type"}
_WHOLE_TAGS = {
    "block_size": "launch_block_size",
    "grid_size": "launch_grid_size",
    "registers": "launch_registers_per_thread",
}
# cuBLAS names the layouts of column-major operands in swapped order, so its tn is x @ W.T.
_CUBLAS_LAYOUT = re.compile(r"_(tn|nn|nt)(?![a-z0-9])|_(TN|NN|NT)[NT]$")

_Gemm = tuple[object, ...]


def recognises(columns: Collection[str]) -> bool:
    return "kernel_name" in columns and "gpu_time_duration_ms" in columns


def read(table: Table, importing: Importing) -> Iterator[Result]:
    known = {*map(column_name, COLUMNS), "timer", "layout"}
    extra = [column for column in table.columns if column not in known]
    if note := tags_note([column for column in extra if column not in _TRACE_TAGS]):
        importing.note(note)
    reduces = _SplitKReduces(table)
    return importing.each(table, lambda row: _result(row, importing, reduces, extra))


class _SplitKReduces:
    """The time of the reduce that finishes a split-K GEMM.

    In launch order it follows its GEMM. The data set sorts them apart, leaving only the shape to match them by.
    """

    def __init__(self, table: Table) -> None:
        self._by_line: dict[int, float] = {}
        apart: dict[_Gemm, list[float]] = defaultdict(list)
        previous = None
        for row in table:
            with suppress(SteptimeError):
                if _family(row) == "splitk_reduce" and not row.fault and 0 < (time_us := _time_us(row)) < 1e18:
                    if previous and _finishes(row, previous):
                        self._by_line[previous.line] = time_us
                    else:
                        apart[_gemm(row)].append(time_us)
            previous = row
        self._by_shape = {gemm: median(times) for gemm, times in apart.items()}

    def time_us(self, gemm: Row) -> float | None:
        return self._by_line.get(gemm.line) or self._by_shape.get(_gemm(gemm))


def _finishes(reduce: Row, previous: Row) -> bool:
    return _family(previous) == "gemm" and ("m" not in reduce.cells or _gemm(reduce) == _gemm(previous))


def _result(row: Row, importing: Importing, reduces: _SplitKReduces, extra: list[str]) -> Result:
    row.require("kernel_name")
    time_us = _time_us(row)
    tags: dict[str, Cell] = {
        "held_out": row.flag("held_out"),
        **{tag: row.text(column) for tag, column in _TEXT_TAGS.items()},
        **{tag: row.whole(column) for tag, column in _WHOLE_TAGS.items()},
        "dram_bytes": row.number("dram_bytes_sum", "bytes", whole=True),
        **{column: row.value(column) for column in extra},
    }
    if case := _gemm_case(row, importing):
        reduce_us = reduces.time_us(row) if time_us > 0 else None
        if reduce_us:
            importing.note("a GEMM's time includes its split-K reduce, which is also kept as a kernel of its own")
        tags |= {"kernel_name": row.text("kernel_name"), "splitk_reduce_us": reduce_us}
        return imported(case, {"time_us": round(time_us + (reduce_us or 0), 6)}, tags)
    shape = " ".join(f"{name}={size}" for name in _DIMENSIONS if (size := row.whole(name)) is not None)
    tags |= {"dtype": row.text("dtype"), "shape": shape or None, "gemm_layout": row.text("layout")}
    found, assumed = _place(row)
    case = importing.case("kernel", found | {"name": row.text("kernel_name")}, assumed)
    return imported(case, {"time_us": time_us}, tags)


def _gemm_case(row: Row, importing: Importing) -> Case | None:
    """An operator case, if the row is one whole GEMM that was timed as `timer=ncu` means."""
    timer = row.keyword("timer") or ("ncu" if row.text("gpu") in _ITS_GPUS else None)
    if _family(row) != "gemm" or timer != "ncu" or (row.whole("batch_count") or 1) > 1:
        return None
    shape = {name: row.whole(name) for name in "mnk"}
    if not all(shape.values()) or (precision := row.keyword("dtype")) not in _PRECISIONS:
        return None
    named = _CUBLAS_LAYOUT.search(row.text("kernel_name") or "")
    layout = row.keyword("layout") or (named and (named[1] or named[2]).lower()[::-1])
    found, assumed = _place(row)
    fields = {"op": "gemm", "backend": "torch", "timer": timer, "precision": precision, "layout": layout, **shape}
    return importing.case("op", found | fields, assumed)


def _place(row: Row) -> tuple[dict[str, Cell], dict[str, Cell]]:
    """The device and host that the row gives, and those that are assumed for it."""
    gpu = row.text("gpu")
    return ({}, {"device": _ITS_GPUS[gpu], "host": "agentperfbench"}) if gpu in _ITS_GPUS else ({"device": gpu}, {})


def _family(row: Row) -> str | None:
    return row.keyword("kernel_family")


def _gemm(row: Row) -> _Gemm:
    return (row.text("source"), row.text("gpu"), row.text("dtype"), *map(row.whole, "mnk"))


def _time_us(row: Row) -> float:
    row.require("gpu_time_duration_ms")
    return row.number("gpu_time_duration_ms", "ms", "us") or 0.0
