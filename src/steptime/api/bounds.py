"""The range of memory that a config's unmodelled settings leave open, and the verdict over that range."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

from steptime.formats.configs.effects import Effect, Extreme
from steptime.prediction.job import prepare
from steptime.prediction.memory import GIB, verdict
from steptime.spec.case import Case
from steptime.spec.device import device_of
from steptime.spec.errors import SteptimeError
from steptime.spec.result import Result

# Smaller moves are not worth a figure.
_MIN_MOVE_BYTES = 0.05 * GIB


def qualified(
    result: Result, effects: Mapping[str, Effect], cautions: Sequence[str], config_fields: Mapping[str, object]
) -> Result:
    """A prediction with a config's cautions, and bounded by those of its effects that no changed field has settled."""
    result = replace(result, warnings=(*result.warnings, *cautions))
    open_effects = {
        name: effect
        for name, effect in effects.items()
        if not (field := effect.settled_by) or getattr(result.case, field) == config_fields.get(field)
    }
    return _bounded(result, open_effects) if open_effects else result


def _bounded(result: Result, effects: Mapping[str, Effect]) -> Result:
    """A prediction with that range, a warning for each setting, and `fits` undecided if the range spans the limit."""
    case, reserved = result.case, result.metrics["reserved_memory_bytes"]
    by_effect: list[tuple[Effect, list[str]]] = []
    for name, effect in effects.items():
        if names := next((names for known, names in by_effect if known == effect), None):
            names.append(name)
        else:
            by_effect.append((effect, [name]))
    distinct = [effect for effect, _ in by_effect]
    warnings = [
        f"Not modelled: {', '.join(names)}. {_in_words(reserved, *_range(case, reserved, [effect]))}"
        for effect, names in by_effect
    ]
    low, high = _range(case, reserved, distinct)
    metrics = result.metrics | {"reserved_memory_bytes_low": round(low), "reserved_memory_bytes_high": round(high)}
    result = replace(result, metrics=metrics, warnings=(*result.warnings, *warnings))
    capacity = device_of(case).memory_bytes
    # A rollout server can fail to start in its share, with memory to spare.
    fails_anyway = result.fits is False and reserved <= capacity
    if low <= capacity < high and not fails_anyway:
        return replace(result, fits=None, status="ok", message="")
    return result


def _range(case: Case, reserved: float, effects: list[Effect]) -> tuple[float, float]:
    lows = _reserved_at(case, reserved, [effect.least for effect in effects])
    highs = _reserved_at(case, reserved, [effect.most for effect in effects])
    return min(lows, reserved), max(highs, reserved)


def _reserved_at(case: Case, reserved: float, extremes: list[Extreme]) -> float:
    """With all of `extremes` at once."""
    changes = {name: value for extreme in extremes for name, value in extreme.changes.items()}
    weights, working = prod(each.weights for each in extremes), prod(each.working for each in extremes)
    for trial in (changes, {}):
        try:
            job = prepare(case.replace(**trial))
        except SteptimeError:
            # The engine cannot run with those changes, so the tool cannot either. Only the factors then apply.
            continue
        memory = job.graph.memory
        weight_bytes = memory.parts.get("weights", 0)
        moved = (weights - 1) * weight_bytes + (working - 1) * (memory.peak_bytes - weight_bytes)
        return verdict(job).metrics["reserved_memory_bytes"] + moved
    # A dry run gave the answer, and does not tell weights from the rest.
    return reserved * (max(weights, working) if max(weights, working) > 1 else min(weights, working))


def _in_words(reserved: float, low: float, high: float) -> str:
    moves = [f"lower memory by {(reserved - low) / GIB:,.1f} GiB"] if reserved - low > _MIN_MOVE_BYTES else []
    if high - reserved > _MIN_MOVE_BYTES:
        moves.append(f"raise {'it' if moves else 'memory'} by {(high - reserved) / GIB:,.1f} GiB")
    return f"That can {' or '.join(moves)} at most, and change the time." if moves else "That can change only the time."
