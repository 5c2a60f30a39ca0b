"""A case as the JSON that the store holds, and as the JSON that its digests are made of."""

import json
import re
from collections.abc import Hashable, Iterable, Mapping
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

from steptime.spec.case import Case
from steptime.spec.identity import later_defaults, shape_of

# numpy's scalars and arrays both have `tolist`.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=lambda value: value.tolist()).encode
_value_json = lru_cache(maxsize=4096, typed=True)(to_json)
_CACHED_TEMPLATES = 256
# JSON never holds this character bare.
_GAP = "\0"


class CaseText(NamedTuple):
    stored: str
    #: The first release's fields, and those added since. Both are the same whichever were left to their defaults.
    original: str
    added: str
    added_fields: tuple[str, ...]


class _Template(NamedTuple):
    """The cases of one table mostly give the same few fields, so all else in their text is written once."""

    #: `stored` has a gap for each of `given`, and `original` for those that `in_original` marks.
    stored: list[str]
    original: list[str]
    given: list[str]
    in_original: list[bool]
    #: The fields added since the first release that may differ from their defaults, with those.
    later: dict[str, Any]


_templates: dict[Hashable, _Template] = {}


def case_text(case: Case) -> CaseText:
    values, key = case.__dict__, shape_of(case)
    if (template := _templates.get(key)) is None:
        if len(_templates) > _CACHED_TEMPLATES:
            _templates.clear()
        template = _templates[key] = _template_of(case)
    stored, original, given, in_original, later = template
    texts = tuple(map(_value_json, map(values.__getitem__, given)))
    added = later and {name: values[name] for name, default in later.items() if values[name] != default}
    added_text = to_json(sorted(added.items())) if added else ""
    return CaseText(_filled(stored, texts), _filled(original, compress(texts, in_original)), added_text, tuple(added))


def original_text(fields: Mapping[str, Any]) -> str:
    """`CaseText.original` for the first release's `fields`."""
    return to_json(sorted(fields.items()))


def _template_of(case: Case) -> _Template:
    effective, later = case.effective(), later_defaults(type(case))
    given = sorted(case.model_fields_set)
    # Defaults are written down too, so that a case keeps its meaning if a later release changes one.
    defaults = {name: value for name, value in effective.items() if name not in given}
    at_default = {name for name, value in defaults.items() if value == later.get(name)}
    members = ",".join(f'"{name}":{_GAP}' for name in given)
    original = {name: value for name, value in sorted(effective.items()) if name not in later}
    # `nodes` counts as the number that it comes to, even where it was given as None.
    varying = (original.keys() & given) - {"nodes"}
    items = (f'["{name}",{_GAP}]' if name in varying else to_json((name, value)) for name, value in original.items())
    return _Template(
        stored=_pieces(f'{{"given":{{{members}}},"defaults":{to_json(defaults)}}}'),
        original=_pieces(f"[{','.join(items)}]"),
        given=given,
        in_original=[name in varying for name in given],
        later={name: default for name, default in later.items() if name in effective and name not in at_default},
    )


def _pieces(text: str) -> list[str]:
    """Every second one is a gap."""
    return re.split(f"({_GAP})", text)


def _filled(pieces: list[str], texts: Iterable[str]) -> str:
    whole = pieces.copy()
    whole[1::2] = texts
    return "".join(whole)
