"""Where a prediction's time and memory go."""

from collections import defaultdict
from collections.abc import Sequence

from steptime.prediction.explain import Explanation, TimePart
from steptime.reporting.units import duration, size
from steptime.reporting.view import Block, Grid, Row, Sentences

_BAR_WIDTH = 24
# Smaller parts of the time are summed into one line.
_LEAST_SHARE = 0.01


def memory_table(explanation: Explanation) -> Grid:
    parts = explanation.memory | explanation.overhead
    full_bytes = max(explanation.capacity_bytes, sum(parts.values()))
    rows = [
        {"Memory on each GPU": part.replace("kv_", "KV "), "size": size(size_bytes), "": _bar(size_bytes / full_bytes)}
        for part, size_bytes in parts.items()
    ]
    return Grid(rows, tones={"": "accent"})


def time_view(explanation: Explanation, title: str = "Where the time goes") -> list[Block]:
    total_us = sum(part.time_us for part in explanation.time)

    def row(label: str, parts: Sequence[TimePart], *, is_role: bool) -> Row:
        time_us = sum(part.time_us for part in parts)
        return {
            title: label,
            "time": duration(time_us / 1e6),
            "share": f"{time_us / total_us:.1%}",
            "bound by": next(iter(time_by(parts, "bound"))) if is_role else "",
            "": _bar(time_us / total_us) if is_role else "",
        }

    rows = []
    for group in ("operators", "communication", "host"):
        parts = [part for part in explanation.time if part.group == group]
        large = [role for role, time_us in time_by(parts, "role").items() if time_us >= _LEAST_SHARE * total_us]
        rest = [part for part in parts if part.role not in large]
        rows += [row(group, parts, is_role=False)] if parts else []
        rows += [row(f"  {role}", [part for part in parts if part.role == role], is_role=True) for role in large]
        rows += [row("  the rest", rest, is_role=False)] if large and rest else []
    stages = (f"{name} {time_us / total_us:.0%}" for name, time_us in time_by(explanation.time, "stage").items())
    return [Grid(rows, tones={"": "accent"}), Sentences([f"By stage: {', '.join(stages)}"])]


def time_by(parts: Sequence[TimePart], field: str) -> dict[str, float]:
    """Time for each value of `field`, the largest first."""
    sums: dict[str, float] = defaultdict(float)
    for part in parts:
        sums[getattr(part, field)] += part.time_us
    return dict(sorted(sums.items(), key=lambda item: -item[1]))


def explanation_cells(explanation: Explanation) -> Row:
    """The breakdown as extra columns of a CSV or JSON row."""
    cells: dict[str, float] = defaultdict(float)
    for part in explanation.time:
        cells[f"explain_{part.group}_us"] += part.time_us
        if part.group != "host":
            cells[f"explain_{part.group}_{part.role}_us"] += part.time_us
    for name, size_bytes in (explanation.memory | explanation.overhead).items():
        cells[f"explain_{name.replace(' ', '_')}_bytes"] = round(size_bytes)
    return cells


def _bar(share: float) -> str:
    whole, half = divmod(round(2 * _BAR_WIDTH * share), 2)
    return "━" * whole + "╸" * half
