"""Sorts the columns of a steptime table into fields, metrics, provenance and tags, and catches misspelt ones."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache

from steptime.formats.setting_columns import is_setting
from steptime.formats.table import Table
from steptime.spec.case import FIELD_NAMES
from steptime.spec.errors import SteptimeError
from steptime.spec.metrics import METRICS, PERCENTILES, SUMMARY_SUFFIXES, base_metric
from steptime.spec.other_names import parallel_axis
from steptime.spec.result import NOT_FINITE_TAG, PROVENANCE

VERSION_SUFFIX = "_version"
#: Tags that steptime itself writes or gives a meaning to, so there is no need to point them out.
USUAL_TAGS = frozenset(("held_out", "device_ms", "kernels", NOT_FINITE_TAG))

# Words in their own right that happen to lie one letter from a column.
_NOT_TYPOS = frozenset((
    "note", "notes", "mode", "row", "runs", "post", "code", "codes", "comment", "cold", "test", "date", "gate", "late",
    "rates", "race", "grace", "track", "traces", "image", "replica", "request", "rollout",
))  # fmt: skip
# Names of columns that are also values in rows, as in `op,attention,l4,compile`.
_ALSO_VALUES = frozenset(("op", "attention", "compile", "optimizer"))
_MAX_TAGS_NAMED = 20
_PERCENTILE = re.compile(r"_p(\d{1,6})")
_OTHER_NAMES = {
    "batch": ("batch_size", "bs", "micro_batch", "micro_batch_size", "per_device_train_batch_size"),
    "seq": ("seq_len", "seqlen", "seq_length", "sequence", "sequence_length", "context_length", "max_seq_length"),
    "gpus": ("num_gpus", "n_gpus", "number_gpus", "gpu_count", "world_size"),
    "nodes": ("num_nodes", "n_nodes"),
    "device": ("gpu", "gpu_name", "gpu_model", "gpu_type", "device_name"),
    "model": ("model_name", "model_id"),
    "precision": ("dtype", "torch_dtype"),
    "accumulation": ("accum", "grad_accum", "gradient_accumulation", "gradient_accumulation_steps"),
    "checkpointing": ("checkpoint", "gradient_checkpointing", "activation_checkpointing"),
    "optimizer": ("optim",),
    "lora_rank": ("lora_r",),
    "prompt": ("prompt_len", "prompt_length", "prompt_tokens", "input_len", "input_tokens"),
    "new_tokens": ("max_new_tokens", "output_len", "output_tokens"),
    "op": ("operator",),
    "time_us": ("latency", "latency_us", "duration_us"),
    "step_ms": ("step_time", "step_time_ms"),
    "tokens_per_s": ("tokens_per_second", "tokens_per_sec", "tok_per_s", "tps", "throughput"),
}
_MEANT = {other: name for name, others in _OTHER_NAMES.items() for other in others}
_UNITS = ("ns", "us", "ms", "s", "sec", "seconds", "bytes", "mb", "mib", "gb", "gib")
_BY_STEM = {name.rpartition("_")[0]: name for name in METRICS if name.endswith(("_us", "_ms", "_bytes"))}
_SPELLINGS = sorted(
    # A column such as memory_mb is a measurement, and not a typo for the size of a device.
    {*(FIELD_NAMES - {"memory_gb"}), *METRICS, "fits", "status", "source", "commit", "timestamp", "held_out"}
    | {metric + suffix for metric in METRICS for suffix in SUMMARY_SUFFIXES}
)
_WITHOUT_UNDERSCORES = [name.replace("_", "") for name in _SPELLINGS]
# The shortest name that is still told from others with this many letters added, dropped, changed or swapped.
_MIN_LENGTH_BY_EDITS = {0: 2, 1: 3, 2: 9}


def is_known(column: str) -> bool:
    return column in FIELD_NAMES or column in PROVENANCE or base_metric(column) is not None


def is_version(column: str) -> bool:
    """Whether it holds the version of a library, which is provenance and no field of the case."""
    return column.endswith(VERSION_SUFFIX) and column not in FIELD_NAMES


def is_tag(column: str) -> bool:
    return not is_known(column) and not column.endswith(VERSION_SUFFIX)


def header_score(columns: Sequence[str]) -> int:
    """Counts our own columns. One alone could be chance, unless it has a near miss or `name` has any neighbour."""
    known = [column for column in columns if is_known(column)]
    if _ALSO_VALUES.issuperset(known):
        return 0
    if len(known) > 1:
        return len(known)
    if len(columns) < 100 and any(_other_name_of(column) or _typo_of(column) for column in columns):
        return 2
    return 1 if known == ["name"] else 0


def check_spelling(table: Table) -> list[str]:
    """The table's tag columns. Raises if one of them is nearly a field or a metric."""
    tags = [column for column in table.columns if is_tag(column)]
    present = set(table.columns)
    for column in tags:
        if meant := near_miss(column, present):
            unit = f", in {METRICS[meant].unit}" if meant in METRICS and not _typo_of(column) else ""
            raise SteptimeError(
                f"{table.path}: unknown column {column!r}. Did you mean {meant}{unit}?"
                f" To keep it as a tag, rename it tag_{column}"
            )
    return tags


def near_miss(column: str, present: Collection[str]) -> str | None:
    """The column that `column` was probably meant to be, in a table that has the columns `present`."""
    if column in USUAL_TAGS or is_setting(column):
        return None
    typo, other = _typo_of(column), _other_name_of(column)
    # steptime's own output names its source, and holds whatever tags its results had.
    if "source" in present and "status" in present:
        return typo if typo in FIELD_NAMES and typo not in present and len(column) > 4 else None
    if other:
        return None if other in present else other
    return typo


def tags_note(tags: Sequence[str]) -> str | None:
    unusual = [tag for tag in tags if tag not in USUAL_TAGS and not parallel_axis(tag)]
    named = ", ".join(unusual[:_MAX_TAGS_NAMED])
    if len(unusual) > _MAX_TAGS_NAMED:
        named += f" and {len(unusual) - _MAX_TAGS_NAMED:,} more"
    return f"kept as tags, since they are not fields or metrics: {named}" if unusual else None


def _other_name_of(column: str) -> str | None:
    stem, _, unit = column.rpartition("_")
    return _MEANT.get(column) or _BY_STEM.get(stem if unit in _UNITS else column) if not is_known(column) else None


@lru_cache(maxsize=1024)
def _typo_of(column: str) -> str | None:
    if len(column) < 3 or column in _NOT_TYPOS or is_known(column) or _other_name_of(column):
        return None
    from rapidfuzz import process
    from rapidfuzz.distance import OSA

    word = column.replace("_", "")
    nearest = process.extract(word, _WITHOUT_UNDERSCORES, scorer=OSA.distance, score_cutoff=2, limit=None)
    names = (_SPELLINGS[index] for _, edits, index in nearest if len(_SPELLINGS[index]) >= _MIN_LENGTH_BY_EDITS[edits])
    # ttft_p75_ms is another figure than ttft_p95_ms, and not a typo for it.
    return next((name for name in names if not (_PERCENTILE.search(name) and _is_other_percentile(column))), None)


def _is_other_percentile(column: str) -> bool:
    percentile = _PERCENTILE.search(column)
    return percentile is not None and int(percentile[1]) not in PERCENTILES
