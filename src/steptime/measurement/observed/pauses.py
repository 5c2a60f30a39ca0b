"""Times what Trainer does between its steps."""

import time
from collections import defaultdict
from typing import Any

from steptime.spec.result import Cell

# Each pause, with the prefix of its strategy and interval in TrainingArguments.
_ARGUMENTS = {"logging": "logging", "evaluating": "eval", "saving": "save"}


class Pauses:
    """Trainer logs, evaluates, saves and loads the next batches in that order, and calls back after each.

    So the time since the last call belongs to whichever has just ended.
    """

    def __init__(self) -> None:
        self._since: float | None = None
        self._pending: dict[str, float] = defaultdict(float)
        self._seconds: dict[str, list[float]] = defaultdict(list)

    def start(self) -> None:
        self._since = time.perf_counter()

    def ended(self, pause: str) -> None:
        if self._since is not None:
            now = time.perf_counter()
            self._pending[pause] += now - self._since
            self._since = now

    def next_step(self) -> None:
        """Only what a step follows counts, which leaves out the evaluation and checkpoint that end a run."""
        self.ended("data")
        for pause, seconds in self._pending.items():
            self._seconds[pause].append(seconds)
        self._pending.clear()
        self._since = None

    def tags(self, args: Any, state: Any) -> dict[str, Cell]:
        """Mean milliseconds for each step, and the steps from one pause to the next."""
        waits = self._seconds["data"]
        if not waits:
            return {}
        tags: dict[str, Cell] = {"data_wait_ms": 1e3 * sum(waits) / len(waits)}
        for pause, prefix in _ARGUMENTS.items():
            seen = self._seconds[pause]
            tags[f"{pause}_ms"] = 0.0
            if seen:
                # A short recording holds a pause more or less often than the whole run does.
                by_steps = getattr(args, f"{prefix}_strategy") == "steps"
                every = getattr(state, f"{prefix}_steps") if by_steps else len(waits) / len(seen)
                tags |= {f"{pause}_ms": 1e3 * sum(seen) / len(seen) / every, f"{pause}_every": every}
        return tags
