"""A plan: the winner or the verdict, the few choices worth having, how to confirm the winner, and what was assumed."""

import sys
from collections.abc import Iterator, Sequence

from rich.text import Text

from steptime.planning.frontier import headroom
from steptime.planning.limits import excess
from steptime.planning.plan import Plan
from steptime.reporting.local import write_local_plan
from steptime.reporting.results import describe, split_fields
from steptime.reporting.tables import Format, console, markdown_table, narrowed, shown, terminal_table, write_rows
from steptime.reporting.text import markdown_text, printable
from steptime.reporting.units import quantity
from steptime.spec.case import LAYOUT_FIELDS, Generate, Serve, Train
from steptime.spec.engines import TRAIN_ENGINES
from steptime.spec.result import Cell, Result

# People see a faster choice only if it saves this share of the time; CSV and JSON hold the whole frontier.
_WORTHWHILE_SAVING = 0.15
_MOST_ROWS = 7
_SAFER = 0.9
_IMPLIED = ("nodes", "price", "sequence_parallel")
_LIMIT_NAMES = {"hours": "deadline", "cost": "budget", "ttft_ms": "TTFT limit", "tpot_ms": "TPOT limit"}
_LIMIT_NAMES |= {"ttft_p99_ms": "p99 TTFT limit", "tpot_p99_ms": "p99 TPOT limit"}
_HEADINGS = {"hours": "time", "ttft_ms": "ttft", "tpot_ms": "tpot", "accumulation": "accum", "checkpointing": "ckpt"}
_HEADINGS |= {"tensor_parallel": "tp", "pipeline_parallel": "pp", "context_parallel": "cp", "expert_parallel": "ep"}
_HEADINGS |= {"virtual_stages": "chunks"}
_HEADINGS |= {"quantization": "quant", "sharding": "shard"}
_HEADINGS |= {"data_parallel": "dp", "ttft_p99_ms": "p99 ttft", "tpot_p99_ms": "p99 tpot"}
_FLEET_LATENCIES = ("ttft_ms", "ttft_p99_ms", "tpot_ms", "tpot_p99_ms")


def write_plan(plan: Plan, format: Format) -> None:
    """CSV and JSON hold the choices alone, and everything else goes to stderr."""
    first = plan.best or plan.closest
    if first and isinstance(first.case, Generate) and first.case.reads_gguf:
        write_local_plan(plan, format)
    elif format in (Format.CSV, Format.JSON):
        write_rows([choice.row() for choice in plan.choices], format)
        lines = []
        for each in plan.workloads:
            lines += [*_verdicts(each), *(f"Confirm with: {command}" for command in each.commands)]
        sys.stderr.write("".join(f"{printable(line)}\n" for line in (*lines, *_notes(plan))))
    elif format is Format.MARKDOWN:
        _write_markdown(plan)
    else:
        _write_terminal(plan)


def _write_markdown(plan: Plan) -> None:
    parts = []
    for each in plan.workloads:
        rows = _table(each)
        parts += [*map(markdown_text, _verdicts(each)), markdown_table(rows, list(rows[0])).rstrip()]
        if each.best and each.commands:
            parts += [_confirm(each.best), "\n".join(f"    {printable(command)}" for command in each.commands)]
    parts.append("\n".join(f"- {markdown_text(line)}" for line in _assumptions(plan)))
    sys.stdout.write("\n\n".join(parts) + "\n")


def _write_terminal(plan: Plan) -> None:
    out = console()
    for each in plan.workloads:
        headline, *doubts = map(printable, _verdicts(each))
        out.print(Text(headline, style="bold"), *map(Text, doubts), sep="\n", end="\n\n")
        rows = _table(each)
        out.print(terminal_table(rows, narrowed(rows, list(rows[0]), _dispensable(each), out.width)))
        out.print()
        if each.best and each.commands:
            # A command must stay on one line to be copied.
            lines = [_confirm(each.best), *map(printable, each.commands)]
            out.print(Text("\n  ".join(lines)), soft_wrap=True, end="\n\n")
    out.print(Text("\n".join(map(printable, _assumptions(plan))), style="dim"))


def _dispensable(plan: Plan) -> list[str]:
    if not isinstance(_few(plan)[0].case, Serve):
        return ["free"]
    return ["free", "90%", *(_HEADINGS[name] for name in reversed(_FLEET_LATENCIES) if name not in plan.limits)]


def _notes(plan: Plan) -> list[str]:
    """A cap on a search that found nothing is part of its verdict. Otherwise it is a note."""
    notes: list[str] = []
    for each in plan.workloads:
        notes += each.notes
        if each.best:
            notes += [cap if _holds_for_all(cap, plan) else _labelled(each, cap) for cap in each.caps]
    return list(dict.fromkeys(notes))


