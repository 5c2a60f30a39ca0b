"""A diagnosis: measured beside predicted, the causes, and the changes."""

from steptime.diagnosis.findings import Advice, Cause, Diagnosis
from steptime.reporting.tables import Format, Row, console, write_rows
from steptime.reporting.text import markdown_text, printable
from steptime.reporting.units import duration


def write_diagnosis(diagnosis: Diagnosis, format: Format) -> None:
    if format in (Format.CSV, Format.JSON):
        write_rows(_flat_rows(diagnosis), format)
        return
    _say(diagnosis.subject, format)
    _table(_time_rows(diagnosis), format)
    causes = [_cause_row(cause, diagnosis) for cause in diagnosis.causes]
    if diagnosis.unexplained_ms:
        beyond = Cause("unexplained", diagnosis.unexplained_ms, "The step is slower than the prediction's interval.")
        causes.append(_cause_row(beyond, diagnosis))
    if causes:
        _table(causes, format)
    else:
        _say("\nNo cause of slowness stands out.", format)
    _table(
        [
            {"Change": change.setting, "speed-up": f"{change.speedup:.2f}x", "note": change.caveat}
            for change in diagnosis.changes
        ],
        format,
    )
    for note in diagnosis.notes:
        _say(f"\n{note}", format)


def _say(text: str, format: Format) -> None:
    line = text.lstrip("\n")
    if line != text:
        print()
    if format is Format.MARKDOWN:
        print(markdown_text(line))
    else:
        console().print(printable(line))


def _table(rows: list[Row], format: Format) -> None:
    if rows:
        print()
        write_rows(rows, format, [column for column in rows[0] if any(row[column] for row in rows)])


def _ms(time_ms: float) -> str:
    return duration(time_ms / 1e3)


def _time_rows(diagnosis: Diagnosis) -> list[Row]:
    predicted, whole_ms = "", diagnosis.measured_ms
    if result := diagnosis.predicted:
        low, high = result.interval("step_ms") or (0, 0)
        predicted = f"{_ms(result.metrics['step_ms'])} ({_ms(low)} to {_ms(high)})"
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


def _cause_row(cause: Cause, diagnosis: Diagnosis) -> Row:
    share = f"{cause.lost_ms / diagnosis.measured_ms:.0%}"
    return {"Cause": cause.name, "lost": _ms(cause.lost_ms), "share": share, "evidence": cause.evidence}


def _flat_rows(diagnosis: Diagnosis) -> list[Row]:
    """One for each cause and its change, the largest cause first; then changes that need no cause. At least one."""
    metrics = diagnosis.predicted.metrics if diagnosis.predicted else {}
    shared: Row = {
        "subject": diagnosis.subject,
        "measured_ms": diagnosis.measured_ms,
        **{f"{part.replace('-', '_')}_ms": time_ms for part, time_ms in diagnosis.parts.items()},
        **{f"predicted_{name}": metrics.get(name) for name in ("step_ms", "step_ms_low", "step_ms_high")},
        "unexplained_ms": diagnosis.unexplained_ms,
        "notes": " ".join(diagnosis.notes),
    }
    pairs: list[tuple[Cause | None, Advice | None]] = []
    for cause in diagnosis.causes:
        changes = [change for change in diagnosis.changes if change.cause == cause.name]
        pairs += [(cause, change) for change in changes] or [(cause, None)]
    pairs += [(None, change) for change in diagnosis.changes if not change.cause]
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
