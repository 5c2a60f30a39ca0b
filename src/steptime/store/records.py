"""Turns results into the text that the store holds, and back."""

import json
from collections.abc import Iterable
from functools import lru_cache
from hashlib import blake2b
from itertools import starmap
from typing import Any, NamedTuple

from steptime.spec.case import CASE_TYPES, Case
from steptime.spec.identity import identity_of
from steptime.spec.result import Result

_DETAILS = ("metrics", "fits", "message", "warnings", "basis", "samples", "versions", "tags")
_CACHED_CASES = 4096
# numpy's scalars and arrays both have `tolist`.
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=lambda value: value.tolist()).encode


class Record(NamedTuple):
    case: str
    #: A digest of what was measured and how it came out, the same after an export and an import.
    outcome: bytes
    #: The digest that the first release made, which left `added_fields` out. With none, the two are equal.
    original_outcome: bytes
    added_fields: tuple[str, ...]
    source: str
    status: str
    run: str | None
    commit: str | None
    timestamp: str | None
    details: str


class _EncodedCase(NamedTuple):
    #: Held so that its id is not reused.
    case: Case
    stored: str
    #: These two are the same whichever fields were left to their defaults.
    original: str
    added: str
    added_fields: tuple[str, ...]


def digest(content: bytes) -> bytes:
    return blake2b(content, digest_size=12).digest()


def fingerprint(outcome: bytes, origin: str | None) -> bytes:
    """Equal for two copies of one result. Its origin is its timestamp or, lacking one, its run."""
    return digest(outcome + ascii(origin).encode())


def encode(results: Iterable[Result]) -> list[Record]:
    records = []
    # Readers give equal rows one case object.
    cases: dict[int, _EncodedCase] = {}
    for result in results:
        if id(result.case) not in cases:
            if len(cases) > _CACHED_CASES:
                cases.clear()
            cases[id(result.case)] = _encode_case(result.case)
        case = cases[id(result.case)]
        metrics = sorted(zip(result.metrics, map(float, result.metrics.values()), strict=True))
        original = digest((case.original + ascii((metrics, result.source, result.status, result.commit))).encode())
        details = _to_json({name: value for name in _DETAILS if (value := getattr(result, name)) or value is False})
        records.append(
            Record(
                case=case.stored,
                outcome=digest(original + case.added.encode()) if case.added_fields else original,
                original_outcome=original,
                added_fields=case.added_fields,
                source=result.source,
                status=result.status,
                run=result.run,
                commit=result.commit,
                timestamp=result.timestamp,
                details=details,
            )
        )
    return records


def _encode_case(case: Case) -> _EncodedCase:
    # Defaults are written down too, so that a case keeps its meaning if a later release changes one.
    defaults = case.effective()
    identity = identity_of(case, defaults)
    given = {name: getattr(case, name) for name in sorted(case.model_fields_set)}
    for name in given:
        defaults.pop(name, None)
    return _EncodedCase(
        case,
        stored=f'{{"given":{_to_json(given)},"defaults":{_defaults_json(tuple(defaults), *defaults.values())}}}',
        original=f"[{','.join(starmap(_item_json, sorted(identity.original.items())))}]",
        added=_to_json(sorted(identity.added.items())) if identity.added else "",
        added_fields=tuple(identity.added),
    )


@lru_cache(maxsize=4096, typed=True)
def _item_json(name: str, value: object) -> str:
    """The cases of one table repeat most of their values."""
    return _to_json((name, value))


@lru_cache(maxsize=256, typed=True)
def _defaults_json(names: tuple[str, ...], *values: object) -> str:
    """The cases of one table mostly leave the same fields to their defaults."""
    return _to_json(dict(zip(names, values, strict=True)))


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
