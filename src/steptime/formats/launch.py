"""One kernel launch, as a profiler recorded it."""

from typing import NamedTuple

from steptime.formats.importing import Importing, imported
from steptime.spec.result import Result


class ProfiledLaunch(NamedTuple):
    """What the profiler did not measure is None."""

    name: str
    time_us: float
    #: Threads in a block, and blocks in the grid.
    block_size: int | None = None
    grid_size: int | None = None
    #: For each thread.
    registers: int | None = None
    #: Read and written.
    dram_bytes: float | None = None
    #: As the driver names it.
    device: str | None = None
    #: Nsight Compute's text for the NVTX ranges that were open.
    nvtx: str | None = None
    #: In a PyTorch trace, this ties a kernel to the runtime call that launched it.
    correlation: int | None = None


def launch_result(launch: ProfiledLaunch, importing: Importing) -> Result:
    case = importing.case("kernel", {"name": launch.name, "device": launch.device})
    tags = {name: getattr(launch, name) for name in ("block_size", "grid_size", "registers", "dram_bytes", "nvtx")}
    return imported(case, {"time_us": launch.time_us}, tags)
