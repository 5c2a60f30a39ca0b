"""Changes that runs and traces both lead to."""

from math import ceil

from steptime.diagnosis.findings import COMMUNICATION, DATA, Advice, speedup
from steptime.diagnosis.spelling import spell
from steptime.diagnosis.what_if import WhatIf

_MAX_WORKERS = 16
_RETUNE = "A step then holds more samples, so the learning rate may need tuning."
PROFILE_IT = (
    "record a few steps with torch.profiler, save them with export_chrome_trace, and run `steptime diagnose trace.json`"
)


def more_workers(tool: str, wait_ms: float, whole_ms: float, workers: int) -> Advice:
    """Workers load side by side while the step runs. With none, the wait is the whole time that loading takes."""
    rest_ms = max(whole_ms - wait_ms, whole_ms / 1000)
    load_ms = whole_ms * workers if workers else wait_ms
    wanted = max(min(ceil(load_ms / rest_ms) + 1, _MAX_WORKERS), 2 * workers)
    left_ms = max(load_ms / wanted - rest_ms, 0)
    caveat = "It needs a free core for each worker, and storage that keeps up. Preprocessing beforehand needs neither."
    return Advice(spell(tool, {"workers": wanted}), speedup(whole_ms, wait_ms - left_ms), DATA, caveat)


def batch_advice(what_if: WhatIf, tool: str, step_ms: float, whole_ms: float, cause: str) -> list[Advice]:
    return [
        Advice(
            spell(tool, trial.changes),
            speedup(whole_ms, trial.saving * step_ms),
            cause,
            "" if what_if.keeps_samples(trial) else _RETUNE,
        )
        for trial in what_if.larger_batches()
    ]


def setting_advice(what_if: WhatIf, tool: str, step_ms: float, whole_ms: float, found: set[str]) -> list[Advice]:
    """Settings that are predicted to be faster, whatever else is wrong."""
    return [
        Advice(
            spell(tool, trial.changes),
            speedup(whole_ms, trial.saving * step_ms),
            COMMUNICATION if COMMUNICATION in found and trial.changes.keys() & {"sharding", "offload"} else "",
        )
        for trial in what_if.faster_settings()
    ]
