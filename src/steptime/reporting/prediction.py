"""Predictions: the verdict first, then the figures, then what was assumed."""

from collections.abc import Iterator, Mapping, Sequence

from steptime.prediction.explain import Explanation
from steptime.prediction.memory import is_narrow_fit
from steptime.reporting.explanation import explanation_cells, memory_table, time_view
from steptime.reporting.figures import comparable, fit_word, is_overloaded, speed_of
from steptime.reporting.results import results_view
from steptime.reporting.settings import as_flags, every_setting, in_brief, subject
from steptime.reporting.tables import Format, write_rows, write_view
from steptime.reporting.units import quantity, ranged, size
from steptime.reporting.view import Block, Grid, Headline, Notes, Sentences
from steptime.spec.case import Serve
from steptime.spec.result import Cell, Result

Remedies = Sequence[tuple[Mapping[str, Cell], Result]]

#: An indented label qualifies the one above it.
FIGURE_LABELS = {
    "time_us": "Time",
    "step_ms": "Step time",
    "generation_ms": "  generating",
    "ttft_ms": "First token",
    "ttft_p50_ms": "  median",
    "ttft_p99_ms": "  99th percentile",
    "tpot_ms": "Each later token",
    "tpot_p50_ms": "  median",
    "tpot_p99_ms": "  99th percentile",
    "total_ms": "Total time",
    "total_p99_ms": "  99th percentile",
    "tokens_per_s": "Tokens/s",
    "requests_per_s": "Requests/s",
    "max_requests_per_s": "  at most",
    "cost_per_million_tokens": "A million tokens",
    "gbps": "GB/s",
    "gflops": "GFLOP/s",
    "mfu": "MFU",
    "hours": "Job time",
    "cost": "Cost",
    "kv_tokens": "KV cache tokens",
    "max_concurrency": "Requests that fit",
    "host_memory_bytes": "Host RAM",
    "loading_host_memory_bytes": "Host RAM to load",
}
NO_REMEDY = "No change that steptime tried makes it fit."
_INTERVAL = "90% interval"
_BARE_LOOP = "This is for a bare transformers loop. Name your tool with --engine."
_HINT = "--explain shows every assumption, and where the time goes."


def write_answers(
    results: Sequence[Result],
    format: Format,
    explanations: Sequence[Explanation],
    remedies: Remedies | None,
    *,
    breakdown: bool,
    other_engines: Sequence[Result] | None = None,
) -> None:
    """A lone answer in a terminal is laid out in full, and needs its explanation.

    `remedies` are for a lone answer, and None where none were sought. `other_engines` has the same job under other
    engines, and is None unless the engine was left unnamed.
    """
    if not format.is_for_programs:
        asides = _remedy_view(remedies) if len(results) == 1 and results[0].fits is False else []
        view = answers_view(results, format, explanations, asides + _engine_view(other_engines), breakdown=breakdown)
        write_view(view, format)
        return
    rows = [result.row() for result in results]
    for row, explanation in zip(rows, explanations, strict=False):
        row.update(explanation_cells(explanation))
    if remedies:
        changes = " or ".join(as_flags(change) for change, _ in remedies)
        rows[0]["message"] = f"{results[0].message}. It would fit with {changes}"
    write_rows(rows, format)


def answers_view(
    results: Sequence[Result],
    format: Format,
    explanations: Sequence[Explanation],
    asides: Sequence[Block],
    *,
    breakdown: bool,
) -> list[Block]:
    """`asides` come after the figures, or before them if the case does not fit, since they are then the way out."""
    hint = "" if breakdown else _HINT
    if format is Format.TABLE and len(results) == 1:
        headline, *tables, notes = prediction_view(results[0], explanations[0], in_full=breakdown, hint=hint)
        tables = [*asides, *tables] if results[0].fits is False else [*tables, *asides]
    else:
        headline, *tables, notes = results_view(results, in_full=breakdown, hint=hint)
        tables += asides
    for number, explanation in enumerate(explanations if breakdown else (), 1):
        tables += time_view(explanation, f"Time of row {number}") if len(results) > 1 else time_view(explanation)
    if breakdown and len(results) > 1:
        assumed = dict.fromkeys(line for explanation in explanations for line in explanation.assumptions)
        return [headline, *tables, notes, Notes(list(assumed), "Assumed for some or all rows:")]
    return [headline, *tables, notes]


