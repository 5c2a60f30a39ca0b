"""A torch.profiler trace as a timeline: when the host and one device were busy, and with what."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from steptime.spec.errors import SteptimeError

# In lower case, as Kineto spells them now and as it did before PyTorch 1.12.
KERNEL_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
OPERATOR_CATEGORIES = ("cpu_op", "operator")
_LANES = {
    **dict.fromkeys(KERNEL_CATEGORIES, "kernels"),
    **dict.fromkeys(OPERATOR_CATEGORIES, "operators"),
    **dict.fromkeys(("user_annotation", "cuda_runtime", "runtime"), "host"),
}
# Older versions list these among the operators.
_ANNOTATION = re.compile(r"ProfilerStep#|Optimizer\.|enumerate\(DataLoader\)|gloo:")
_TRACE_KEY = re.compile(r'"traceEvents"\s*:|"ph"\s*:\s*"X"')


class TimedEvent(NamedTuple):
    name: str
    start_us: float
    end_us: float


class ChromeTimeline(NamedTuple):
    #: Kernels and copies of the device that ran most.
    kernels: list[TimedEvent]
    operators: list[TimedEvent]
    #: Annotations, and calls to the GPU's runtime.
    host: list[TimedEvent]
    device_name: str | None


def is_chrome_trace(text: str) -> bool:
    return _TRACE_KEY.search(text) is not None


def read_timeline(text: str, path: Path) -> ChromeTimeline:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        raise SteptimeError(f"{path} is cut short or is not valid JSON; export the trace again") from None
    whole = document if isinstance(document, dict) else {"traceEvents": document}
    lanes: dict[str, list[TimedEvent]] = defaultdict(list)
    by_device: dict[str, list[TimedEvent]] = defaultdict(list)
    for event in _objects(whole.get("traceEvents")):
        lane, start, duration = _LANES.get(str(event.get("cat")).lower()), event.get("ts"), event.get("dur")
        if lane and event.get("ph") == "X" and _is_time(start) and _is_time(duration):
            timed = TimedEvent(str(event.get("name")), event["ts"], event["ts"] + event["dur"])
            if lane == "kernels":
                by_device[str(event.get("pid"))].append(timed)
            else:
                lanes["host" if _ANNOTATION.match(timed.name) else lane].append(timed)
    device = max(by_device, key=lambda pid: len(by_device[pid]), default="")
    if not any(event.end_us > event.start_us for event in (*by_device[device], *lanes["operators"])):
        raise SteptimeError(f"{path} holds no kernel or operator; record it with torch.profiler")
    names = {str(entry.get("id")): str(entry.get("name")) for entry in _objects(whole.get("deviceProperties"))}
    return ChromeTimeline(by_device[device], lanes["operators"], lanes["host"], names.get(device))


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _is_time(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e30
