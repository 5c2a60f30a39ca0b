"""What a diagnosis holds."""

from dataclasses import dataclass
from typing import NamedTuple

from steptime.spec.display import Displayed
from steptime.spec.result import Cell, Result

DATA, PADDING, LOGGING, EVALUATING, SAVING = "data", "padding", "logging", "evaluating", "saving"
SMALL_BATCH, HOST_BOUND, SYNCHRONISATION = "small batch (host-bound)", "host-bound", "synchronisation"
COMMUNICATION, THROTTLING, SLOW_KERNELS = "communication", "throttling", "slow kernels"

#: The share of a step below which a cost is part of any healthy run. These are judgement, not measurements.
USUAL_SHARE = {
    DATA: 0.15, PADDING: 0.15, LOGGING: 0.1, EVALUATING: 0.04, SAVING: 0.04, SMALL_BATCH: 0.25, HOST_BOUND: 0.25,
    SYNCHRONISATION: 0.08, COMMUNICATION: 0.15, THROTTLING: 0.04, SLOW_KERNELS: 0.1,
}  # fmt: skip


class Cause(NamedTuple):
    name: str
    #: In each step.
    lost_ms: float
    evidence: str
    #: Where it differs from the usual share of its kind.
    usual_share: float | None = None


class Advice(NamedTuple):
    #: As the user's own tool spells it.
    setting: str
    #: Predicted real tokens a second, against now.
    speedup: float
    #: The cause that it addresses, or "" for a setting that is faster in any case.
    cause: str = ""
    caveat: str = ""


@dataclass(frozen=True, repr=False)
class Diagnosis(Displayed):
    subject: str
    #: From the start of one step to the start of the next.
    measured_ms: float
    #: The measured time by part, such as the step itself and the wait for data. They sum to `measured_ms`.
    parts: dict[str, float]
    #: The step itself, with its batches as they were padded. None if the run cannot be predicted.
    predicted: Result | None
    #: Those above their usual share, the largest first.
    causes: tuple[Cause, ...]
    #: Each by itself, the largest gain first. All of them fit in memory.
    changes: tuple[Advice, ...]
    #: Time beyond the prediction's interval that the evidence gives no cause for.
    unexplained_ms: float
    #: What could not be told, and what to record to tell it.
    notes: tuple[str, ...]

    def rows(self) -> list[dict[str, Cell]]:
        """One for each cause and its change, the largest first; then changes that need no cause. At least one."""
        metrics = self.predicted.metrics if self.predicted else {}
        shared: dict[str, Cell] = {
            "subject": self.subject,
            "measured_ms": self.measured_ms,
            **{f"{part.replace('-', '_')}_ms": time_ms for part, time_ms in self.parts.items()},
            **{f"predicted_{name}": metrics.get(name) for name in ("step_ms", "step_ms_low", "step_ms_high")},
            "unexplained_ms": self.unexplained_ms,
            "notes": " ".join(self.notes),
        }
        pairs: list[tuple[Cause | None, Advice | None]] = []
        for cause in self.causes:
            changes = [change for change in self.changes if change.cause == cause.name]
            pairs += [(cause, change) for change in changes] or [(cause, None)]
        pairs += [(None, change) for change in self.changes if not change.cause]
        return [
            {
                "cause": cause.name if cause else None,
                "lost_ms": cause.lost_ms if cause else None,
                "evidence": cause.evidence if cause else None,
                "change": change.setting if change else None,
                "speedup": change.speedup if change else None,
                "caveat": change.caveat if change else None,
                **shared,
            }
            for cause, change in pairs or [(None, None)]
        ]


def ranked_causes(causes: list[Cause], whole_ms: float) -> tuple[Cause, ...]:
    unusual = (cause for cause in causes if cause.lost_ms >= (cause.usual_share or USUAL_SHARE[cause.name]) * whole_ms)
    return tuple(sorted(unusual, key=lambda cause: -cause.lost_ms))


def ranked_changes(changes: list[Advice], causes: tuple[Cause, ...]) -> tuple[Advice, ...]:
    found = {"", *(cause.name for cause in causes)}
    return tuple(sorted((change for change in changes if change.cause in found), key=lambda change: -change.speedup))


def speedup(whole_ms: float, saved_ms: float) -> float:
    return whole_ms / max(whole_ms - saved_ms, whole_ms / 1000)