def _holds_for_all(cap: str, plan: Plan) -> bool:
    return all(cap in each.caps for each in plan.workloads)


def _assumptions(plan: Plan) -> list[str]:
    shown_results = [_few(each) for each in plan.workloads]
    shared, _ = split_fields([result for few in shown_results for result in few])
    left_out = ("kind", "nodes", "price", *plan.searched)
    settings = {name: value for name, value in shared.items() if name not in left_out and _is_on(value)}
    lines = [f"Assumes {describe(settings)}", *_notes(plan)]
    lines += dict.fromkeys(f"Rests on: {few[0].basis}" for few in shown_results if few[0].basis)
    if hidden := len(plan.choices) - sum(len(_few(each)) for each in plan.workloads if each.best):
        lines.append(f"--format csv lists {hidden} more on the frontier.")
    return lines


def _is_on(value: Cell) -> bool:
    return value not in (False, "none")


def _labelled(plan: Plan, sentence: str) -> str:
    return f"[{describe(plan.workload)}] {sentence}" if plan.workload else sentence


def _confirm(best: Result) -> str:
    if isinstance(best.case, Serve):
        return f"Start it and confirm it; a request should take about {quantity('total_ms', best.metrics['total_ms'])}:"
    if best.step_ms and isinstance(best.case, Train) and TRAIN_ENGINES[best.case.engine].is_large_scale:
        return f"Its settings for {best.case.engine}; a step should take about {quantity('step_ms', best.step_ms)}:"
    if best.step_ms:
        return f"Confirm it; a step should take about {quantity('step_ms', best.step_ms)}:"
    total_ms = float(best.tags.get("batch_total_ms") or best.metrics["total_ms"])
    return f"Confirm it; a batch that starts together should take about {quantity('total_ms', total_ms)}:"


def _few(plan: Plan) -> list[Result]:
    if plan.closest:
        return [plan.closest]
    few = plan.choices[:1]
    metric = "hours" if isinstance(few[0].case, Train) else "total_ms"
    for choice in plan.choices[1:]:
        is_faster = choice.metrics[metric] <= min(other.metrics[metric] for other in few) * (1 - _WORTHWHILE_SAVING)
        if is_faster or choice is plan.rival or choice is plan.own_precision:
            few.append(choice)
    return few if len(few) <= _MOST_ROWS else [*few[: _MOST_ROWS - 1], few[-1]]


def _table(plan: Plan) -> list[dict[str, Cell]]:
    results = _few(plan)
    if isinstance(results[0].case, Serve):
        return _fleet_table(results, plan.searched)
    varying = [name for name in split_fields(results)[1] if name not in (*plan.searched, *_IMPLIED)]
    # An axis that no choice uses needs no column.
    unused = [name for name in LAYOUT_FIELDS if all(getattr(result.case, name, 1) == 1 for result in results)]
    names = [name for name in (*plan.searched, *varying) if name not in unused]
    rows = []
    for result in results:
        fields = result.case.effective()
        row = {
            name: ("yes" if value else "no") if isinstance(value := fields.get(name), bool) else value for name in names
        }
        if "replicas" in result.tags:
            row["replicas"] = result.tags["replicas"]
        row |= _figures(result)
        rows.append({_HEADINGS.get(name, name): value for name, value in row.items()})
    return rows


def _fleet_table(results: Sequence[Result], searched: Sequence[str]) -> list[dict[str, Cell]]:
    in_words = ("device", "gpus", "quantization", "replicas")
    varying = [name for name in split_fields(results)[1] if name in searched and not name.endswith("_parallel")]
    capped = ["max_batch"] if any(getattr(result.case, "max_batch", None) for result in results) else []
    others = [name for name in dict.fromkeys(varying + capped) if name not in in_words and "prefill" not in name]
    rows = []
    for result in results:
        case = result.case
        assert isinstance(case, Serve)
        row: dict[str, Cell] = {
            "device": case.device,
            "replicas": _fleet(case),
            "quantization": case.quantization or "own",
        }
        row |= {name: getattr(case, name) for name in others} | _figures(result)
        rows.append({_HEADINGS.get(name, name): value for name, value in row.items()})
    return rows


def _fleet(case: Serve) -> str:
    """Such as `3 x dp8-ep8 + 2 x tp4`, where the second part only prefills."""

    def pool(prefix: str) -> str:
        axes = ("tensor_parallel", "data_parallel", "pipeline_parallel", "expert_parallel")
        sizes = {_HEADINGS[name]: getattr(case, prefix + name, 1) for name in axes}
        layout = "-".join(f"{name}{size}" for name, size in sizes.items() if size > 1)
        return f"{getattr(case, f'{prefix}replicas'):,} x {layout or 'tp1'}"

    return f"{pool('')} + {pool('prefill_')}" if case.prefill_replicas else pool("")


