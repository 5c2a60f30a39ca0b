"""Plans a `generate` case at a rate as a fleet of servers, and words the answer as `generate` cases."""

from dataclasses import replace
from math import ceil, sqrt

from steptime.planning.plan import Plan
from steptime.planning.request import PlanRequest
from steptime.planning.serving.fleet import plan_fleet
from steptime.planning.space import axis, searched_fields
from steptime.prediction.predictor import predict_cases
from steptime.prediction.profile import Profile
from steptime.spec.case import Generate, Serve
from steptime.spec.models.load import load_architecture
from steptime.spec.result import Cell, Result

#: A generate case can describe only tensor parallelism.
_PLAIN_REPLICAS = {"data_parallel": 1, "prefill_replicas": 0}
# The count of running requests is roughly Poisson, so it is seldom this many deviations above its mean.
_DEVIATIONS = 3


def plan_at_rate(request: PlanRequest, start: Generate) -> Plan:
    fields = {name: value for name, value in request.fields.items() if name in Serve.model_fields and name != "kind"}
    fields |= _PLAIN_REPLICAS | {"rate": request.rate}
    if "batch" in request.fields:
        fields["max_batch"] = axis(Generate, request.fields, "batch", ())
    if "quantization" not in fields and load_architecture(start.model).quantization:
        fields["quantization"] = [None]
    plan = plan_fleet(replace(request, fields=fields, rate=None))
    shown = {id(result): result for result in (*plan.choices, plan.rival, plan.closest) if result}
    worded = {key: _as_generate(result, start, request.profile) for key, result in shown.items()}
    note = "Latencies are means, with queueing, and batch is about the most requests that a replica runs at once."
    return replace(
        plan,
        choices=[worded[id(choice)] for choice in plan.choices],
        rival=worded.get(id(plan.rival)),
        closest=worded.get(id(plan.closest)),
        own_precision=worded.get(id(plan.own_precision)),
        notes=(*plan.notes, f"{note} `plan serve` also takes limits on p99, and traces."),
        searched=searched_fields(request, ("gpus", "batch", "quantization")),
    )


def _as_generate(result: Result, start: Generate, profile: Profile) -> Result:
    served, metrics = result.case, result.metrics
    assert isinstance(served, Serve)
    assert served.rate
    shared = {name: value for name, value in served.given().items() if name in Generate.model_fields and name != "kind"}
    case = start.replace(**shared)
    if not result.fits:
        return replace(result, case=case)
    own_rate = served.rate / served.replicas
    running = own_rate * metrics["total_ms"] / 1e3
    batch = served.max_batch or min(
        ceil(running + _DEVIATIONS * sqrt(running)), max(int(metrics["max_concurrency"]), 1)
    )
    (together,) = predict_cases([case.replace(batch=batch)], profile)
    tags: dict[str, Cell] = {"rate": served.rate, "replicas": served.replicas}
    if together.ttft_ms:
        tags |= {"prefill_share": own_rate * together.ttft_ms / batch / 1e3, "batch_total_ms": together.total_ms}
    return replace(result, case=together.case, tags=result.tags | tags)
