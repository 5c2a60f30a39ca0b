"""The grid that a search walks: the values of each field, the cases that it starts from, and the limit on its size."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, TypeVar

from steptime.planning.request import PlanRequest, listed
from steptime.spec.case import GPUS_PER_NODE, BaseCase, Train
from steptime.spec.device import Device
from steptime.spec.errors import SteptimeError, flag
from steptime.spec.fields import choices, expand

Workload = TypeVar("Workload", bound=BaseCase)

# A set-up takes a fraction of a millisecond. Most devices are ruled out by a bound, so they count for less.
MAX_SETUPS_PER_DEVICE = 5_000
MAX_SETUPS = 400_000


def axis(case_type: type[Workload], fields: Mapping[str, object], name: str, default: Sequence[Any]) -> list[Any]:
    """The checked values that the user gave for a searched field, or else `default`."""
    if name not in fields:
        return list(default)
    blank = case_type(model="any")
    values = (getattr(blank.replace(**{name: value}), name) for value in choices(name, fields[name]))
    return list(dict.fromkeys(values))


def size_axis(fields: Mapping[str, object], name: str, default: Sequence[int]) -> list[int]:
    """`axis` for a count of nodes or a parallel size. It is checked as `gpus`, which needs no other field to agree."""
    return axis(Train, {"gpus": fields[name]} if name in fields else {}, "gpus", default)


def sizes_of(fields: Mapping[str, object], default: Sequence[int]) -> list[tuple[int, int | None]]:
    """Pairs of gpus and nodes."""
    counts = axis(Train, fields, "gpus", default)
    if "nodes" not in fields:
        return [(gpus, None) for gpus in counts]
    node_counts = size_axis(fields, "nodes", ())
    _refuse_above(MAX_SETUPS_PER_DEVICE, {"gpus": len(counts), "nodes": len(node_counts)})
    if "gpus" not in fields:
        return [(nodes * each, nodes) for nodes in node_counts for each in default if each <= GPUS_PER_NODE]
    if sizes := [(gpus, nodes) for gpus in counts for nodes in node_counts if gpus % nodes == 0]:
        return list(sizes)
    raise SteptimeError(f"{counts[0]} GPUs do not split evenly over {node_counts[0]} nodes; gpus counts all of them")


def can_be_built(fields: Mapping[str, object], device: Device, gpus: int, nodes: int | None) -> bool:
    """Whether a search may propose this many of `device`. A count that the user gave is taken on trust."""
    if "gpus" in fields:
        return True
    if nodes:
        return gpus <= nodes * device.gpus_per_node
    is_personal_computer = device.gpus_per_node == 1 and not device.data_centre
    return gpus == 1 or not is_personal_computer


def given_size_cap(fields: Mapping[str, object], sizes: Sequence[tuple[int, int | None]]) -> str | None:
    """In words, the bound that the user put on the GPU count. None if there is none, and a search may widen."""
    if not (names := [name for name in ("gpus", "nodes") if name in fields]):
        return None
    most = max(gpus for gpus, _ in sizes)
    return f"GPU counts up to {most:,} were searched, as set by {' and '.join(map(flag, names))}."


def check_size(request: PlanRequest, searched: Sequence[str], counts: Mapping[str, int]) -> None:
    """Refuse a grid that would take minutes. `counts` has the number of values on each of the planner's own axes."""
    others = {name: len(values) for name, values in _other_lists(request, searched).items()}
    per_device = {"workloads": request.workload_count, **others, **counts}
    _refuse_above(MAX_SETUPS_PER_DEVICE, per_device)
    _refuse_above(MAX_SETUPS, {"devices": len(request.prices.hourly), **per_device})


def searched_fields(request: PlanRequest, searched: Sequence[str]) -> tuple[str, ...]:
    """The planner's own axes, and the other fields for which the user gave a list."""
    return ("device", *searched, *_other_lists(request, searched))


def starting_cases(
    case_type: type[Workload], request: PlanRequest, searched: Sequence[str], **stand_ins: int
) -> list[Workload]:
    """A case for each device and each combination of the fields that are not in `searched`.

    `stand_ins` are for searched fields whose defaults the others would contradict.
    """
    rest = {name: value for name, value in request.fields.items() if name not in (*searched, "device", "nodes")}
    cases = expand(**rest | stand_ins | {"kind": case_type.model_fields["kind"].default})
    return [
        case.replace(device=device, price=price)
        for case in cases
        if isinstance(case, case_type)
        for device, price in request.prices.hourly.items()
    ]


def _other_lists(request: PlanRequest, searched: Sequence[str]) -> dict[str, list[object]]:
    own = (*searched, "device", "nodes")
    return listed({name: value for name, value in request.fields.items() if name not in own})


def _refuse_above(limit: int, counts: Mapping[str, int]) -> None:
    if (size := prod(counts.values())) > limit:
        factors = " x ".join(f"{count:,} {name}" for name, count in counts.items() if count > 1)
        raise SteptimeError(f"the search has {size:,} set-ups ({factors}), and the limit is {limit:,}; shorten a list")
