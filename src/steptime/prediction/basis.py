"""The sentence that says what a prediction rests on, and one such sentence for many predictions."""

import re
from collections.abc import Sequence
from functools import lru_cache

from steptime.spec.errors import either
from steptime.spec.metrics import TIMINGS
from steptime.spec.result import Result

_LABELS = {"blocks": "kind of layer", "family": "model family", "gpus": "GPU count", "nodes": "node count"}
_LABELS |= {"params": "model size", "tokens": "length", "bytes": "size", "op": "operator"}
_WIDER = "; the interval is wider because none had this "
_MOST_DEVICES = 3


@lru_cache(maxsize=4096)
def basis_of(summary: str, novelties: tuple[str, ...], device_note: str) -> str:
    """`novelties` are what the measurements in `summary` lack. `device_note` says what stands in for the device."""
    # The summary already says when the runs are another host's.
    gaps = [_LABELS.get(name, name.replace("_", " ")) for name in novelties if name not in ("device", "host")]
    if "device" in novelties:
        gaps.insert(0, f"device ({device_note})")
    return f"{summary}{_WIDER}{either(gaps)}." if gaps else f"{summary}."


def shared_basis(results: Sequence[Result]) -> str:
    """The measurements behind the least certain of `results`, and all that was not measured for any of them."""
    results = [result for result in results if result.basis]
    if len({result.basis for result in results}) <= 1:
        return results[0].basis if results else ""
    summaries = set()
    gaps: dict[str, None] = {}
    devices_by_note: dict[str, list[str]] = {}
    for sentence, device in dict.fromkeys((result.basis, result.case.device) for result in results):
        summary, _, listed = sentence.removesuffix(".").partition(_WIDER)
        summaries.add(summary)
        if found := re.match(r"device \((.*)\)", listed):
            devices_by_note.setdefault(found[1], []).append(str(device))
            listed = listed[found.end() :]
        gaps |= dict.fromkeys(filter(None, re.split(", | or ", listed)))
    summary = max(results, key=_spread).basis.removesuffix(".").partition(_WIDER)[0]
    if len(summaries) > 1:
        summary = f"For the least certain row, {summary[0].lower()}{summary[1:]}"
    if devices_by_note:
        notes = "; ".join(f"{_some(devices)}: {note}" for note, devices in devices_by_note.items())
        gaps = {f"device ({notes})": None} | gaps
    return f"{summary}; intervals are wider where no run had the row's {either(gaps)}." if gaps else f"{summary}."


def _spread(result: Result) -> float:
    low, high = next(filter(None, map(result.interval, TIMINGS)), (1, 1))
    return high / low if low else 1


def _some(devices: Sequence[str]) -> str:
    names = list(dict.fromkeys(devices))
    more = f" and {len(names) - _MOST_DEVICES} more" if len(names) > _MOST_DEVICES else ""
    return ", ".join(names[:_MOST_DEVICES]) + more
