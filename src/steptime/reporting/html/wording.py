"""Says what was measured: what tells cases apart, and what they share."""

from collections import defaultdict
from collections.abc import Sequence

from steptime.reporting.html.figure import label
from steptime.reporting.settings import as_pairs
from steptime.spec.case import CASE_TYPES
from steptime.spec.result import Cell
from steptime.tracking.cases import Key, case_names, short_model, without

_MAIN_FIELDS = ("model", "device", "gpus", "engine", "method", "precision", "batch", "seq", "prompt", "new_tokens")


def descriptions(keys: Sequence[Key]) -> list[str]:
    """Each case's label, if it has one, and then every field in which it differs from others of its kind."""
    fields = [dict(key) for key in keys]
    # With no model or operator to lead it, a name would begin with the kind. An empty label prevents that.
    unlabelled = [
        without(key, ("name",)) if case.keys() & {"model", "op"} else (*without(key, ("name",)), ("name", ""))
        for key, case in zip(keys, fields, strict=True)
    ]
    names = case_names(unlabelled)
    return [f"{case.get('name') or ''} {name}".strip() for case, name in zip(fields, names, strict=True)]


def shared_fields(keys: Sequence[Key]) -> dict[str, Cell]:
    """The fields that every case has, with one value. The main ones come first."""
    first, *others = keys or [()]
    common = set(first).intersection(*others)
    shared = {field: value for field, value in first if (field, value) in common}
    return {field: shared[field] for field in (*_MAIN_FIELDS, *shared) if field in shared}


def dependent_fields(keys: Sequence[Key]) -> dict[str, Cell]:
    """Settings such as lora_rank, which have one value wherever they apply. No description mentions them."""
    declared = CASE_TYPES[str(dict(keys[0])["kind"])].model_fields
    values: dict[str, set[Cell]] = defaultdict(set)
    for key in keys:
        for field, value in key:
            values[field].add(value)
    return {
        field: seen.pop() for field, seen in values.items() if len(seen) == 1 and declared[field].default is not None
    }


def shared_in_brief(keys: Sequence[Key]) -> str:
    """A line for a caption, with the main fields that the cases share. Empty if there are none."""
    shared = shared_fields(keys)
    if "model" in shared:
        shared["model"] = short_model(str(shared["model"]))
    return label(as_pairs({field: shared[field] for field in _MAIN_FIELDS if field in shared}), 300)
