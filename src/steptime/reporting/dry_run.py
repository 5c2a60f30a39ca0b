"""Predictions of the user's own code: the usual answer, with its modules and source lines."""

from collections.abc import Iterator, Sequence

from steptime.dryrun.pricing import DryRun, Share
from steptime.reporting.prediction import answers_view
from steptime.reporting.tables import Format, write_rows, write_view
from steptime.reporting.units import duration, size
from steptime.reporting.view import Block, Grid, Row, Sentences
from steptime.spec.result import Cell

_LONGEST, _LARGEST = 6, 3
_MOST_SYNCS = 4


def write_dry_runs(answers: Sequence[DryRun], format: Format, *, breakdown: bool) -> None:
    if format.is_for_programs:
        write_rows([dry_run_row(answer, breakdown=breakdown) for answer in answers], format)
        return
    asides: list[Block] = []
    for answer in answers if breakdown else answers[:1]:
        asides += share_tables(answer, f" on {answer.case.device}" if len(answers) > 1 else "")
    if syncs := sorted(answers[0].syncs.items(), key=lambda item: -item[1]):
        places = ", ".join(f"{line} ({count})" for line, count in syncs[:_MOST_SYNCS])
        total = sum(count for _, count in syncs)
        asides.append(Sentences([f"Waits for the device in each step: {total}, most at {places}"]))
    explanations = [answer.explanation for answer in answers]
    write_view(answers_view(answers, format, explanations, asides, breakdown=breakdown), format)


def share_tables(answer: DryRun, where: str = "") -> Iterator[Grid]:
    yield _table(answer, f"Module{where}", _leading(answer.modules), "(outside any module)")
    yield _table(answer, f"Source line{where}", _leading(answer.lines), "(no line)")
    title = "Priced only by its bytes"
    yield _table(answer, title, answer.unmodelled, "")._replace(columns=(title, "kernel time", "of step"))


def dry_run_row(answer: DryRun, *, breakdown: bool = False) -> Row:
    row: dict[str, Cell] = answer.row() | {
        "unmodelled": "; ".join(share.name for share in answer.unmodelled),
        "unmodelled_share": sum(share.time_ms for share in answer.unmodelled) / answer.metrics["step_ms"],
        "syncs": sum(answer.syncs.values()),
    }
    for group, shares in {"module": answer.modules, "line": answer.lines}.items() if breakdown else ():
        for share in shares:
            row[f"explain_{group}_{share.name or 'none'}_ms"] = share.time_ms
            row[f"explain_{group}_{share.name or 'none'}_bytes"] = share.memory_bytes
    return row


def _leading(shares: Sequence[Share]) -> list[Share]:
    largest = sorted(shares, key=lambda share: -share.memory_bytes)[:_LARGEST]
    return list(dict.fromkeys([*shares[:_LONGEST], *largest]))


def _table(answer: DryRun, title: str, shares: Sequence[Share], unnamed: str) -> Grid:
    rows = [
        {
            title: share.name or unnamed,
            "kernel time": duration(share.time_ms / 1e3) if share.time_ms else "",
            "of step": f"{share.time_ms / answer.metrics['step_ms']:.1%}" if share.time_ms else "",
            "memory at peak": size(share.memory_bytes) if share.memory_bytes else "",
        }
        for share in shares
    ]
    return Grid(rows)
