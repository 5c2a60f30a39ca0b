"""What a comparison finds."""

from dataclasses import asdict, dataclass
from typing import Literal

from steptime.spec.display import Displayed
from steptime.spec.result import Cell

Verdict = Literal["slower", "faster", "same", "inconclusive", "new", "missing", "failed"]
DEFAULT_THRESHOLD = 0.05


@dataclass(frozen=True, slots=True, kw_only=True)
class Change:
    """One metric of one case. `slower` means worse, whichever way the metric runs, and for memory too."""

    name: str
    metric: str
    #: Geometric means over runs.
    base: float | None = None
    new: float | None = None
    #: New over base, and its 90% interval. One run a side gives no interval.
    ratio: float | None = None
    ratio_low: float | None = None
    ratio_high: float | None = None
    verdict: Verdict
    base_runs: int = 0
    new_runs: int = 0
    #: For an inconclusive change, the runs on each side that should settle it.
    runs_needed: int | None = None
    #: Above 1 for the common shift of cases that have one run each.
    cases: int = 1
    note: str = ""


@dataclass(frozen=True, repr=False)
class Comparison(Displayed):
    base: str
    new: str
    changes: tuple[Change, ...]
    threshold: float = DEFAULT_THRESHOLD
    #: In device, host or library versions, which may explain a change as well as the code does.
    differences: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def regressed(self) -> bool:
        return any(change.verdict in ("slower", "failed") for change in self.changes)

    def rows(self) -> list[dict[str, Cell]]:
        return [asdict(change) for change in self.changes]
