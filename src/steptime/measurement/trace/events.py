"""A PyTorch Chrome trace as a tree of host ranges for each thread, and the device's launches beside it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from steptime.formats.launch import ProfiledLaunch

Event = dict[str, Any]

RUNTIME_CALLS = ("cuda_runtime", "cuda_driver")
DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
_HOST_RANGES = ("cpu_op", "user_annotation", *RUNTIME_CALLS)


@dataclass(eq=False, slots=True)
class Span:
    event: Event
    parent: "Span | None" = None
    children: list["Span"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return str(self.event["name"])

    @property
    def args(self) -> dict[str, Any]:
        return self.event.get("args") or {}

    @property
    def is_operator(self) -> bool:
        """Autograd's nodes and compiled regions have the same category, but only contain operators."""
        if self.event["cat"] != "cpu_op":
            return False
        namespace, separator, _ = self.name.partition("::")
        return namespace not in ("autograd", "torch", "profiler") if separator else "_fused" in self.name

    def outward(self) -> Iterator["Span"]:
        """Itself, then each range around it."""
        span: Span | None = self
        while span:
            yield span
            span = span.parent

    def inward(self) -> Iterator["Span"]:
        """Itself, then every range inside it."""
        yield self
        for child in self.children:
            yield from child.inward()


def host_spans(events: Iterable[Event]) -> list[Span]:
    """In order of their start, each linked to the range around it."""
    chosen = (event for event in events if event.get("ph") == "X" and event.get("cat") in _HOST_RANGES)
    spans = [Span(event) for event in sorted(chosen, key=lambda event: (event["ts"], -event["dur"]))]
    stacks: dict[object, list[Span]] = defaultdict(list)
    for span in spans:
        stack = stacks[span.event["tid"]]
        # Rounding can push a child's end past its parent's, but not its middle.
        middle = span.event["ts"] + span.event["dur"] / 2
        while stack and middle > stack[-1].event["ts"] + stack[-1].event["dur"]:
            stack.pop()
        if stack:
            span.parent = stack[-1]
            stack[-1].children.append(span)
        stack.append(span)
    return spans


def device_events(events: Iterable[Event]) -> list[Event]:
    chosen = (event for event in events if event.get("ph") == "X" and event.get("cat") in DEVICE_WORK)
    return sorted(chosen, key=lambda event: event["ts"])


def launch_of(event: Event) -> ProfiledLaunch:
    args = event.get("args") or {}
    return ProfiledLaunch(
        name=event["name"],
        time_us=event["dur"],
        block_size=math.prod(args["block"]) if "block" in args else None,
        grid_size=math.prod(args["grid"]) if "grid" in args else None,
        registers=args.get("registers per thread"),
        correlation=args.get("correlation"),
    )
