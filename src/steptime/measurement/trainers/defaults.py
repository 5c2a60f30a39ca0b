"""Gives a case its engine's defaults before it runs, so that measuring and predicting describe the same step."""

from steptime.graph.engines import train_engine
from steptime.graph.setup import lacks_sdpa
from steptime.graph.workloads import grpo, preference
from steptime.spec.case import Train
from steptime.spec.device import Device, load_device
from steptime.spec.models.load import load_architecture

# Defaults ask only which formats a device has. One that the catalogue lacks is tried with all of them.
_HAS_EVERY_FORMAT = "h100-sxm"


def with_engine_defaults(case: Train, device: Device | None) -> Train:
    architecture, given = load_architecture(case.model), case.model_fields_set
    if lacks_sdpa(architecture):
        # Attention flash is measured through SDPA too.
        case = case.with_defaults(attention="eager")
    engine = train_engine(case.engine)
    case = case.with_defaults(**engine.defaults(case, architecture, device or load_device(_HAS_EVERY_FORMAT)))
    if case.objective == "sft":
        return case
    workload = grpo if case.objective == "grpo" else preference
    return case.replace(**workload.defaults(case, given))
