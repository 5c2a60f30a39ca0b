"""Gathers results into the runs of each case, and gives cases short names."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from pathlib import PurePath
from statistics import fmean

from steptime.spec.case import CASE_TYPES
from steptime.spec.result import Cell, Result
from steptime.tracking.load_tests import Key as Key
from steptime.tracking.load_tests import LoadTestKeys

_SUBJECTS = ("name", "model", "op")
_SHAPES = ("m", "n", "k", "rows", "cols", "heads", "q_len", "kv_len", "bytes")
_SELF_EXPLAINING = {"device", "method", "precision", "phase", "engine", "backend", "sharding", "optimizer"}


def evidence(results: Iterable[Result]) -> list[Result]:
    """A prediction says nothing about what the code did."""
    return [result for result in results if result.source != "predicted"]


def by_case(
    results: Iterable[Result], ignore: Collection[str] = (), load_tests: LoadTestKeys | None = None
) -> dict[Key, list[Result]]:
    """Two calls that share `load_tests` give like load tests the same key."""
    load_tests = load_tests or LoadTestKeys()
    left_out = {"price", "engine_version", *ignore}
    if "gpus" in left_out:
        left_out |= {"nodes", "sharding"}
    if "method" in left_out:
        left_out |= {"lora_rank", "lora_targets", "lora_dropout"}
    groups: dict[Key, list[Result]] = defaultdict(list)
    for case, runs in groupby(results, key=attrgetter("case")):
        key = tuple(item for item in case.effective().items() if item[0] not in left_out)
        if case.kind == "serve":
            for run in runs:
                groups[load_tests.key_for(run, key)].append(run)
        else:
            groups[key].extend(runs)
    return dict(groups)


def without(key: Key, fields: Collection[str]) -> Key:
    return tuple(item for item in key if item[0] not in fields)


def metric_names(results: Iterable[Result]) -> dict[str, None]:
    """In the order first seen."""
    return dict.fromkeys(metric for result in results if result.status == "ok" for metric in result.metrics)


def is_launch(result: Result) -> bool:
    """Whether it comes from a trace, whose GEMMs may have been imported as operator cases."""
    return result.case.kind == "kernel" or "kernel_name" in result.tags


def run_values(results: Sequence[Result], metric: str) -> list[float]:
    """One positive value for each independent run that went well."""
    usable = [
        result for result in results if result.status == "ok" and 0 < result.metrics.get(metric, math.nan) < math.inf
    ]
    if not usable or not is_launch(usable[0]):
        return [result.metrics[metric] for result in usable]
    # The launches in one trace share a process.
    launches = defaultdict(list)
    for result in usable:
        launches[result.run].append(result.metrics[metric])
    return [fmean(values) for values in launches.values()]


def case_names(keys: Sequence[Key]) -> list[str]:
    """For each case, what it is and how it differs from others of the same name, or else of the same kind."""
    cases = [dict(key) for key in keys]
    families = defaultdict(list)
    for case in cases:
        families[_family(case)].append(case)
    varying = {family: _varying(members) for family, members in families.items()}
    models = {str(case["model"]) for case in cases if "model" in case}
    short = {model: short_model(model) for model in models}
    if len(set(short.values())) < len(short):
        short = {}
    both_kinds = len({case.get("kind") for case in cases if "model" in case}) > 1
    return [_name(case, varying[_family(case)], short, both_kinds) for case in cases]


def short_model(model: str) -> str:
    """A path's or a Hub id's last telling part."""
    path = PurePath(model)
    return (path.parent.name if path.name == "config.json" else path.name.removesuffix(".json")) or model


def _family(case: Mapping[str, Cell]) -> tuple[Cell, Cell]:
    return case.get("name"), case.get("kind")


def _varying(cases: Sequence[Mapping[str, Cell]]) -> set[str]:
    values = defaultdict(set)
    for case in cases:
        for field, value in case.items():
            values[field].add(value)
    varying = {field for field, seen in values.items() if len(seen) > 1}
    # A field without a default tells two cases apart by being absent from one.
    declared = CASE_TYPES[str(cases[0].get("kind", "custom"))].model_fields
    optional = (field for field in values if field in declared and declared[field].default is None)
    varying |= {field for field in optional if any(field not in case for case in cases)}
    if all(case.get("nodes", 1) == -(-int(case.get("gpus") or 1) // 8) for case in cases):
        varying.discard("nodes")
    return varying


def _name(case: Mapping[str, Cell], varying: set[str], short: Mapping[str, str], with_kind: bool) -> str:
    subject = next((field for field in _SUBJECTS if field in case), "kind")
    words = [str(case.get(subject, "case"))]
    if subject == "model":
        words = [str(case["kind"]) if with_kind else "", short.get(words[0], words[0])]
    for field, value in case.items():
        if field == subject or not (field in varying or (subject == "op" and field in _SHAPES)):
            continue
        if isinstance(value, bool):
            words.append(field if value else f"no-{field}")
        else:
            text = short.get(str(value), str(value))
            words.append(text if field in _SELF_EXPLAINING else f"{field}={text}")
    return " ".join(words).strip()
