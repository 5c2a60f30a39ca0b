"""Turns results into the text that the store holds, and back."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from hashlib import blake2b
from itertools import compress
from operator import attrgetter
from typing import Any

from steptime.spec.case import CASE_TYPES, Case
from steptime.spec.metrics import base_metric
from steptime.spec.other_names import parallel_axis
from steptime.spec.result import Result
from steptime.store.case_text import CaseText, case_text, to_json

_DETAILS = ("metrics", "fits", "message", "warnings", "basis", "samples", "versions", "tags")
_details_of = attrgetter(*_DETAILS)
_CACHED_CASES = 256
# Those of release 0.1.0.
_ORIGINAL_METRICS = (
    *("time_us", "step_ms", "tokens_per_s", "ttft_ms", "tpot_ms", "total_ms", "hours", "cost", "params", "mfu"),
    *("gbps", "gflops", "roofline_share", "checks_passed", "checks", "peak_memory_bytes", "reserved_memory_bytes"),
    *("host_memory_bytes", "kv_tokens", "max_concurrency", "compile_ms", "perplexity", "perplexity_change", "energy_j"),
)


@dataclass(slots=True)
class Record:
    case: str
    device: str | None
    #: A digest of what was measured and how it came out, the same after an export and an import.
    outcome: bytes
    #: The digest that the first release made, which left `added_fields` out. With none, the two are equal.
    original_outcome: bytes
    added_fields: tuple[str, ...]
    #: Its metrics, and its tags that set an axis of parallelism, that were mere tags to the first release.
    former_tags: tuple[str, ...]
    source: str
    status: str
    run: str | None
    commit: str | None
    timestamp: str | None
    details: str


def digest(content: bytes) -> bytes:
    return blake2b(content, digest_size=12).digest()


def fingerprint(outcome: bytes, origin: str | None) -> bytes:
    """Equal for two copies of one result. Its origin is its timestamp or, lacking one, its run."""
    return digest(outcome + ascii(origin).encode())


def original_outcome(case: str, metrics: Mapping[str, float], result: Result | Record) -> bytes:
    """`case` is `CaseText.original`."""
    figures = sorted(zip(metrics, map(float, metrics.values()), strict=True))
    return digest((case + ascii((figures, result.source, result.status, result.commit))).encode())


def encode(results: Iterable[Result]) -> list[Record]:
    records = []
    # Readers give equal rows one case object. Holding it here keeps its id from being reused.
    cases: dict[int, tuple[Case, CaseText]] = {}
    for result in results:
        case = result.case
        if id(case) not in cases:
            if len(cases) > _CACHED_CASES:
                cases.clear()
            cases[id(case)] = case, case_text(case)
        text = cases[id(case)][1]
        original = original_outcome(text.original, result.metrics, result)
        values = _details_of(result)
        details = dict(compress(zip(_DETAILS, values, strict=True), values))
        if result.fits is False:
            details["fits"] = False
        records.append(
            Record(
                case=text.stored,
                device=case.device,
                outcome=digest(original + text.added.encode()) if text.added_fields else original,
                original_outcome=original,
                added_fields=text.added_fields,
                former_tags=_former_tags(tuple(result.metrics), tuple(result.tags)),
                source=result.source,
                status=result.status,
                run=result.run,
                commit=result.commit,
                timestamp=result.timestamp,
                details=to_json(details),
            )
        )
    return records


@lru_cache(maxsize=256)
def _former_tags(metrics: tuple[str, ...], tags: tuple[str, ...]) -> tuple[str, ...]:
    later = (name for name in metrics if base_metric(name) not in (None, *_ORIGINAL_METRICS))
    return (*later, *filter(parallel_axis, tags))


def decode_case(text: str, engine_version: str | None) -> Case:
    """`engine_version` is the one among the result's versions, where the first release kept it."""
    stored = json.loads(text)
    given, defaults = stored["given"], stored["defaults"]
    if engine_version:
        given = {"engine_version": engine_version} | given
    case = CASE_TYPES[(defaults | given)["kind"]](**given)
    today = case.effective()
    changed = {name: value for name, value in defaults.items() if today.get(name) != value}
    return case.replace(**changed) if changed else case


def decode_details(text: str) -> dict[str, Any]:
    details: dict[str, Any] = json.loads(text)
    if "warnings" in details:
        details["warnings"] = tuple(details["warnings"])
    return details
