"""What runs on a personal machine: a plan for llama.cpp, and the list of models that fit."""

import sys
from collections.abc import Iterator, Sequence

from rich.text import Text

from steptime.planning.local import is_offloaded
from steptime.planning.plan import Plan
from steptime.reporting.results import describe, split_fields
from steptime.reporting.tables import Format, Row, console, markdown_table, terminal_table, write_rows
from steptime.reporting.text import markdown_text, printable
from steptime.reporting.units import count, quantity
from steptime.spec.case import Generate
from steptime.spec.models.load import load_architecture
from steptime.spec.result import Result

_LIMIT_NAMES = {"cost": "budget", "ttft_ms": "TTFT limit", "tpot_ms": "TPOT limit"}
_IN_THE_TABLE = ("quantization", "gpu_layers", "cpu_experts", "kv_dtype", "price", "nodes")


def write_local_plan(plan: Plan, format: Format) -> None:
    """CSV and JSON hold the choices alone, and everything else goes to stderr."""
    notes = list(dict.fromkeys(note for each in plan.workloads for note in _notes(each)))
    if format in (Format.CSV, Format.JSON):
        write_rows([choice.row() for choice in plan.choices], format)
        lines = [line for each in plan.workloads for line in (*_verdicts(each), *each.commands)]
        sys.stderr.write("".join(f"{printable(line)}\n" for line in (*lines, *notes)))
    elif format is Format.MARKDOWN:
        parts = []
        for each in plan.workloads:
            parts += [*map(markdown_text, _verdicts(each)), *(f"    {printable(line)}" for line in each.commands)]
            parts += [markdown_table(rows, list(rows[0])).rstrip()] if (rows := _choice_rows(each)) else []
        sys.stdout.write("\n\n".join([*parts, "\n".join(f"- {markdown_text(note)}" for note in notes)]) + "\n")
    else:
        out = console()
        for each in plan.workloads:
            headline, *rest = map(printable, _verdicts(each))
            out.print(Text(headline, style="bold"), *map(Text, rest), sep="\n", end="\n\n")
            for command in each.commands:
                # A command must stay on one line to be copied.
                out.print(Text(f"  {printable(command)}"), soft_wrap=True, end="\n\n")
            if rows := _choice_rows(each):
                out.print(terminal_table(rows, list(rows[0])), "")
        out.print(Text("\n".join(map(printable, notes)), style="dim"))


def write_runnable_models(results: Sequence[Result], format: Format) -> None:
    if format in (Format.CSV, Format.JSON):
        write_rows([result.row() for result in results], format)
    elif results:
        write_rows([_model_row(result) for result in results], format)


def _case(result: Result) -> Generate:
    assert isinstance(result.case, Generate)
    return result.case


def _model_row(result: Result) -> Row:
    return {
        "name": _case(result).model,
        "params": count(result.metrics["params"]),
        "quant": _case(result).quantization,
        "on the CPU": _on_the_cpu(result),
        "tokens/s": _rate(result.tokens_per_s),
        "context": result.tags["longest_context"],
    }


def _choice_rows(plan: Plan) -> list[Row]:
    varying = [name for name in split_fields(plan.choices)[1] if name not in _IN_THE_TABLE] if plan.choices else []
    return [
        {
            **{name: result.case.effective().get(name) for name in varying},
            "quant": _case(result).quantization,
            "file": f"{result.metrics['file_bytes'] / 1e9:,.1f} GB",
            "cache": _case(result).kv_dtype or "f16",
            "on the CPU": _on_the_cpu(result),
            "ttft": quantity("ttft_ms", result.metrics["ttft_ms"]),
            "tokens/s": _rate(result.tokens_per_s),
            "context": result.tags["longest_context"],
            **({"$/M": quantity("cost", result.metrics["cost"])} if "cost" in result.metrics else {}),
        }
        for result in plan.choices
    ]


def _rate(tokens_per_s: object) -> str | None:
    return f"{tokens_per_s:,.{0 if tokens_per_s >= 10 else 1}f}" if isinstance(tokens_per_s, float) else None


def _on_the_cpu(result: Result) -> str | None:
    case = _case(result)
    if not is_offloaded(result):
        return None
    depth = load_architecture(case.model).depth
    whole = 0 if case.gpu_layers is None else min(depth + 1 - case.gpu_layers, depth)
    if whole > 0:
        return f"{whole} layers, all experts" if case.cpu_experts else f"{whole} layers"
    return f"experts of {case.cpu_experts}"


def _verdicts(plan: Plan) -> Iterator[str]:
    label = f"[{describe(plan.workload)}] " if plan.workload else ""
    if not (best := plan.best):
        yield label + _nothing_will_do(plan)
        return
    case = _case(best)
    speed = f"{quantity('ttft_ms', best.metrics['ttft_ms'])} to the first token"
    if interval := best.interval("tokens_per_s"):
        speed = f"{_rate(best.tokens_per_s)} tokens/s ({_rate(interval[0])} to {_rate(interval[1])})"
    yield f"{label}Run {case.quantization or 'it'} on {_machine(case)}, at {speed}."
    memory = f"It takes {quantity('reserved_memory_bytes', best.metrics['reserved_memory_bytes'])}"
    if is_offloaded(best):
        memory += f" of the GPU and {quantity('host_memory_bytes', best.metrics.get('host_memory_bytes', 0))} of RAM"
    slowest = _rate(best.tags["full_context_tokens_per_s"])
    yield f"{memory}. With all {case.longest_request:,} tokens of context in use, it makes {slowest} tokens/s."


def _machine(case: Generate) -> str:
    size = f" with {case.memory_gb:g} GB" if case.memory_gb else ""
    return f"{case.device}{size}" if case.gpus == 1 else f"{case.gpus} x {case.device}{size}"


def _nothing_will_do(plan: Plan) -> str:
    closest = plan.closest
    assert closest is not None
    setup = f"{_case(closest).quantization or 'the file'} on {_machine(_case(closest))}"
    if plan.binding == ("memory",):
        return f"Nothing fits in memory. The closest is {setup}: {closest.message}."
    limits = " and the ".join(f"{_LIMIT_NAMES[name]} of {quantity(name, plan.limits[name])}" for name in plan.binding)
    reached = " and ".join(quantity(name, closest.metrics[name]) for name in plan.binding)
    return f"Nothing meets the {limits}. The closest is {setup}, at {reached}."


def _notes(plan: Plan) -> Iterator[str]:
    shown = plan.best or plan.closest
    assert shown is not None
    case = _case(shown)
    requests = "one request" if case.batch == 1 else f"{case.batch} requests together"
    yield f"Times are for {requests}, with {case.prompt:,} tokens in and {case.new_tokens:,} out, on {case.backend}."
    yield from plan.notes
    yield f"Rests on: {shown.basis}"
