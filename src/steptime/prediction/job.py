"""Resolves a case's names and lowers it, ready to be priced under any profile."""

from typing import NamedTuple

from steptime.graph.engines import generate_engine, train_engine
from steptime.graph.graph import Graph, Launch, Memory, Stage
from steptime.graph.workloads.generate import lower_generate, replica_of
from steptime.graph.workloads.train.step import lower_train
from steptime.ops.catalogue import operators_for
from steptime.spec.architecture import Architecture
from steptime.spec.case import Case, Op, Train
from steptime.spec.device import Device, device_of, spread_over_nodes
from steptime.spec.dtypes import PRECISIONS
from steptime.spec.engines import GGUF_ENGINE
from steptime.spec.errors import SteptimeError
from steptime.spec.gguf_types import names_gguf_file
from steptime.spec.models.load import load_architecture


class Job(NamedTuple):
    #: With the defaults that depend on the device or the model filled in.
    case: Case
    device: Device
    architecture: Architecture | None
    graph: Graph


def prepare(case: Case, device: Device | None = None) -> Job:
    """Raises `SteptimeError` for a case that cannot be predicted. `device` saves looking up `case.device` again."""
    if case.kind == "kernel" or case.kind == "custom":
        raise SteptimeError(f"a {case.kind} case is tracked but cannot be predicted; use train, generate, serve or op")
    device = device.as_in(case) if device else device_of(case)
    case = spread_over_nodes(case, device)
    if device.type == "cpu" and "precision" not in case.model_fields_set:
        case = case.replace(precision="fp32")
    if case.kind == "op":
        return Job(case, device, None, _lower_op(case, device))
    if names_gguf_file(case.model) and not (case.kind == "generate" and case.reads_gguf):
        raise SteptimeError(f"a GGUF file is for engine {GGUF_ENGINE}; for {case.engine}, name the model or its config")
    architecture = load_architecture(case.model)
    if case.kind == "serve":
        from steptime.graph.workloads.serve import lower_serve
        from steptime.prediction.serve_load import longest_request

        return Job(case, device, architecture, lower_serve(case, architecture, device, longest_request(case)))
    if case.kind == "generate":
        replica = replica_of(case, architecture, device)
        if defaults := generate_engine(case.engine).defaults(case, replica):
            case = case.model_copy(update=defaults)
        return Job(case, device, architecture, lower_generate(case, replica))
    return _prepare_training(case, architecture, device)


def _prepare_training(case: Train, architecture: Architecture, device: Device) -> Job:
    given = case.model_fields_set
    if defaults := train_engine(case.engine).defaults(case, architecture, device):
        case = case.with_defaults(**defaults)
    if case.objective == "sft":
        return Job(case, device, architecture, lower_train(case, architecture, device))
    from steptime.graph.workloads import grpo, preference

    workload = grpo if case.objective == "grpo" else preference
    case = case.replace(**workload.defaults(case, given))
    return Job(case, device, architecture, workload.lower(case, architecture, device))


def _lower_op(case: Op, device: Device) -> Graph:
    device.peak_flops(PRECISIONS[case.precision].matmul)
    operators = operators_for(case)
    return Graph(
        stages=[Stage("operator", [Launch(op, case.op) for op in operators])],
        memory=Memory({"operands": max(op.bytes for op in operators)}, "while it runs"),
        model_flops=sum(op.flops for op in operators),
    )
