"""Bounds the size of a page."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def spread(items: Sequence[Item], limit: int) -> list[Item]:
    """At most `limit` of `items`, evenly spaced."""
    if len(items) <= limit:
        return list(items)
    return [items[index * (len(items) - 1) // max(limit - 1, 1)] for index in range(limit)]


def thin(items: Sequence[Item], limit: int, *measures: Callable[[Item], float | None]) -> list[Item]:
    """At most `limit` of `items`, in order. A quarter of the room goes to the extremes of `measures`.

    Outliers are what a reader looks for, and an even sample would drop most of them.
    """
    if len(items) <= limit:
        return list(items)
    each_end = max(limit // (8 * len(measures)), 1)
    extremes: set[int] = set()
    for measure in measures:
        ranked = sorted((value, index) for index, item in enumerate(items) if (value := measure(item)) is not None)
        extremes.update(index for _, index in (*ranked[:each_end], *ranked[-each_end:]))
    others = [index for index in range(len(items)) if index not in extremes]
    kept = sorted([*extremes, *spread(others, max(limit - len(extremes), 0))])
    return [items[index] for index in kept[:limit]]
