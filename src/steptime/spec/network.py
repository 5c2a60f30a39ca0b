"""The network between nodes, as it is usually built around each kind of GPU."""

from steptime.spec.device import Device

# One adapter for each GPU, as in NVIDIA's DGX systems and their HGX kin: HDR, then NDR InfiniBand.
_OLDER_GENERATIONS = ("pascal", "volta", "turing", "ampere", "cdna1", "cdna2")
_OLDER_GBIT, _NEWER_GBIT = 200, 400
# Servers of PCIe cards share one 200 Gbit/s adapter among four GPUs, and desktops one 10 Gbit/s Ethernet port.
_PCIE_SERVER_GBIT, _DESKTOP_GBIT = 50, 2.5
# Of the line rate, what NCCL reaches between two nodes.
_REACHED_SHARE = 0.8


def line_gbit(device: Device) -> float:
    """For each GPU, in one direction."""
    if device.network_gbit:
        return device.network_gbit
    if not device.data_centre:
        return _DESKTOP_GBIT
    if device.link in ("pcie", "bridge") and device.gpus_per_node > 1:
        return _PCIE_SERVER_GBIT
    return _OLDER_GBIT if device.generation in _OLDER_GENERATIONS else _NEWER_GBIT


def reached_gbps(device: Device) -> float:
    """In GB/s."""
    return _REACHED_SHARE * line_gbit(device) / 8
