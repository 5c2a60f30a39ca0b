"""Tells which imported load tests are runs of one case.

Their lengths are means of what happened, and a timed test's count of requests follows the server's speed. Taken
exactly, these would make each run a case of its own, and a regression would go unpaired.
"""

from collections import defaultdict
from math import isclose

from steptime.spec.result import Cell, Result

#: The fields that make a case what it is.
Key = tuple[tuple[str, Cell], ...]

_LENGTHS = ("prompt", "new_tokens")
_OBSERVED = (*_LENGTHS, "prompt_std", "new_tokens_std", "prefix_tokens", "requests")
_LOAD = ("concurrency", "rate", "arrivals")
_LENGTH_TOLERANCE = 0.1


class LoadTestKeys:
    """Gives each load test the key of the first one that is like it."""

    def __init__(self) -> None:
        self._seen: dict[object, list[tuple[Result, Key]]] = defaultdict(list)

    def key_for(self, result: Result, key: Key, *, any_load: bool = False) -> Key:
        if result.source != "imported" or not all(isinstance(_mean(result, name), int | float) for name in _LENGTHS):
            return key
        asked_load = None if any_load else result.tags.get("asked_load")
        left_out = (*_OBSERVED, *_LOAD) if asked_load else _OBSERVED
        others = self._seen[asked_load, tuple(item for item in key if item[0] not in left_out)]
        for other, other_key in others:
            if _has_like_lengths(result, other) and _has_like_prefix(key, other_key):
                return other_key
        others.append((result, key))
        return key


def _mean(result: Result, length: str) -> Cell:
    return result.tags.get(f"mean_{length}")


def _has_like_lengths(first: Result, second: Result) -> bool:
    """Two whole means were fixed lengths, so they must be equal."""
    for name in _LENGTHS:
        means = [float(_mean(result, name) or 0) for result in (first, second)]
        if not isclose(*means, rel_tol=0 if all(mean.is_integer() for mean in means) else _LENGTH_TOLERANCE):
            return False
    return True


def _has_like_prefix(first: Key, second: Key) -> bool:
    return isclose(*(float(dict(key).get("prefix_tokens") or 0) for key in (first, second)), rel_tol=_LENGTH_TOLERANCE)
