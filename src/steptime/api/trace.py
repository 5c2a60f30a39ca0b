"""Look inside one step: its kernels, what launched each, and how their times compare with the prediction."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from steptime.measurement.environment import Hardware, hardware_at_hand
from steptime.measurement.support import check_workload, require_measure_extra, settle
from steptime.measurement.trace.ncu import ClockControl, find_ncu
from steptime.measurement.trace.records import SHORT_ROLES, Trace
from steptime.measurement.trace.totals import RoleKey, role_stage, sum_trace
from steptime.prediction.explain import explain_job
from steptime.prediction.job import prepare
from steptime.prediction.profile import Profile, load_profile
from steptime.spec.case import Generate, Train
from steptime.spec.device import Device, load_device
from steptime.spec.dtypes import DTYPE_BYTES, PRECISIONS
from steptime.spec.errors import SteptimeError
from steptime.spec.models.load import load_architecture
from steptime.spec.paths import PathLike, user_path

#: A prefill and one decode step. Later steps launch the same kernels again.
TRACED_NEW_TOKENS = 2


def trace(
    case: Train | Generate,
    *,
    layers: int | None = None,
    ncu: bool = False,
    clock_control: ClockControl = "none",
    perfetto: PathLike | None = None,
    profile: PathLike | None = None,
) -> Trace:
    """Run one step with random weights on the device at hand, and label each kernel.

    `layers` builds only that many and scales the sums up. `ncu` adds DRAM bytes from Nsight Compute, and `perfetto`
    names a file for the timeline.
    """
    _check_options(case, layers, ncu, clock_control)
    timeline = _writable(user_path(perfetto)) if perfetto else None
    constants = load_profile(profile)
    require_measure_extra()
    # Kineto otherwise announces each start and stop on stderr.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    from steptime.measurement.trace.tracer import record_trace

    hardware = hardware_at_hand()
    case = settle(case.with_defaults(new_tokens=TRACED_NEW_TOKENS) if isinstance(case, Generate) else case, hardware)
    _check_room(case, hardware, layers)
    traced = record_trace(case, hardware, layers=layers, ncu=clock_control if ncu else None, perfetto=timeline)
    device, predicted, notes = None, {}, traced.notes
    try:
        device = hardware.device() if case.device == hardware.name else load_device(case.device)
        if device is None:
            raise SteptimeError(f"the peak rates of {hardware.name} are unknown until `steptime calibrate` has run")
        predicted = _predicted_us(case, device, constants)
    except SteptimeError as error:
        notes += (f"No prediction{'' if device else ' or roofline'}: {error}.",)
    return replace(traced, totals=sum_trace(traced.kernels, device, predicted), notes=notes)


def _check_options(case: object, layers: int | None, ncu: bool, clock_control: str) -> None:
    if not isinstance(case, Train | Generate):
        raise SteptimeError("only a train or generate case can be traced")
    if layers is not None and layers < 1:
        raise SteptimeError(f"--layers must be 1 or more, not {layers}")
    if clock_control not in ("none", "base"):
        raise SteptimeError(f"--clock-control is none or base, not {clock_control!r}")
    if clock_control != "none" and not ncu:
        raise SteptimeError("--clock-control is Nsight Compute's; add --ncu")
    if ncu:
        find_ncu()
    check_workload(case)


def _writable(path: Path) -> Path:
    """Checked before the run, so that a slow trace is not lost to a typing mistake."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise SteptimeError(f"cannot write {path}; give --perfetto a file in a folder that exists")
    return path


def _check_room(case: Train | Generate, hardware: Hardware, layers: int | None) -> None:
    """Refuses what cannot fit even before activations. On a CPU, the system would kill the process instead."""
    architecture = load_architecture(case.model)
    share = min((layers or architecture.depth) / architecture.depth, 1)
    inner, size = architecture.params - architecture.outer_params, DTYPE_BYTES[PRECISIONS[case.precision].weights]
    copies = 1
    if isinstance(case, Train):
        packed = "nf4" if case.method == "qlora" else None
        if case.method == "full" and case.phase != "forward":
            # Weights and gradients, and AdamW's two moments where the device holds them.
            has_moments = case.optimizer in ("adamw", "adamw-fused") and case.offload == "none"
            copies = 4 if case.phase == "step" and has_moments else 2
    else:
        packed = case.quantization
    needed = copies * (architecture.outer_params * size + share * inner * DTYPE_BYTES.get(packed or "", size))
    if needed > hardware.memory_bytes:
        raise SteptimeError(
            f"{case.model} needs over {needed / 2**30:,.0f} GiB, and {hardware.name} has "
            f"{hardware.memory_bytes / 2**30:,.0f}; trace fewer layers with --layers, or lower the precision"
        )


def _predicted_us(case: Train | Generate, device: Device, profile: Profile) -> dict[RoleKey, float]:
    times: dict[RoleKey, float] = defaultdict(float)
    for part in explain_job(prepare(case, device), profile).time:
        labelled = not case.compile or part.role == "optimizer" or part.group == "host"
        times[role_stage(part.stage), SHORT_ROLES.get(part.role, part.role) if labelled else None] += part.time_us
    return dict(times)
