"""The commands that start a planned fleet's servers, and the load test that would confirm the plan."""

import shlex

from steptime.api.confirm import measure_line
from steptime.graph.engines import server_engine
from steptime.prediction.serve_load import longest_request
from steptime.spec.models.load import load_architecture
from steptime.spec.result import Result
from steptime.spec.serve import Serve

_LOCAL_URL = "http://localhost:8000"
_PREFILL_SIZES = ("gpus", "tensor_parallel", "data_parallel", "expert_parallel")


def fleet_confirmation(best: Result) -> tuple[list[str], list[str]]:
    """Commands, and remarks on what they leave to be done."""
    case = best.case
    assert isinstance(case, Serve)
    servers, remarks = [_with_max_len(case, best)], []
    if case.prefill_replicas:
        sizes = {name: getattr(case, f"prefill_{name}") for name in _PREFILL_SIZES}
        servers.append(servers[0].replace(**sizes, pipeline_parallel=1, nodes=None))
        remarks.append(
            f"Start {case.replicas} of the first server to decode and {case.prefill_replicas} of the second to prefill,"
            " each with its engine's settings for KV transfer, and measure through their router."
        )
    elif case.replicas > 1:
        remarks.append(f"Start {case.replicas} such servers, and measure through a balancer that takes them in turn.")
    if case.node_count > 1:
        remarks.append(
            f"A server spans {case.node_count} nodes, so it also needs its engine's settings for joining them."
        )
    if case.speculative_tokens:
        remarks.append("The launch line lacks the settings of your draft model.")
    launches = [shlex.join(server_engine(case.engine).launch_command(server)) for server in servers]
    return [*launches, measure_line(case, {"url": _LOCAL_URL, **_measured_fields(case)})], remarks


def _with_max_len(case: Serve, best: Result) -> Serve:
    """A server refuses to start unless its cache holds its longest request, by default the model's whole context."""
    context, held = load_architecture(case.model).context, int(best.metrics["kv_tokens"])
    if case.max_len or not context or 2 * context <= held:
        return case
    return case.replace(max_len=max(min(held // 2 // 1024 * 1024, context), longest_request(case)))


def _measured_fields(case: Serve) -> dict[str, object]:
    given = {name: value for name, value in case.given().items() if name not in ("kind", "model", "name")}
    return {name: value for name, value in given.items() if value not in (None, Serve.model_fields[name].default)}
