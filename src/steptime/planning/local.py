"""Plans llama.cpp on a machine that one has: the most accurate file that runs well, and what to leave with the CPU."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from steptime.graph.engines.llama_cpp.commands import server_command
from steptime.graph.engines.llama_cpp.remedies import FILE_TYPE_LADDER
from steptime.graph.engines.llama_cpp.settings import USUAL_FILE_TYPE
from steptime.planning.limits import Limits, excess
from steptime.planning.offload import fits_with_room, least_offload, longest_context
from steptime.planning.plan import Plan
from steptime.planning.request import PlanRequest
from steptime.planning.space import MAX_SETUPS_PER_DEVICE, check_size
from steptime.prediction.job import prepare
from steptime.prediction.predictor import predict_jobs
from steptime.prediction.profile import Profile
from steptime.spec.architecture import Architecture
from steptime.spec.case import Generate
from steptime.spec.device import Device, device_of
from steptime.spec.errors import SteptimeError
from steptime.spec.fields import choices, expand
from steptime.spec.gguf_types import FILE_TYPES, TENSOR_TYPES, names_gguf_file
from steptime.spec.models.load import load_architecture
from steptime.spec.result import Result

USUAL_CONTEXT = 8192
USUAL_RAM_GB = 32
# Below q3_k_m, answers worsen quickly.
_POOR_FILE_TYPES = FILE_TYPE_LADDER[FILE_TYPE_LADDER.index("q3_k_m") + 1 :]
# Above q4_k_m, an offloaded model slows for little gain.
_LARGE_FILE_TYPES = FILE_TYPE_LADDER[: FILE_TYPE_LADDER.index(USUAL_FILE_TYPE)]
# Each file's offload is searched in turn, which costs as much as this many set-ups of other plans.
_SETUPS_PER_FILE = MAX_SETUPS_PER_DEVICE // 250
_SEARCHED = ("quantization", "kv_dtype", "gpu_layers", "cpu_experts")


def plan_local(request: PlanRequest) -> Plan:
    fields, prices = request.fields, request.prices.hourly
    if "device" not in fields and not prices:
        raise SteptimeError("this plans for a machine that you have; name it with --device (see `steptime devices`)")
    if "cost" in request.limits and not prices:
        raise SteptimeError("a budget needs a price; give --price, in dollars a GPU-hour")
    types = [str(name) for name in choices("quantization", fields["quantization"])] if "quantization" in fields else []
    devices = {} if "device" in fields else {"device": list(prices)}
    check_size(request, ("quantization",), {"steps of offloading": _SETUPS_PER_FILE, "quantization": len(types) or 8})
    rest = {name: value for name, value in fields.items() if name != "quantization"}
    starts = [case for case in expand(**rest | devices | {"kind": "generate"}) if isinstance(case, Generate)]
    results = [
        _with_cost(result, prices.get(str(start.device)))
        for start in starts
        for result in predict_jobs([prepare(case) for case in _setups(with_usual_sizes(start), types)], request.profile)
    ]
    notes = tuple(dict.fromkeys(note for start in starts for note in assumed_sizes(start)))
    plan = Plan([], request.limits, notes=notes, searched=_SEARCHED)
    fitting = [result for result in results if result.fits]
    if not fitting:
        return replace(plan, binding=("memory",), closest=min(results, key=_bits))
    if not (allowed := [result for result in fitting if excess(result, request.limits) <= 1]):
        closest = min(fitting, key=lambda result: excess(result, request.limits))
        binding = tuple(name for name, limit in request.limits.items() if closest.metrics.get(name, 0) > limit)
        return replace(plan, binding=binding, closest=closest)
    ranked = [_with_context(result, request.profile) for result in _ranked(allowed, request.limits)]
    best = ranked[0].case
    assert isinstance(best, Generate)
    command = shlex.join(server_command(best, load_architecture(best.model).depth))
    return replace(plan, choices=ranked, commands=(command,))


def best_setup(start: Generate, profile: Profile) -> Result | None:
    """What `plan_local` would choose with no limits, found without timing the others. None if nothing fits."""
    start = with_usual_sizes(start)
    model, device = load_architecture(start.model), device_of(start)
    gpu_bytes = start.gpus * device.memory_bytes
    all_bytes = max(gpu_bytes, device.nominal_gb * 2**30) + (start.ram_gb or 0) * 2**30
    types = _file_types(start, model, ())

    def first_choice(names: Iterable[str | None], is_wanted: Callable[[Result], bool]) -> Result | None:
        results = (predict_jobs([prepare(_setup(start, name, model, device))], profile)[0] for name in names)
        return next((result for result in results if result.fits and is_wanted(result)), None)

    def within(size: float, names: Sequence[str | None]) -> list[str | None]:
        """No file is much smaller than its commonest type makes it."""
        sizes = {name: model.params * TENSOR_TYPES[FILE_TYPES[name]].size for name in FILE_TYPE_LADDER}
        return [name for name in names if 0.95 * sizes.get(name or "", 0) <= size]

    good = [name for name in types if name not in _POOR_FILE_TYPES]
    usual = [name for name in types if name not in _LARGE_FILE_TYPES] or types
    best = first_choice(within(gpu_bytes, good), _is_all_on_gpu)
    best = best or first_choice(within(all_bytes, usual), lambda result: True)
    return best and _with_context(best, profile)


def with_usual_sizes(case: Generate) -> Generate:
    device, model = device_of(case), load_architecture(case.model)
    context = max(min(USUAL_CONTEXT, model.context or USUAL_CONTEXT), case.prompt + case.new_tokens)
    usual_ram_gb = None if device.memory_is_ram else USUAL_RAM_GB
    return case.replace(max_len=case.max_len or context, ram_gb=case.ram_gb or usual_ram_gb)


def assumed_sizes(case: Generate) -> Iterator[str]:
    if case.max_len is None:
        yield f"The context is {USUAL_CONTEXT:,} tokens, or the model's own if that is less; --max-len gives another."
    if case.ram_gb is None and not device_of(case).memory_is_ram:
        yield f"The host is taken to have {USUAL_RAM_GB} GB of RAM; --ram-gb and --ram-gbps describe yours."


def _file_types(case: Generate, model: Architecture, given: Sequence[str]) -> Sequence[str | None]:
    """From the most accurate. A file, or a model that was published in 4 bits, has only its own."""
    if given:
        return given
    is_settled = case.quantization or case.weights_bytes or "precision" in case.model_fields_set
    if is_settled or names_gguf_file(case.model) or model.quantization == "mxfp4":
        return [case.quantization]
    return FILE_TYPE_LADDER


def _setups(start: Generate, given_types: Sequence[str]) -> list[Generate]:
    model, device = load_architecture(start.model), device_of(start)
    return [_setup(start, name, model, device) for name in _file_types(start, model, given_types)]


def _setup(start: Generate, file_type: str | None, model: Architecture, device: Device) -> Generate:
    """With the least offloading. An 8-bit cache is used where it spares a whole kind of offloading."""
    case = start.replace(quantization=file_type)
    placed = least_offload(case, model, device)

    def sacrifices(one: Generate) -> tuple[bool, bool, bool]:
        """The worst first. Once layers move, it no longer matters whether experts do."""
        moves_layers = one.gpu_layers != case.gpu_layers
        moves_any = moves_layers or (one.cpu_experts or 0) != (case.cpu_experts or 0)
        return not fits_with_room(one, model, device), moves_layers, moves_any

    if start.kv_dtype or start.attention == "eager" or not any(sacrifices(placed)):
        return placed
    smaller = least_offload(case.replace(kv_dtype="q8_0", attention="flash"), model, device)
    return min(placed, smaller, key=sacrifices)


def _bits(result: Result) -> float:
    return 8 * result.metrics["file_bytes"] / result.metrics["params"]


def is_offloaded(result: Result) -> bool:
    case = result.case
    assert isinstance(case, Generate)
    all_layers = case.gpu_layers is None or case.gpu_layers > load_architecture(case.model).depth
    return bool(case.cpu_experts) or not all_layers


def _is_all_on_gpu(result: Result) -> bool:
    return result.case.effective()["backend"] != "cpu" and not is_offloaded(result)


def _ranked(results: list[Result], limits: Limits) -> list[Result]:
    """The winner, and then by accuracy those that no larger file beats on speed."""
    ordered = sorted(results, key=lambda result: (-_bits(result), result.metrics.get("cost", 0), result.total_ms))
    whole = (result for result in ordered if _is_all_on_gpu(result) and _file_type(result) not in _POOR_FILE_TYPES)
    usual = (result for result in ordered if _file_type(result) not in _LARGE_FILE_TYPES)
    # A limit on time already says how much speed is enough.
    best = ordered[0] if limits.keys() - {"cost"} else next(whole, None) or next(usual, ordered[-1])
    others: list[Result] = []
    for result in ordered:
        if result is not best and all(result.metrics["total_ms"] < other.metrics["total_ms"] for other in others):
            others.append(result)
    return [best, *others]


def _file_type(result: Result) -> object:
    return result.case.effective().get("quantization")


def _with_cost(result: Result, price: float | None) -> Result:
    """Dollars for a million new tokens."""
    if price is None:
        return result
    case = result.case
    assert isinstance(case, Generate)
    per_ms = price * case.gpus / 3.6e6 * 1e6 / (case.batch * case.new_tokens)
    costs = {f"cost{end}": per_ms * result.metrics[f"total_ms{end}"] for end in ("", "_low", "_high")}
    return replace(result, case=case.replace(price=price), metrics=result.metrics | costs)


def _with_context(result: Result, profile: Profile) -> Result:
    """With the longest context that the same set-up holds, and its speed once the planned one is full."""
    case = result.case
    assert isinstance(case, Generate)
    full = case.replace(prompt=max(case.longest_request - 2, 1), new_tokens=2, prefix_tokens=0)
    (at_the_end,) = predict_jobs([prepare(full)], profile)
    longest = longest_context(case, load_architecture(case.model), device_of(case))
    return replace(result, tags={"longest_context": longest, "full_context_tokens_per_s": at_the_end.tokens_per_s})