def prediction_view(
    result: Result, explanation: Explanation | None = None, *, in_full: bool = False, hint: str = ""
) -> list[Block]:
    result, fields = comparable(result), result.case.effective()
    notes = []
    if in_full:
        notes += [every_setting(fields), *(explanation.assumptions if explanation else ())]
    elif brief := in_brief(fields):
        notes.append(f"Assumes {brief}.")
    notes += filter(None, (result.basis and f"Evidence: {result.basis}", hint))
    memory = [memory_table(explanation)] if explanation and (result.case.kind != "op" or not result.fits) else []
    verdict = verdict_of(result)
    remarks = [*verdict.remarks, *_where(result, explanation)]
    return [verdict._replace(remarks=remarks), _figures(result), *memory, Notes(notes)]


def verdict_of(result: Result) -> Headline:
    """Whether a prediction fits and keeps up, and how fast it is."""
    if result.fits is False:
        return Headline(f"Does not fit: {result.message}.", "bad")
    if is_overloaded(result):
        most = quantity("max_requests_per_s", result.metrics["max_requests_per_s"])
        return Headline(f"Overloaded: it fits, but serves at most {most} requests/s, so its queue grows.", "bad")
    speeds, totals = speed_of(result), list(_totals(result))
    if result.fits is None:
        return Headline(f"Fit undecided, as some settings are not modelled: {speeds}.", "doubtful", totals)
    if is_narrow_fit(result):
        return Headline(f"Barely fits: {speeds}.", "doubtful", totals)
    return Headline(f"{speeds}.") if result.case.kind == "op" else Headline(f"Fits: {speeds}.", "good", totals)


def _totals(result: Result) -> Iterator[str]:
    if result.cost is not None and "total_gpus" in result.tags:
        # One of a plan's fleets, which is priced by the hour.
        yield f"GPUs in all: {result.tags['total_gpus']}, for {quantity('cost', result.cost)} an hour."
    elif result.hours:
        cost = "" if result.cost is None else f" and costs {quantity('cost', result.cost)}"
        yield f"The job takes {quantity('hours', result.hours)}{cost}."
    elif result.cost_per_million_tokens is not None:
        yield f"A million new tokens cost {quantity('cost', result.cost_per_million_tokens)}."


def _where(result: Result, explanation: Explanation | None) -> Iterator[str]:
    """What runs where, and the memory that it takes."""
    what = subject(result.case.effective(), result.params)
    used_bytes, each = result.reserved_memory_bytes, " on each GPU" if result.case.gpus > 1 else ""
    if result.fits is False or result.case.kind == "op" or used_bytes is None:
        yield f"{what}."
    elif explanation:
        used = f"{size(used_bytes)} of {size(explanation.capacity_bytes)}"
        yield f"{what} takes {used}{each}, at its peak {explanation.moment}."
    else:
        yield f"{what} takes {size(used_bytes)}{each}."
    if isinstance(case := result.case, Serve) and case.total_gpus > case.gpus and "total_gpus" not in result.tags:
        yield f"The replicas have {case.total_gpus:,} GPUs in all."
    if (bounds := result.interval("reserved_memory_bytes")) and bounds[0] < bounds[1]:
        yield f"With what is not modelled, it takes {ranged('reserved_memory_bytes', bounds)}."


def _figures(result: Result) -> Grid:
    column = "if it fitted" if result.fits is False else "predicted"
    rows = [
        {
            "": f"{label} on each node" if metric == "host_memory_bytes" and result.case.node_count > 1 else label,
            column: quantity(metric, result.metrics[metric]),
            _INTERVAL: ranged(metric, bounds) if (bounds := result.interval(metric)) else "",
        }
        for metric, label in FIGURE_LABELS.items()
        if metric in result.metrics
    ]
    return Grid(rows, tones={_INTERVAL: "dim"})


def _remedy_view(remedies: Remedies | None) -> list[Block]:
    if remedies is None:
        return []
    return [remedy_table(remedies) if remedies else Sentences([NO_REMEDY])]


def remedy_table(remedies: Remedies) -> Grid:
    return Grid([{"It would fit with": as_flags(change), **_outcome(result)} for change, result in remedies])


def _engine_view(results: Sequence[Result] | None) -> list[Block]:
    if results is None:
        return []
    rows = [
        {
            "The same job with": f"--engine {result.case.effective()['engine']}",
            **_outcome(result),
            "fits": fit_word(result),
        }
        for result in results
    ]
    return [Sentences([_BARE_LOOP]), Grid(rows)]


def _outcome(result: Result) -> dict[str, Cell]:
    host_bytes = result.metrics.get("host_memory_bytes")
    return {
        "memory": size(result.metrics["reserved_memory_bytes"]),
        "host RAM": size(host_bytes) if host_bytes else None,
        "tokens/s": result.tokens_per_s,
        "": "overloaded" if is_overloaded(result) else None,
    }
