"""Runs a step under Nsight Compute, and joins its counters to the profiler's labelled kernels.

The two tools cannot watch one process, so each gets its own run of the same seeded step.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from steptime.formats.launch import ProfiledLaunch
from steptime.formats.tools.ncu import read_launches
from steptime.measurement.trace.records import TracedKernel
from steptime.spec.case import Generate, Train
from steptime.spec.errors import SteptimeError

ClockControl = Literal["none", "base"]
_METRICS = ("gpu__time_duration.sum", "dram__bytes_read.sum", "dram__bytes_write.sum", "launch__registers_per_thread")


def find_ncu() -> str:
    if path := shutil.which("ncu"):
        return path
    raise SteptimeError("--ncu needs Nsight Compute's `ncu` on PATH; it comes with the CUDA toolkit")


def run_ncu(case: Train | Generate, layers: int | None, clock_control: ClockControl) -> list[ProfiledLaunch]:
    with tempfile.TemporaryDirectory(prefix="steptime-") as folder:
        log = Path(folder, "ncu.csv")
        command = [
            *(find_ncu(), "--csv", "--page", "raw", "--log-file", str(log), "--metrics", ",".join(_METRICS)),
            *("--clock-control", clock_control, "--profile-from-start", "off"),
            *(sys.executable, "-m", "steptime.measurement.trace.ncu_target"),
            json.dumps({"case": {"kind": case.kind, **case.given()}, "layers": layers}),
        ]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        said = log.read_text(errors="replace") if log.is_file() else ""
        if "ERR_NVGPUCTRPERM" in said + done.stdout + done.stderr:
            raise SteptimeError(
                "Nsight Compute may not read this GPU's counters (ERR_NVGPUCTRPERM); ask the machine's administrator "
                "to allow it, or trace without --ncu"
            )
        if done.returncode:
            errors = [line for line in (said + "\n" + done.stdout).splitlines() if line.startswith("==ERROR==")]
            cause = [*done.stderr.strip().splitlines()[-1:], *errors[:1]]
            raise SteptimeError(f"ncu ended with status {done.returncode}: {' '.join(cause) or 'it gave no reason'}")
        if '"Kernel Name"' not in said:
            raise SteptimeError("Nsight Compute saw no kernels; check that its version suits the driver")
        return read_launches(log)


def join_counters(
    kernels: Sequence[TracedKernel], counted: Sequence[ProfiledLaunch], clock_control: ClockControl
) -> list[TracedKernel]:
    """Kernels with ncu's time and DRAM bytes. The tools spell names differently, so launches pair up by geometry.

    Those of one grid and block size pair in the order of launch, and only if both tools saw equally many. The rest,
    and copies, which ncu does not see, keep the profiler's time.
    """
    ours: dict[object, list[int]] = defaultdict(list)
    theirs: dict[object, list[ProfiledLaunch]] = defaultdict(list)
    for index, kernel in sorted(enumerate(kernels), key=lambda item: item[1].launch.correlation or 0):
        ours[kernel.launch.grid_size, kernel.launch.block_size].append(index)
    for launch in counted:
        if launch.grid_size:
            theirs[launch.grid_size, launch.block_size].append(launch)
    joined = list(kernels)
    for geometry, launches in theirs.items():
        if len(launches) == len(ours[geometry]):
            for index, launch in zip(ours[geometry], launches, strict=True):
                merged = kernels[index].launch._replace(time_us=launch.time_us, dram_bytes=launch.dram_bytes)
                timer = "ncu" if clock_control == "base" else "ncu-unlocked"
                joined[index] = replace(kernels[index], launch=merged, timer=timer)
    return joined
