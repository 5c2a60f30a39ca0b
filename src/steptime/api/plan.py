"""Find the set-ups that are cheapest for their speed, within limits."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from steptime.api.confirm import confirmation
from steptime.api.confirm_serve import fleet_confirmation
from steptime.api.from_config import Config
from steptime.api.plan_config import config_fields, planned_apart
from steptime.planning.limits import Duration, limits_of, positive, sequences
from steptime.planning.plan import LIMITS_TAG, WINNER_TAG, Plan
from steptime.planning.planners import planner_for
from steptime.planning.prices import FLAG, NoPriceError, Prices, PriceSource, load_prices
from steptime.planning.request import PlanRequest, split_workloads
from steptime.prediction.profile import load_profile
from steptime.reporting.plan_verdict import limits_in_words
from steptime.spec.case import Case, Generate, Serve, Train
from steptime.spec.engines import GGUF_ENGINE
from steptime.spec.errors import SteptimeError
from steptime.spec.fields import choices, expand
from steptime.spec.paths import PathLike
from steptime.spec.validation import plan_commands


def plan(
    workload: Train | Generate | Serve | Config,
    *,
    deadline: Duration = None,
    budget: float | None = None,
    global_batch: int | float | str | None = None,
    rate: float | None = None,
    max_ttft: Duration = None,
    max_tpot: Duration = None,
    max_ttft_p99: Duration = None,
    max_tpot_p99: Duration = None,
    price: PriceSource = None,
    profile: PathLike | None = None,
    **fields: object,
) -> Plan:
    """Search the fields that `workload` leaves unset. Each of `fields` overrides it.

    A list for a choice, such as `gpus`, bounds the search. A list for a need, such as `prompt` or `model`, gives a plan
    for each value, in `Plan.workloads`. Training takes `deadline` and `global_batch`; generation takes `rate`,
    `max_ttft` and `max_tpot`; a server takes those two limits on means, and the same on the 99th percentile.
    """
    if isinstance(workload, Serve):
        # A server's rate is one of its fields.
        fields, rate = fields | {"rate": rate}, None
    latencies = {"max_ttft": max_ttft, "max_tpot": max_tpot, "max_ttft_p99": max_ttft_p99, "max_tpot_p99": max_tpot_p99}
    options = {"deadline": deadline, "global_batch": global_batch, "rate": rate, **latencies}
    given = {name: value for name, value in fields.items() if value is not None}
    needs = split_workloads(given, planned_apart(workload, given) if isinstance(workload, Config) else ())
    merged = _merged(workload, given)
    kind = "train" if isinstance(workload, Config) else workload.kind
    planner, *others = (planner_for(case) for case in _telling_cases(kind, merged))
    if any(other.is_local != planner.is_local for other in others):
        raise SteptimeError(f"engine {GGUF_ENGINE} and GGUF files are planned apart from the others; make two plans")
    if stray := [name for name, value in options.items() if value is not None and name not in planner.options]:
        commands = "`steptime plan serve`" if planner.is_local and stray[0] == "rate" else plan_commands(stray[0])
        raise SteptimeError(f"{stray[0]} does not apply to {planner.subject}; remove it, or see {commands}")
    devices = [str(device) for device in choices("device", merged["device"])] if "device" in merged else None
    price = workload.price if price is None and not isinstance(workload, Config) else price
    shared = PlanRequest(
        fields={},
        limits=limits_of(deadline, budget, **latencies),
        prices=Prices({}, FLAG) if planner.is_local and price is None else _prices(price, devices, kind),
        profile=load_profile(profile),
        global_batch=None if global_batch is None else sequences(global_batch),
        rate=None if rate is None else positive("rate", rate),
        workload_count=len(needs),
    )
    plans = []
    for need in needs:
        # A list of one keeps a comma in a value from starting a sweep.
        asked = given | {name: [value] for name, value in need.items()}
        own, notes = (
            config_fields(workload, asked, shared) if isinstance(workload, Config) else (_merged(workload, asked), [])
        )
        found = planner.search(replace(shared, fields=own))
        found = replace(found, notes=(*notes, *found.notes, *_price_notes(shared.prices, bool(devices))))
        plans.append(_finished(found, workload, need, confirms=not planner.is_local))
    return Plan.combine(plans)


def _prices(source: PriceSource, devices: Sequence[str] | None, kind: str) -> Prices:
    try:
        return load_prices(source, devices)
    except NoPriceError as error:
        if kind == "generate" and source is None:
            error.add_note(f"To plan for a machine of your own, which needs no price, give --engine {GGUF_ENGINE}.")
        raise


def _telling_cases(kind: str, fields: Mapping[str, object]) -> list[Case]:
    """Enough of each case to pick a planner by."""
    return expand(kind=kind, **{name: fields[name] for name in ("model", "engine") if name in fields})


def _finished(
    found: Plan, workload: Train | Generate | Serve | Config, need: Mapping[str, object], *, confirms: bool
) -> Plan:
    if isinstance(workload, Config):
        found = replace(found, choices=[workload.qualify(choice) for choice in found.choices])
    limits = {LIMITS_TAG: limits_in_words(found, found.limits)} if found.limits else {}
    for choice in found.choices:
        choice.tags = {**choice.tags, WINNER_TAG: choice is found.best, **limits}
    shown = found.best or found.closest
    assert shown is not None
    commands = list(found.commands)
    remarks: list[str] = []
    if found.best and confirms:
        commands, remarks = fleet_confirmation(shown) if isinstance(workload, Serve) else confirmation(shown.case)
    label = {name: getattr(shown.case, name) for name in need}
    return replace(found, notes=(*found.notes, *remarks), commands=tuple(commands), workload=label)


def _merged(workload: Train | Generate | Serve | Config, given: dict[str, object]) -> dict[str, object]:
    if isinstance(workload, Config):
        return workload.merged(**given)
    own = {name: [value] for name, value in workload.given().items() if value is not None and name != "price"}
    return {**own, **given}


def _price_notes(prices: Prices, devices_named: bool) -> list[str]:
    if prices.origin == FLAG:
        return []
    caveat = ", not quotes; give yours with --price" if prices.are_examples else ""
    return [
        f"Prices are from {prices.origin}{caveat}." + ("" if devices_named else " Devices with none were left out.")
    ]
