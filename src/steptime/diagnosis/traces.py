"""Diagnoses a profiler's trace, by what the host was doing whenever the device had no compute to run."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable

from steptime.diagnosis import findings
from steptime.diagnosis.advice import batch_advice, more_workers, setting_advice
from steptime.diagnosis.findings import Advice, Cause, Diagnosis, ranked_causes, ranked_changes, speedup
from steptime.diagnosis.spans import Span, length, union, without
from steptime.diagnosis.what_if import WhatIf
from steptime.formats.chrome_timeline import ChromeTimeline, TimedEvent

_TRANSFER = re.compile(r"nccl|rccl|gloo:|^Memcpy (HtoD|DtoH|PtoP)", re.IGNORECASE)
_SYNC = re.compile(r"(cuda|hip)(Stream|Device|Event)Synchronize|(cuda|hip)Memcpy(WithStream)?$")
# A call that waits for the device returns within about this long of the last kernel's end.
_WAKE_US = 100
# A host that wakes refills the queue in about this long. A longer gap has some other cause as well.
_REFILL_US = 1000
_EVIDENCE = {
    findings.DATA: "Measured: no compute ran while the DataLoader fetched a batch.",
    findings.COMMUNICATION: "Measured: transfers ran with no compute beside them. A slower rank looks the same.",
    findings.SYNCHRONISATION: "Measured: the device idled after the host had waited for it, {syncs:.0f} times a step.",
    findings.HOST_BOUND: "Measured: no compute ran while the host was in Python. Profiling itself adds to this.",
}
_FIXES = {
    findings.COMMUNICATION: "raise the batch on each GPU, or shard less",
    findings.SYNCHRONISATION: "take .item(), .cpu() and printing of tensors out of the step",
    findings.HOST_BOUND: "raise the batch size, or use torch.compile",
    findings.SLOW_KERNELS: "check clocks with `nvidia-smi -q -d PERFORMANCE`, and kernels with `steptime import`",
}
_AT_MOST = "The gain is an upper bound."


def diagnose_trace(trace: ChromeTimeline, subject: str, what_if: WhatIf | None, tool: str) -> Diagnosis:
    window, steps, notes = _steps(trace)
    parts_us, syncs = _split(trace, window)
    parts = {name: time_us / 1e3 / steps for name, time_us in parts_us.items()}
    whole_ms = sum(parts.values())
    candidates = [Cause(name, parts[name], text.format(syncs=syncs / steps)) for name, text in _EVIDENCE.items()]
    if what_if:
        candidates += _slow_kernels(trace, parts["compute"], what_if)
    else:
        notes.append(
            "A trace does not say what model ran. Give --from-config, or --model with its fields, to compare its"
            " kernels with the prediction and to get settings that fit."
        )
    causes = ranked_causes(candidates, whole_ms)
    changes = [
        Advice(_FIXES[cause.name], speedup(whole_ms, cause.lost_ms), cause.name, _AT_MOST)
        for cause in causes
        if cause.name in _FIXES
    ]
    # The trace names the loader's kind, but not how many workers it has.
    workers = 2 if any("MultiProcessing" in event.name for event in _loading(trace)) else 0
    changes.append(more_workers(tool, parts[findings.DATA], whole_ms, workers))
    if what_if:
        step_ms = whole_ms - parts[findings.DATA]
        if exact := batch_advice(what_if, tool, step_ms, whole_ms, findings.HOST_BOUND):
            changes = [change for change in changes if change.cause != findings.HOST_BOUND] + exact
        changes += setting_advice(what_if, tool, step_ms, whole_ms, {cause.name for cause in causes})
    if not trace.kernels:
        notes.append("The trace has no GPU kernels, so the CPU's operators are taken as the compute.")
    notes.append("A trace shows neither padding nor clocks. steptime.SteptimeCallback() records both.")
    return Diagnosis(
        subject=subject,
        measured_ms=whole_ms,
        parts=parts,
        predicted=what_if.predicted if what_if else None,
        causes=causes,
        changes=ranked_changes(changes, causes),
        unexplained_ms=0,
        notes=tuple(notes),
    )


def _spans(events: Iterable[TimedEvent]) -> list[Span]:
    return union((event.start_us, event.end_us) for event in events)


def _loading(trace: ChromeTimeline) -> list[TimedEvent]:
    return [event for event in trace.host if event.name.startswith("enumerate(DataLoader)")]


def _steps(trace: ChromeTimeline) -> tuple[Span, int, list[str]]:
    """The stretch of whole steps, how many it holds, and a note if the trace marks none."""
    marked = [event for event in trace.host if event.name.startswith("ProfilerStep#")]
    everything = _spans((*trace.host, *trace.operators, *trace.kernels))
    updates = [event for event in trace.host if event.name.startswith("Optimizer.step#")]
    # Stopping the profiler leaves a last mark with no work in it.
    starts = sorted(event.start_us for event in trace.operators)
    if marked := [mark for mark in marked if bisect_left(starts, mark.start_us) < bisect_left(starts, mark.end_us)]:
        spans = _spans(marked)
        return (spans[0][0], max(spans[-1][1], *(kernel.end_us for kernel in trace.kernels), 0)), len(marked), []
    whole = everything[0][0], everything[-1][1]
    if updates:
        return whole, Counter(event.name for event in updates).most_common(1)[0][1], []
    return whole, 1, ["The trace marks no steps, so all of it counts as one. Call the profiler's step() after each."]


def _split(trace: ChromeTimeline, window: Span) -> tuple[dict[str, float], int]:
    """Microseconds by part, each moment going to the first that claims it, and the times that the host waited."""
    loading = _spans(_loading(trace))
    transfers = [event for event in trace.kernels or trace.host if _TRANSFER.search(event.name)]
    if trace.kernels:
        compute = _spans(event for event in trace.kernels if not _TRANSFER.search(event.name))
    else:
        compute = without(_spans(trace.operators), loading)
    parts, idle = {}, [window]
    for name, spans in (("compute", compute), (findings.COMMUNICATION, _spans(transfers)), (findings.DATA, loading)):
        rest = without(idle, spans)
        parts[name], idle = length(idle) - length(rest), rest
    waits = [event for event in trace.host if _SYNC.match(event.name) and window[0] <= event.start_us < window[1]]
    # A host that found the device idle was not held up, so only a real wait counts.
    busy_until = [end for _, end in _spans(trace.kernels)]
    held = [wait for wait in waits if _ends_within(busy_until, wait)]
    rest = without(idle, union((wait.end_us - _WAKE_US, wait.end_us + _REFILL_US) for wait in held))
    return parts | {findings.SYNCHRONISATION: length(idle) - length(rest), findings.HOST_BOUND: length(rest)}, len(held)


def _ends_within(ends: list[float], wait: TimedEvent) -> bool:
    place = bisect_left(ends, wait.start_us)
    return place < len(ends) and ends[place] <= wait.end_us


def _slow_kernels(trace: ChromeTimeline, compute_ms: float, what_if: WhatIf) -> list[Cause]:
    metrics, share = what_if.predicted.metrics, what_if.share_of("operators")
    if not trace.kernels or compute_ms <= share * metrics["step_ms_high"]:
        return []
    times: Counter[str] = Counter()
    for kernel in trace.kernels:
        times[kernel.name] += round(kernel.end_us - kernel.start_us)
    name, time_us = times.most_common(1)[0]
    evidence = (
        f"Kernels ran for {compute_ms:,.0f} ms, against {share * metrics['step_ms']:,.0f} predicted. Throttling would"
        f" look the same. {time_us / max(times.total(), 1):.0%} of it is {name[:60]}."
    )
    return [Cause(findings.SLOW_KERNELS, compute_ms - share * metrics["step_ms"], evidence)]
