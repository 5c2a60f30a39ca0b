"""What an answer must say about the device that it is for."""

from collections.abc import Iterator

from steptime.spec.base_case import BaseCase
from steptime.spec.device import Device
from steptime.spec.device_names import VENDORS, normal_name
from steptime.spec.errors import either
from steptime.spec.network import line_gbit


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
    if case.node_count > 1 and device.type == "gpu":
        yield _assumed_network(case, device)


def cuda_kernel_warnings(device: Device) -> Iterator[str]:
    """For an engine whose kernels are costed as CUDA's, which stand for those of AMD's Instinct cards too."""
    # A CPU has cost models of its own, and the generation "mps" is a Mac whose rates `calibrate` measured.
    if device.type != "cpu" and device.generation != "mps" and not device.runs_cuda_kernels:
        yield (
            f"Only a rough bound: this costs CUDA's kernels at the datasheet rates of {device.name}, which has no CUDA."
            " The software may run several times slower there, or not at all."
        )


def _assumed_network(case: BaseCase, device: Device) -> str:
    domain = device.nvlink_domain
    if domain and case.gpus <= domain:
        return f"The {case.node_count} nodes share one NVLink domain of {domain} GPUs (nvlink_domain)."
    within = f"NVLink joins {domain} GPUs (nvlink_domain). Beyond that, the" if domain else "The"
    network = f"{within} {case.node_count:,} nodes are joined at {line_gbit(device):g} Gbit/s for each GPU"
    if device.network_gbit:
        return f"{network} (network_gbit)."
    kind = "InfiniBand or RoCE" if device.data_centre else "ordinary Ethernet"
    return f"{network}: {kind}, unless this host was calibrated. Set network_gbit if yours differs."


def _assumed_size(case: BaseCase, device: Device) -> str:
    sizes = either(f"{size:g}" for size in device.sizes_gb)
    name = case.device or device.name
    if name != device.name and normal_name(name) in map(normal_name, device.driver_names):
        return f"{name!r} may have {sizes} GB; set memory_gb to say which. This answer is for {device.nominal_gb:g} GB."
    return f"This is {device.name} with {device.nominal_gb:g} GB; memory_gb chooses {sizes}."
