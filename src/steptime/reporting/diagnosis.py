"""A diagnosis: the main cause and the best change, then measured beside predicted, every cause and every change."""

from steptime.diagnosis.findings import Cause, Diagnosis
from steptime.reporting.tables import Format, write_rows, write_view
from steptime.reporting.units import duration, ranged
from steptime.reporting.view import Block, Grid, Headline, Notes, Row


def write_diagnosis(diagnosis: Diagnosis, format: Format) -> None:
    if format.is_for_programs:
        write_rows(diagnosis.rows(), format)
    else:
        write_view(diagnosis_view(diagnosis), format)


def diagnosis_view(diagnosis: Diagnosis) -> list[Block]:
    causes = list(diagnosis.causes)
    if diagnosis.unexplained_ms:
        causes.append(
            Cause("unexplained", diagnosis.unexplained_ms, "The step is slower than the prediction's interval.")
        )
    cause_rows: list[Row] = [
        {"Cause": cause.name, "lost": _ms(cause.lost_ms), "share": _share(cause, diagnosis), "evidence": cause.evidence}
        for cause in causes
    ]
    change_rows: list[Row] = [
        {"Change": change.setting, "speed-up": f"{change.speedup:.2f}x", "note": change.caveat}
        for change in diagnosis.changes
    ]
    tables = map(Grid, (_time_rows(diagnosis), cause_rows, change_rows))
    return [_headline(diagnosis, causes), *tables, Notes(diagnosis.notes)]


def _headline(diagnosis: Diagnosis, causes: list[Cause]) -> Headline:
    remarks = [
        f"The best change is {best.setting}, for {best.speedup:.2f}x the speed." for best in diagnosis.changes[:1]
    ]
    remarks.append(f"This is {diagnosis.subject}.")
    step = _ms(diagnosis.measured_ms)
    if not causes:
        return Headline(f"No cause of slowness stands out, at {step} a step.", "plain", remarks)
    main = max(causes, key=lambda cause: cause.lost_ms)
    lost = f"{_ms(main.lost_ms)} of each step's {step} ({_share(main, diagnosis)})"
    if main in diagnosis.causes:
        return Headline(f"The main cause of slowness is {main.name}: {lost}.", "bad", remarks)
    return Headline(f"Slower than predicted, with no cause found for {lost}.", "bad", remarks)


def _ms(time_ms: float) -> str:
    return duration(time_ms / 1e3)


def _share(cause: Cause, diagnosis: Diagnosis) -> str:
    return f"{cause.lost_ms / diagnosis.measured_ms:.0%}"


def _time_rows(diagnosis: Diagnosis) -> list[Row]:
    predicted, whole_ms = "", diagnosis.measured_ms
    if result := diagnosis.predicted:
        predicted = f"{_ms(result.metrics['step_ms'])} ({ranged('step_ms', result.interval('step_ms') or (0, 0))})"
    parts = {name: time_ms for name, time_ms in diagnosis.parts.items() if time_ms}
    # The prediction is of the step itself, where that was timed apart.
    compared = "step" if "step" in parts else "in all"
    times = parts | ({"in all": whole_ms} if len(parts) > 1 or compared == "in all" else {})
    return [
        {
            "Each step": name,
            "measured": _ms(time_ms),
            "share": f"{time_ms / whole_ms:.0%}",
            "predicted": predicted if name == compared else "",
        }
        for name, time_ms in times.items()
    ]
