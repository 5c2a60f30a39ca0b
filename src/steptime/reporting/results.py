"""A list of results: which is best, a table of what differs between them, and what they share."""

import re
from collections.abc import Sequence

from steptime.prediction.basis import shared_basis
from steptime.reporting.figures import comparable, fit_word, is_overloaded
from steptime.reporting.settings import as_typed, case_label, every_setting, in_brief, in_words, split_fields
from steptime.reporting.sweep_verdict import are_predicted, sweep_headline
from steptime.reporting.tables import Format, write_rows, write_view
from steptime.reporting.units import field_heading, heading, plus_minus, quantity
from steptime.reporting.view import Block, Grid, Headline, Notes, Row, Tone, columns_of
from steptime.spec.metrics import TIMINGS
from steptime.spec.result import Cell, Result

INTERVAL = "90% range"
_DISPENSABLE = (
    *("mfu", "total_ms", "gbps", "max_concurrency", "step_ms", "requests_per_s", "max_requests_per_s"),
    *("peak_memory_bytes", "tpot_p99_ms", "ttft_p99_ms", "hours", "cost", "cost_per_million_tokens"),
)
_SERVING = ("ttft_p99_ms", "tpot_p99_ms", "requests_per_s", "max_requests_per_s", "cost_per_million_tokens")
_ALWAYS_COLUMNS = ("engine", "name", "model", "device", "gpus", "method", "objective", "batch", "seq")
USUAL_METRICS = (
    *(*TIMINGS, "generation_ms", *_SERVING, "gbps", "gflops", "mfu"),
    *("peak_memory_bytes", "host_memory_bytes", "max_concurrency", "hours", "cost"),
)
_TONES: dict[str, Tone] = {"overloaded": "bad", "error": "bad", "failed": "bad", "oom": "bad"}
_MOST_LABELS = 3


def write_results(results: Sequence[Result], format: Format, metrics: Sequence[str] = USUAL_METRICS) -> None:
    """CSV and JSON hold everything. Tables hold those of `metrics` that any result has."""
    if format.is_for_programs:
        write_rows([result.row() for result in results], format)
    else:
        write_view(results_view(results, metrics), format)


def results_view(
    results: Sequence[Result], metrics: Sequence[str] = USUAL_METRICS, *, in_full: bool = False, hint: str = ""
) -> list[Block]:
    """`in_full` gives every setting, and each row's own evidence. `hint` ends the notes."""
    results = list(map(comparable, results))
    shared, varying = split_fields(results)
    columns, by_engine = _without_engine_settings(results, varying)
    ranged = _ranged_metric(results)
    table = _table(results, columns, metrics, ranged)
    notes = [
        f"Row {n}: {result.message}" for n, result in enumerate(results, 1) if result.status in ("error", "failed")
    ]
    if any(map(_is_hypothetical, results)):
        notes.append("Figures in brackets are hypothetical: the case does not fit.")
    if legend := latency_legend(table.headings):
        notes.append(legend + (f" The {INTERVAL} is that of {heading(ranged)}." if ranged else ""))
    if in_full:
        notes.append(every_setting(shared))
    elif brief := in_brief(shared):
        notes.append(f"{'Assumes' if are_predicted(results) else 'With'} {brief}.")
    notes += by_engine
    if in_full:
        notes += [f"Evidence: {line}" for line in _by_case(results, columns, [[each.basis] for each in results])]
    elif basis := shared_basis(results):
        notes.append(f"Evidence: {basis}")
    return [sweep_headline(results, shared, columns), table, Notes([*notes, hint] if hint else notes)]


def results_headline(results: Sequence[Result]) -> Headline:
    shared, varying = split_fields(results)
    return sweep_headline(list(map(comparable, results)), shared, _without_engine_settings(results, varying)[0])


def latency_legend(headings: Sequence[str]) -> str:
    if heading("ttft_ms") not in headings:
        return ""
    later = ", and TPOT to each later one" if heading("tpot_ms") in headings else ""
    return f"TTFT is the time to the first token{later}."


