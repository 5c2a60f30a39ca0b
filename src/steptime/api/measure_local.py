"""Measures this machine for `steptime calibrate`."""

import time
from collections.abc import Callable
from contextlib import closing

import tomli_w

from steptime.measurement.environment import Hardware
from steptime.measurement.processes.messages import Request
from steptime.measurement.processes.torchrun import torchrun_place
from steptime.measurement.support import require_measure_extra
from steptime.measurement.timer import check_seconds
from steptime.prediction.profile import load_profile
from steptime.spec.device import Device, catalogue_devices, load_device, local_device_path
from steptime.spec.errors import SteptimeError
from steptime.spec.paths import PathLike
from steptime.spec.result import Result
from steptime.spec.whole_file import write_whole
from steptime.store import Store
from steptime.sweep.budget import run_within
from steptime.sweep.executor import LocalExecutor
from steptime.sweep.suite import load_suite
from steptime.sweep.sweep import Options, Sweep


def measure_local(
    budget_s: float,
    store: PathLike | None = None,
    progress: Callable[[str], object] = lambda line: None,
) -> list[Result]:
    """Describe the device at hand, so that it can be named `local`, and measure what `budget_s` allows of the
    calibration suite. The results are stored too.
    """
    deadline = time.monotonic() + budget_s
    require_measure_extra()
    check_seconds("budget", budget_s)
    if torchrun_place():
        raise SteptimeError("calibrate measures one machine; start it without torchrun")
    destination = Store(store)
    destination.check_writable()
    with closing(LocalExecutor()) as executor:
        hardware = executor.hardware
        progress(f"Measuring {hardware.name} for up to {budget_s:g} s.")
        _write_device(_catalogue_entry(hardware) or _measure_peaks(executor))
        sweep = Sweep(executor, destination, Options())
        cases = load_suite("calibration", {}, progress).cases_for(hardware, lambda note: None)
        results = run_within(sweep, sweep.plan(cases, load_profile(None)), deadline, progress)
    if not any(result.status == "ok" for result in results):
        fault = next((result.message for result in results if result.message), f"{budget_s:g} s is too short")
        raise SteptimeError(f"nothing was measured ({fault}); raise --budget, or calibrate --from a table")
    return results


def _catalogue_entry(hardware: Hardware) -> Device | None:
    if hardware.name not in catalogue_devices():
        return None
    device = load_device(hardware.name)
    return device.size_reporting(hardware.memory_bytes / 2**20) or device


def _measure_peaks(executor: LocalExecutor) -> Device:
    request = Request("steptime.measurement.peaks:measure_device", (executor.hardware,), timeout_s=300)
    ((_, reply),) = executor.run([request])
    if reply.status != "ok":
        raise SteptimeError(f"could not measure the peak rates of {executor.hardware.name}: {reply.value}")
    device: Device = reply.value
    return device


def _write_device(device: Device) -> None:
    path = local_device_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, tomli_w.dumps(device.model_dump(exclude_none=True)))
