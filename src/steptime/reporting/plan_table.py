"""The table of a plan's choices."""

from collections.abc import Sequence

from steptime.planning.frontier import headroom
from steptime.planning.plan import Plan
from steptime.reporting.results import INTERVAL
from steptime.reporting.settings import split_fields
from steptime.reporting.units import field_heading, heading, plus_minus, quantity
from steptime.reporting.view import Grid, Row
from steptime.spec.case import LAYOUT_FIELDS, Serve, Train
from steptime.spec.result import Cell, Result

# People see a faster choice only if it saves this share of the time; CSV and JSON hold the whole frontier.
_WORTHWHILE_SAVING = 0.15
_MOST_ROWS = 7
_IMPLIED = ("nodes", "price", "sequence_parallel")
_HEADINGS = {"accumulation": "accum", "checkpointing": "ckpt", "quantization": "quant", "sharding": "shard"}
_HEADINGS |= {"tensor_parallel": "tp", "pipeline_parallel": "pp", "context_parallel": "cp", "expert_parallel": "ep"}
_HEADINGS |= {"data_parallel": "dp", "virtual_stages": "chunks"}
_FLEET_LATENCIES = ("ttft_ms", "ttft_p99_ms", "tpot_ms", "tpot_p99_ms")
_FREE, _CACHE_FREE = "memory free", "cache free"
_HOURLY, _BY_TOKENS = "$/hour", heading("cost_per_million_tokens")


def few_choices(plan: Plan) -> list[Result]:
    """The winner and the choices that are worth weighing against it, or else the nearest miss."""
    if plan.closest:
        return [plan.closest]
    few = plan.choices[:1]
    metric = "hours" if isinstance(few[0].case, Train) else "total_ms"
    for choice in plan.choices[1:]:
        if choice.metrics[metric] <= few[-1].metrics[metric] * (1 - _WORTHWHILE_SAVING):
            few.append(choice)
    named = [result for result in (plan.rival, plan.own_precision) if result]
    # Those that the verdict names and the fastest are the last to go. A rival need not be among the choices.
    rows: list[Result] = []
    for result in (few[0], few[-1], *named, *few):
        if not any(row.case == result.case and row.cost == result.cost for row in rows):
            rows.append(result)
    return [rows[0], *sorted(rows[1:_MOST_ROWS], key=lambda result: result.metrics["cost"])]


def choice_table(plan: Plan) -> Grid:
    results = few_choices(plan)
    dispensable = [_FREE, _CACHE_FREE, INTERVAL]
    if isinstance(results[0].case, Serve):
        setups = _fleet_cells(results, plan.searched)
        dispensable += [heading(name) for name in reversed(_FLEET_LATENCIES) if name not in plan.limits]
    else:
        setups = _setup_cells(results, plan.searched)
    rows = [
        {_HEADINGS.get(name, field_heading(name)): value for name, value in setup.items()} | _figures(result)
        for setup, result in zip(setups, results, strict=True)
    ]
    return Grid(rows, dispensable=dispensable)


def _setup_cells(results: Sequence[Result], searched: Sequence[str]) -> list[Row]:
    varying = [name for name in split_fields(results)[1] if name not in (*searched, *_IMPLIED)]
    # An axis that no choice uses needs no column.
    unused = [name for name in LAYOUT_FIELDS if all(getattr(result.case, name, 1) == 1 for result in results)]
    names = [name for name in (*searched, *varying) if name not in unused]
    rows: list[Row] = []
    for result in results:
        fields = result.case.effective()
        rows.append({name: _yes_or_no(fields.get(name)) for name in names} | {"replicas": result.tags.get("replicas")})
    return rows


def _yes_or_no(value: Cell) -> Cell:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return value


def _fleet_cells(results: Sequence[Result], searched: Sequence[str]) -> list[Row]:
    in_words = ("device", "gpus", "quantization", "replicas")
    varying = [name for name in split_fields(results)[1] if name in searched and not name.endswith("_parallel")]
    others = [name for name in (*varying, "max_batch") if name not in in_words and "prefill" not in name]
    rows: list[Row] = []
    for result in results:
        case = result.case
        assert isinstance(case, Serve)
        fleet = {"device": case.device, "replicas": _fleet(case), "quantization": case.quantization or "own"}
        rows.append(fleet | {name: getattr(case, name) for name in others})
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
    if result.fits is False:
        return {"memory needed": quantity("reserved_memory_bytes", result.metrics["reserved_memory_bytes"])}
    is_hourly = "total_gpus" in result.tags
    if isinstance(result.case, Train):
        headings, uncertain = {"hours": heading("hours"), "cost": "cost"}, "hours"
    else:
        latencies = _FLEET_LATENCIES if isinstance(result.case, Serve) else ("ttft_ms", "tpot_ms")
        headings = {name: heading(name) for name in latencies} | {"cost": _HOURLY if is_hourly else _BY_TOKENS}
        uncertain = "cost" if is_hourly and result.cost else "total_ms"
    if isinstance(result.case, Serve):
        headings["cost_per_million_tokens"] = _BY_TOKENS
    figures: dict[str, Cell] = {
        title: quantity(name, result.metrics[name]) for name, title in headings.items() if name in result.metrics
    }
    # A server takes all the memory as it starts, so a fleet's headroom is in its KV cache.
    free = _CACHE_FREE if is_hourly else _FREE
    return figures | {INTERVAL: plus_minus(result.interval(uncertain) or (1, 1)), free: f"{headroom(result):.0%}"}