def labelled_warnings(results: Sequence[Result], holder: str = "--format csv") -> list[str]:
    """Each once. One that holds for only some cases says which. Many that are alike become one, and name `holder`."""
    if len({result.warnings for result in results}) <= 1:
        return [warning for result in results[:1] for warning in result.warnings]
    columns, _ = _without_engine_settings(results, split_fields(results)[1])
    alike: dict[str, list[str]] = {}
    for line in _by_case(results, columns, [result.warnings for result in results]):
        alike.setdefault(re.sub(r"^\[.*?\] |[\d.,]+", "", line), []).append(line)
    lines = []
    for first, *rest in alike.values():
        if len(rest) > 1:
            lines.append(f"{first} {len(rest):,} more like it differ only in their figures; {holder} has them.")
        else:
            lines += [first, *rest]
    return lines


def _by_case(results: Sequence[Result], columns: Sequence[str], remarks: Sequence[Sequence[str]]) -> list[str]:
    """Each distinct one of the results' `remarks`, after the cases that it is about."""
    about: dict[str, list[Result]] = {}
    for result, own in zip(results, remarks, strict=True):
        for remark in filter(None, own):
            about.setdefault(remark, []).append(result)
    lines = []
    for remark, subjects in about.items():
        labels = "; ".join(case_label(result, columns) for result in subjects[:_MOST_LABELS])
        more = f" and {len(subjects) - _MOST_LABELS:,} more" if len(subjects) > _MOST_LABELS else ""
        lines.append(f"[{labels}{more}] {remark}" if len(subjects) < len(results) else remark)
    return lines


def _without_engine_settings(results: Sequence[Result], varying: list[str]) -> tuple[list[str], list[str]]:
    """Trainers differ in a dozen defaults. Those go in a line for each engine, and the other fields stay columns."""
    if "engine" not in varying or any(result.case.kind != "train" for result in results):
        return varying, []
    cases = [result.case.effective() for result in results]
    examples = {case["engine"]: case for case in cases}
    moved = [
        name
        for name in varying
        if name not in _ALWAYS_COLUMNS and all(case.get(name) == examples[case["engine"]].get(name) for case in cases)
    ]
    lines = [
        f"{engine} uses {in_words({name: case[name] for name in moved if name in case})}."
        for engine, case in examples.items()
    ]
    return [name for name in varying if name not in moved], lines if moved else []


def _ranged_metric(results: Sequence[Result]) -> str | None:
    """The first timing for which every answered prediction has an interval."""
    answered = [result for result in results if result.source == "predicted" and result.metrics]
    return next((name for name in TIMINGS if answered and all(result.interval(name) for result in answered)), None)


def _table(results: Sequence[Result], varying: Sequence[str], metrics: Sequence[str], ranged: str | None) -> Grid:
    rows = [_row(result, varying, metrics, ranged) for result in results]
    present = set(columns_of(rows))
    order = dict.fromkeys((*map(field_heading, varying), *map(heading, metrics), INTERVAL, "fits", "status"))
    dispensable = [name for name in map(heading, _DISPENSABLE) if name not in varying]
    return Grid(rows, [column for column in order if column in present], dispensable, _TONES)


def _row(result: Result, varying: Sequence[str], metrics: Sequence[str], ranged: str | None) -> Row:
    fields = result.case.effective()
    row: dict[str, Cell] = {field_heading(name): as_typed(fields[name]) for name in varying if name in fields}
    for metric in filter(result.metrics.__contains__, metrics):
        text = quantity(metric, result.metrics[metric])
        row[heading(metric)] = f"({text})" if _is_hypothetical(result) and "memory" not in metric else text
    if bounds := next(filter(None, map(result.interval, [ranged] if ranged else TIMINGS)), None):
        row[INTERVAL] = plus_minus(bounds)
    if result.fits is not None or (result.source == "predicted" and result.status == "ok"):
        row["fits"] = "overloaded" if result.fits and is_overloaded(result) else fit_word(result)
    if result.status != "ok" and not _is_hypothetical(result):
        row["status"] = result.status
    return row


def _is_hypothetical(result: Result) -> bool:
    return result.source == "predicted" and result.status == "oom"
