"""A plan: the winner or the verdict, the few choices worth having, how to confirm the winner, and what was assumed."""

import sys
from collections.abc import Iterator

from steptime.planning.plan import Detail, Plan
from steptime.prediction.basis import shared_basis
from steptime.reporting.local import local_table, local_verdicts
from steptime.reporting.plan_table import choice_table, few_choices
from steptime.reporting.plan_verdict import cheapest_verdicts, limits_in_words, nothing_will_do, setup_of
from steptime.reporting.results import latency_legend
from steptime.reporting.settings import every_setting, in_brief, in_words, split_fields, subject
from steptime.reporting.tables import Format, write_rows, write_view
from steptime.reporting.text import printable
from steptime.reporting.units import quantity
from steptime.reporting.view import Block, Commands, Grid, Headline, Notes
from steptime.spec.case import Generate, Serve, Train
from steptime.spec.engines import TRAIN_ENGINES
from steptime.spec.result import Result

# The notes of a local plan give these in words.
_LOCAL_SIZES = ("max_len", "ram_gb", "ubatch")


def write_plan(plan: Plan, format: Format, *, in_full: bool = False) -> None:
    """CSV and JSON hold the choices alone, and everything else goes to stderr."""
    if not format.is_for_programs:
        write_view(plan_view(plan, in_full=in_full, hint=_hint(plan, in_full=in_full)), format)
        return
    write_rows(plan.rows(), format)
    lines: list[str] = []
    for each in plan.workloads:
        headline = plan_headline(each)
        introduction = "" if _is_local(each) else "Confirm with: "
        lines += [headline.text, *headline.remarks, *(introduction + command for command in each.commands)]
    lines += (
        _assumptions(plan, in_full=True) if in_full else [*_notes(plan, in_full=True), *_evidence(plan, in_full=False)]
    )
    sys.stderr.write("".join(f"{printable(line)}\n" for line in lines))


def plan_view(plan: Plan, *, in_full: bool = False, hint: str = "") -> list[Block]:
    """`in_full` gives every setting and note, and each choice's own evidence. `hint` ends the notes."""
    view: list[Block] = []
    for each in plan.workloads:
        view += [plan_headline(each), local_table(each) if _is_local(each) else choice_table(each)]
        if each.best:
            view.append(Commands(_introduction(each.best, is_local=_is_local(each)), each.commands))
    legend = latency_legend([name for block in view if isinstance(block, Grid) for name in block.headings])
    return [*view, Notes([*_assumptions(plan, in_full=in_full), *filter(None, (legend, hint))])]


def plan_headline(plan: Plan) -> Headline:
    """For one workload. A cap on a search that found nothing is part of its verdict."""
    if not plan.best:
        return Headline(_labelled(plan, nothing_will_do(plan)), "bad", plan.caps)
    first, *rest = local_verdicts(plan.best) if _is_local(plan) else cheapest_verdicts(plan, plan.best)
    return Headline(_labelled(plan, first), "good", rest)


def plan_warnings(plan: Plan) -> list[str]:
    return list(dict.fromkeys(warning for each in plan.workloads if each.best for warning in each.best.warnings))


def _leader(plan: Plan) -> Result:
    """The winner, or failing that the nearest miss."""
    leader = plan.best or plan.closest
    assert leader is not None
    return leader


def _is_local(plan: Plan) -> bool:
    case = _leader(plan).case
    return isinstance(case, Generate) and case.reads_gguf


def _listed(plan: Plan) -> list[Result]:
    """The results that one workload's table shows."""
    return (plan.choices or [_leader(plan)]) if _is_local(plan) else few_choices(plan)


def _labelled(plan: Plan, sentence: str) -> str:
    return f"[{in_words(plan.workload)}] {sentence}" if plan.workload else sentence


def _introduction(best: Result, *, is_local: bool) -> str:
    if is_local:
        return "Start it with:"
    if isinstance(best.case, Serve):
        return f"Start it and confirm it; a request should take about {quantity('total_ms', best.metrics['total_ms'])}:"
    if best.step_ms and isinstance(best.case, Train) and TRAIN_ENGINES[best.case.engine].is_large_scale:
        return f"Its settings for {best.case.engine}; a step should take about {quantity('step_ms', best.step_ms)}:"
    if best.step_ms:
        return f"Confirm it; a step should take about {quantity('step_ms', best.step_ms)}:"
    total_ms = float(best.tags.get("batch_total_ms") or best.metrics["total_ms"])
    return f"Confirm it; a batch that starts together should take about {quantity('total_ms', total_ms)}:"


def _assumptions(plan: Plan, *, in_full: bool) -> list[str]:
    shared, _ = split_fields([result for each in plan.workloads for result in _listed(each)])
    chosen = ("nodes", "price", "replicas", *plan.searched)
    if in_full:
        settings = every_setting({name: value for name, value in shared.items() if name not in chosen})
    else:
        model = subject({"model": shared.get("model")})
        brief = in_brief(shared, (*chosen, *(_LOCAL_SIZES if _is_local(plan) else ())))
        settings = f"Assumes {', '.join(filter(None, (model, brief)))}."
    limits = [f"Searched within {limits_in_words(plan, plan.limits)}."] if plan.limits else []
    return [*limits, settings, *_notes(plan, in_full=in_full), *_evidence(plan, in_full=in_full)]


def _notes(plan: Plan, *, in_full: bool) -> list[str]:
    """One that holds for only some of the workloads says which."""
    notes = []
    for each in plan.workloads:
        for note in (*each.notes, *(each.caps if each.best else ())):
            is_shared = all(note in (*other.notes, *other.caps) for other in plan.workloads)
            if in_full or not isinstance(note, Detail):
                notes.append(note if is_shared else _labelled(each, note))
    return list(dict.fromkeys(notes))


def _evidence(plan: Plan, *, in_full: bool) -> Iterator[str]:
    if not in_full:
        if basis := shared_basis([_leader(each) for each in plan.workloads]):
            yield f"Evidence: {basis}"
        return
    setups: dict[str, list[str]] = {}
    for result in (result for each in plan.workloads for result in _listed(each)):
        setups.setdefault(result.basis, []).append(setup_of(result))
    for basis, named in setups.items():
        yield f"Evidence for {', '.join(dict.fromkeys(named))}: {basis}" if len(setups) > 1 else f"Evidence: {basis}"


def _hint(plan: Plan, *, in_full: bool) -> str:
    listed = [(result.case, result.cost) for each in plan.workloads for result in _listed(each)]
    hidden = sum((choice.case, choice.cost) not in listed for choice in plan.choices)
    hints = (
        "" if in_full else "--explain shows every assumption.",
        f"--format csv lists {hidden} more {'choice' if hidden == 1 else 'choices'}." if hidden else "",
    )
    return " ".join(filter(None, hints))
