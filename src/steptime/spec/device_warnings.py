"""What an answer must say about the device that it is for."""

from collections.abc import Iterator

from steptime.spec.base_case import BaseCase
from steptime.spec.device import Device
from steptime.spec.device_names import VENDORS, normal_name
from steptime.spec.errors import either


def device_warnings(case: BaseCase, device: Device) -> Iterator[str]:
    """True under any engine."""
    if case.memory_gb is None and device.other_sizes:
        yield _assumed_size(case, device)
    if device.estimated:
        yield f"These figures of {device.name} are estimates, not from a datasheet: {', '.join(device.estimated)}."
    if device.caveat:
        yield device.caveat
    if device.type == "gpu" and device.vendor is None:
        meant = [known for known in VENDORS if device.generation.startswith(known)]
        hint = f" Did you mean {either(meant)}?" if meant else ""
        yield f"The generation {device.generation!r} is unknown, so {device.name} borrows generic constants.{hint}"
    if case.node_count > 1 and not device.data_centre:
        yield (
            f"This takes {case.node_count} machines to be joined by InfiniBand or RoCE, which those with {device.name}"
            " rarely are. Over ordinary Ethernet, communication is 15 to 150 times slower."
        )


def cuda_kernel_warnings(device: Device) -> Iterator[str]:
    """For an engine whose kernels are costed as CUDA's, which stand for those of AMD's Instinct cards too."""
    # A CPU has cost models of its own, and the generation "mps" is a Mac whose rates `calibrate` measured.
    if device.type != "cpu" and device.generation != "mps" and not device.runs_cuda_kernels:
        yield (
            f"Only a rough bound: this costs CUDA's kernels at the datasheet rates of {device.name}, which has no CUDA."
            " The software may run several times slower there, or not at all."
        )


def _assumed_size(case: BaseCase, device: Device) -> str:
    sizes = either(f"{size:g}" for size in device.sizes_gb)
    name = case.device or device.name
    if name != device.name and normal_name(name) in map(normal_name, device.driver_names):
        return f"{name!r} may have {sizes} GB; set memory_gb to say which. This answer is for {device.nominal_gb:g} GB."
    return f"This is {device.name} with {device.nominal_gb:g} GB; memory_gb chooses {sizes}."
