"""The shell commands that would check a plan's winner on real hardware."""

import shlex
from collections.abc import Mapping

from steptime.graph.engines import generate_engine, train_engine
from steptime.measurement.environment import Hardware
from steptime.measurement.support import refusals
from steptime.planning.plan import Detail
from steptime.reporting.settings import as_typed
from steptime.spec.case import Case, Generate, Train
from steptime.spec.device import device_of
from steptime.spec.errors import SteptimeError, flag
from steptime.spec.models.load import load_architecture
from steptime.spec.serve import Serve

# These size or label the job, and change nothing about a step.
_NOT_MEASURED = ("kind", "model", "name", "price", "tokens", "samples", "epochs")


def confirmation(case: Case) -> tuple[list[str], list[str]]:
    """Commands, and remarks on what they cannot show."""
    assert isinstance(case, Train | Generate)
    if isinstance(case, Generate) and case.is_server:
        return _for_server(case)
    if isinstance(case, Train):
        flags = train_engine(case.engine).launch_flags(case, load_architecture(case.model))
        if flags:
            return [shlex.join(flags)], []
    if reason := _refusal(case):
        return [], [f"`steptime measure` cannot confirm this: {reason}."]
    remarks = [f"Start the command on all {case.node_count} nodes with torchrun."] if case.node_count > 1 else []
    return [measure_line(case, _measured_fields(case))], remarks


def _for_server(case: Generate) -> tuple[list[str], list[str]]:
    unmeasured = Detail(f"`steptime measure` does not run {case.engine}, so its own benchmark is the real check.")
    commands: list[str] = []
    remarks: list[str] = [unmeasured]
    if words := generate_engine(case.engine).benchmark_command(case):
        commands.append(shlex.join(words))
    if not _refusal(stand_in := case.replace(engine="transformers")):
        commands.append(measure_line(stand_in, _measured_fields(stand_in)))
        remarks.append("The measure command runs the same batch on transformers, which is slower.")
    return commands, remarks


def _refusal(case: Train | Generate) -> str | None:
    """Why measuring would refuse `case` on the very hardware that it names."""
    device = device_of(case)
    kind = "cuda" if device.type == "gpu" else device.type
    hardware = Hardware(kind, str(case.device), device.name, case.gpus, device.memory_bytes, device.sms, "", {})
    try:
        return next(refusals(case, hardware), None)
    except SteptimeError as error:
        return str(error)


def _measured_fields(case: Train | Generate) -> dict[str, object]:
    given = {name for name, value in case.given().items() if value is not None and name not in _NOT_MEASURED}
    return {name: value for name, value in case.effective().items() if name in given}


def measure_line(case: Train | Generate | Serve, options: Mapping[str, object]) -> str:
    """The `steptime measure` command for the case's kind and model, with `options` as flags."""
    words = ["steptime", "measure", case.kind, f"./{case.model}" if case.model.startswith("-") else case.model]
    for name, value in options.items():
        words += [flag(name), as_typed(value)]
    return shlex.join(words)
