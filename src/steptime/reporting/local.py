"""What runs on a personal machine: a plan for llama.cpp, and the list of models that fit."""

from collections.abc import Iterator, Sequence

from steptime.planning.local import is_offloaded
from steptime.planning.plan import Plan
from steptime.prediction.basis import shared_basis
from steptime.reporting.plan_verdict import setup_of
from steptime.reporting.settings import split_fields
from steptime.reporting.units import count, counted, heading, quantity
from steptime.reporting.view import Block, Grid, Headline, Notes
from steptime.spec.case import Generate
from steptime.spec.models.load import load_architecture
from steptime.spec.result import Cell, Result

_IN_THE_TABLE = ("quantization", "gpu_layers", "cpu_experts", "kv_dtype", "price", "nodes")
_CONTEXT, _ON_THE_CPU = "context tokens", "layers on CPU"


def local_verdicts(best: Result) -> Iterator[str]:
    """The first is the answer."""
    speed = f"{quantity('ttft_ms', best.metrics['ttft_ms'])} to the first token"
    if interval := best.interval("tokens_per_s"):
        speed = f"{_rate(best.tokens_per_s)} tokens/s ({_rate(interval[0])} to {_rate(interval[1])})"
    yield f"Run {setup_of(best)}, at {speed}."
    memory = f"It takes {quantity('reserved_memory_bytes', best.metrics['reserved_memory_bytes'])}"
    if is_offloaded(best):
        memory += f" of the GPU and {quantity('host_memory_bytes', best.metrics.get('host_memory_bytes', 0))} of RAM"
    slowest = _rate(best.tags["full_context_tokens_per_s"])
    yield f"{memory}, and makes {slowest} tokens/s with all {_case(best).longest_request:,} tokens of context in use."


def local_table(plan: Plan) -> Grid:
    varying = [name for name in split_fields(plan.choices)[1] if name not in _IN_THE_TABLE]
    rows = [
        {
            **{name: result.case.effective().get(name) for name in varying},
            "quant": _case(result).quantization,
            "file": f"{result.metrics['file_bytes'] / 1e9:,.1f} GB",
            "KV cache": _case(result).kv_dtype or "f16",
            _ON_THE_CPU: _on_the_cpu(result),
            heading("ttft_ms"): quantity("ttft_ms", result.metrics["ttft_ms"]),
            "tokens/s": _rate(result.tokens_per_s),
            _CONTEXT: _context(result),
            heading("cost_per_million_tokens"): None if result.cost is None else quantity("cost", result.cost),
            "": "best" if result is plan.best else None,
        }
        for result in plan.choices
    ]
    return Grid(rows)


def runnable_view(results: Sequence[Result], notes: Sequence[str] = ()) -> list[Block]:
    """`results` are not empty, and have the largest model first."""

    def named(result: Result) -> str:
        return f"{_case(result).model} in {_case(result).quantization}, at {_rate(result.tokens_per_s)} tokens/s"

    largest = results[0]
    remarks = [f"The largest is {named(largest)}{', partly on the CPU' if is_offloaded(largest) else ''}."]
    if is_offloaded(largest) and (whole := next((result for result in results if not is_offloaded(result)), None)):
        remarks.append(f"The largest that is all on the GPU is {named(whole)}.")
    headline = Headline(
        f"llama.cpp can run {counted(len(results), 'model')} on {largest.case.device}.", "good", remarks
    )
    rows = [
        {
            "name": _case(result).model,
            "params": count(result.metrics["params"]),
            "quant": _case(result).quantization,
            _ON_THE_CPU: _on_the_cpu(result),
            "tokens/s": _rate(result.tokens_per_s),
            _CONTEXT: _context(result),
        }
        for result in results
    ]
    return [headline, Grid(rows), Notes([*notes, f"Evidence: {shared_basis(results)}"])]


def named_model_notes(names: Sequence[str], results: Sequence[Result]) -> Iterator[str]:
    """What the list does not show of the models that were asked for by name."""
    lengths = {_case(result).model: _case(result).longest_request for result in results}
    for name in names:
        if name not in lengths:
            yield f"{name} does not fit, even partly on the CPU."
        elif (context := load_architecture(name).context) and lengths[name] > context:
            yield f"{lengths[name]:,} tokens is past {name}'s context of {context:,}."


def _case(result: Result) -> Generate:
    assert isinstance(result.case, Generate)
    return result.case


def _context(result: Result) -> str:
    return f"{result.tags['longest_context']:,}"


def _rate(tokens_per_s: Cell) -> str | None:
    return f"{tokens_per_s:,.{0 if tokens_per_s >= 10 else 1}f}" if isinstance(tokens_per_s, float) else None


def _on_the_cpu(result: Result) -> str | None:
    case = _case(result)
    if not is_offloaded(result):
        return None
    depth = load_architecture(case.model).depth
    whole = 0 if case.gpu_layers is None else min(depth + 1 - case.gpu_layers, depth)
    if whole > 0:
        return f"{whole} + experts" if case.cpu_experts else str(whole)
    return f"experts of {case.cpu_experts}"
