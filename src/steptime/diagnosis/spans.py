"""Sets of time spans, each kept as a sorted list with no overlaps."""

from collections.abc import Iterable

Span = tuple[float, float]


def union(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        elif end > start:
            merged.append((start, end))
    return merged


def without(spans: list[Span], removed: list[Span]) -> list[Span]:
    rest, place = [], 0
    for start, end in spans:
        while place < len(removed) and removed[place][1] <= start:
            place += 1
        cut = place
        while cut < len(removed) and removed[cut][0] < end:
            if removed[cut][0] > start:
                rest.append((start, removed[cut][0]))
            start, cut = removed[cut][1], cut + 1
        if start < end:
            rest.append((start, end))
    return rest


def length(spans: Iterable[Span]) -> float:
    return sum(end - start for start, end in spans)
