"""Predictions of the user's own code: the usual answer, then its modules and source lines."""

from collections.abc import Sequence

from steptime.dryrun.pricing import DryRun, Share
from steptime.reporting.prediction import write_answers
from steptime.reporting.tables import Format, Row, console, write_rows
from steptime.reporting.text import printable
from steptime.reporting.units import duration, size

_LONGEST, _LARGEST = 6, 3
_MOST_SYNCS = 4


def write_dry_runs(answers: Sequence[DryRun], format: Format, *, breakdown: bool) -> None:
    if format in (Format.CSV, Format.JSON):
        write_rows([{**answer.row(), **_cells(answer, breakdown)} for answer in answers], format)
        return
    write_answers(answers, format, [answer.explanation for answer in answers], None, breakdown=breakdown)
    for answer in answers if breakdown else answers[:1]:
        where = f" on {answer.case.device}" if len(answers) > 1 else ""
        _write_shares(answer, f"Module{where}", _leading(answer.modules), "(outside any module)", format)
        _write_shares(answer, f"Source line{where}", _leading(answer.lines), "(no line)", format)
        _write_shares(answer, "Priced only by its bytes", answer.unmodelled, "", format)
    if syncs := sorted(answers[0].syncs.items(), key=lambda item: -item[1]):
        places = ", ".join(f"{line} ({count})" for line, count in syncs[:_MOST_SYNCS])
        total = sum(count for _, count in syncs)
        console().print(f"\nWaits for the device in each step: {total}, most at {printable(places)}")


def _leading(shares: Sequence[Share]) -> list[Share]:
    largest = sorted(shares, key=lambda share: -share.memory_bytes)[:_LARGEST]
    return list(dict.fromkeys([*shares[:_LONGEST], *largest]))


def _write_shares(answer: DryRun, title: str, shares: Sequence[Share], unnamed: str, format: Format) -> None:
    rows = [
        {
            title: share.name or unnamed,
            "kernel time": duration(share.time_ms / 1e3) if share.time_ms else "",
            "of step": f"{share.time_ms / answer.metrics['step_ms']:.1%}" if share.time_ms else "",
            "at peak": size(share.memory_bytes) if share.memory_bytes else "",
        }
        for share in shares
    ]
    if rows:
        print()
        write_rows(rows, format, list(rows[0])[: 4 if unnamed else 3])


def _cells(answer: DryRun, breakdown: bool) -> Row:
    cells: dict[str, str | float] = {
        "unmodelled": "; ".join(share.name for share in answer.unmodelled),
        "unmodelled_share": sum(share.time_ms for share in answer.unmodelled) / answer.metrics["step_ms"],
        "syncs": sum(answer.syncs.values()),
    }
    for group, shares in {"module": answer.modules, "line": answer.lines}.items() if breakdown else ():
        for share in shares:
            cells[f"explain_{group}_{share.name or 'none'}_ms"] = share.time_ms
            cells[f"explain_{group}_{share.name or 'none'}_bytes"] = share.memory_bytes
    return cells