def _figures(result: Result) -> dict[str, Cell]:
    metrics = result.metrics
    timed = ("hours",) if isinstance(result.case, Train) else ("ttft_ms", "tpot_ms")
    figures: dict[str, Cell] = {name: quantity(name, metrics[name]) for name in (*timed, "cost") if name in metrics}
    if result.fits is False:
        return {"needs": quantity("reserved_memory_bytes", metrics["reserved_memory_bytes"])}
    if isinstance(result.case, Serve):
        figures = {name: quantity(name, metrics[name]) for name in _FLEET_LATENCIES if name in metrics}
        figures |= {"$/hour": quantity("cost", metrics["cost"]), "$/Mtok": _per_million(result)}
    uncertain = "cost" if "total_gpus" in result.tags and result.cost else "total_ms"
    low, high = result.interval("hours" if isinstance(result.case, Train) else uncertain) or (1, 1)
    return figures | {"90%": f"±{(high / low) ** 0.5 - 1:.0%}", "free": f"{headroom(result):.0%}"}


def _per_million(result: Result) -> str:
    return quantity("cost", result.metrics["cost_per_million_tokens"])


def _verdicts(plan: Plan) -> Iterator[str]:
    if not (best := plan.best):
        yield _labelled(plan, _nothing_will_do(plan))
        yield from plan.caps
        return
    per = " an hour" if "total_gpus" in best.tags else " a million tokens"
    times = f" in {_ranged(best, 'hours')}" if isinstance(best.case, Train) else per
    price = quantity("cost", best.case.price or 0)
    yield _labelled(plan, f"Cheapest: {_setup(best)}, for {_ranged(best, 'cost')}{times}, at {price} a GPU-hour.")
    if isinstance(best.case, Serve):
        yield f"That is {_per_million(best)} for a million new tokens."
    if own := plan.own_precision:
        yield f"At the checkpoint's own precision: {_setup(own)}, for {quantity('cost', own.metrics['cost'])} an hour."
    if host_bytes := best.metrics.get("host_memory_bytes"):
        yield f"Its offloading needs {quantity('host_memory_bytes', host_bytes)} of RAM on each node."
    if best.fits is None:
        yield "Whether it fits is undecided, since some of the config's settings are not modelled."
    if rival := plan.rival:
        took = f" in {quantity('hours', rival.metrics['hours'])}" if isinstance(rival.case, Train) else ""
        yield f"Too close to call: {_setup(rival)} would cost {quantity('cost', rival.metrics['cost'])}{took}."
        if (worst := rival.metrics["cost_high"]) < _SAFER * best.metrics["cost_high"]:
            yield f"That is the safer choice, since its interval ends at {quantity('cost', worst)}."
    if at_risk := [name for name, limit in plan.limits.items() if excess(best, {name: limit}, "_high") > 1]:
        safe = next((choice for choice in plan.choices if excess(choice, plan.limits, "_high") <= 1), None)
        advice = f"; {_setup(safe)} does not" if safe else ""
        yield f"At the slow end of its interval the cheapest breaks the {_limits(plan, at_risk)}{advice}."
    if isinstance(best.case, Generate | Serve) and best.case.quantization not in (None, "none"):
        yield f"Check the quality of {best.case.quantization} on your task; --quantization none rules it out."


def _nothing_will_do(plan: Plan) -> str:
    closest = plan.closest
    assert closest is not None
    if plan.binding == ("memory",):
        return f"Nothing fits in memory. The closest is {_setup(closest)}: {closest.message}."
    reached = " and ".join(quantity(name, closest.metrics[name]) for name in plan.limits if name in closest.metrics)
    return f"Nothing meets the {_limits(plan, plan.binding)}. The closest is {_setup(closest)}, at {reached}."


def _limits(plan: Plan, names: Sequence[str]) -> str:
    return " and the ".join(f"{_LIMIT_NAMES[name]} of {quantity(name, plan.limits[name])}" for name in names)


def _ranged(result: Result, metric: str) -> str:
    low, high = result.interval(metric) or (0, 0)
    value = quantity(metric, result.metrics[metric])
    return f"{value} ({quantity(metric, low)} to {quantity(metric, high)})" if low < high else value


def _setup(result: Result) -> str:
    case, replicas = result.case, result.tags.get("replicas", getattr(result.case, "replicas", None))
    words = f"{case.gpus} x {case.device}"
    if isinstance(case, Generate | Serve):
        words += f" in {case.quantization}" if case.quantization not in (None, "none") else ""
        words = f"{shown('replicas', replicas)} replicas of {words}" if replicas not in (None, 1) else words
    if isinstance(case, Serve) and case.prefill_replicas:
        words += f" and {case.prefill_replicas} of {case.prefill_gpus} GPUs that only prefill"
    return words
