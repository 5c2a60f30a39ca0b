"""Collectives: latency by hops, plus bytes over the slowest link, under the faster of NCCL's protocols."""

from typing import ClassVar, NamedTuple

import numpy as np

from steptime.prediction.cost.columns import EXPOSED_BY, CollectiveColumns
from steptime.prediction.cost.common import Array, Cost, Timer
from steptime.spec.constant import Constant, Constants
from steptime.spec.device import Device
from steptime.spec.network import reached_gbps

_READS = (
    Constant("collective_floor_us", "us", 5.5, 0.3, "device", "The shortest NCCL kernel."),
    Constant("collective_hop_us", "us", 1.0, 0.4, "device", "One step of a ring, for small messages."),
    Constant("collective_channels_us", "us", 1.5, 0.6, "device", "Extra latency once all channels take part."),
    Constant("collective_bulk_us", "us", 7.5, 0.4, "device", "Extra latency of the large-message protocol."),
    Constant("collective_small_share", "share", 0.4, 0.3, "device", "Small-message bandwidth against large.", 1),
    Constant("collective_ring_gain", "speedup", 1.12, 0.15, "device", "Its gain each time the ring doubles."),
    Constant("collective_ramp_mb", "MB", 1.4, 0.8, "device", "The chunk that fills NVLink's pipeline."),
    Constant("nvlink_pair_efficiency", "of peak", 0.6, 0.15, "device", "Of the link rate, between two GPUs.", 1),
    Constant("nvlink_efficiency", "of peak", 0.78, 0.12, "device", "Of the link rate, among eight GPUs.", 1),
    Constant("all_reduce_gain", "speedup", 1.17, 0.08, "device", "All-reduce's NVLink rate against all-gather's."),
    Constant("switch_gain", "speedup", 1.1, 0.15, "device", "Its further gain on eight GPUs, if the switch sums."),
    Constant("switch_ramp_ratio", "ratio", 2.5, 0.5, "device", "How much more slowly that pipeline fills."),
    Constant("custom_floor_us", "us", 4.8, 0.4, "host", "The shortest one-shot all-reduce of a server."),
    Constant("custom_efficiency", "of peak", 0.58, 0.25, "host", "Its share of the link rate.", 1),
    Constant("link_speed", "speedup", 1, 0.2, "host", "This host's NVLink or fabric against a healthy one.", 1.25),
    Constant("pcie_pair_efficiency", "of peak", 0.4, 0.55, "host", "Of the PCIe rate, between two GPUs.", 1),
    Constant("pcie_quad_speed", "speedup", 0.65, 0.5, "host", "PCIe bandwidth among four GPUs against two.", 1.5),
    Constant("pcie_octet_speed", "speedup", 0.7, 0.5, "host", "PCIe bandwidth among eight GPUs against four.", 1),
    Constant("pcie_hop_us", "us", 3, 0.9, "host", "What each step over PCIe adds to the large-message protocol."),
    # Its prior follows the device: see `spec/network.py`.
    Constant("network_gbps", "GB/s", 20, 0.7, "host", "Between nodes, for each GPU, in one direction."),
    Constant("network_hop_us", "us", 10, 0.6, "host", "One step of a tree across nodes."),
    Constant("network_scale_loss", "share", 0.04, 0.8, "engine", "Of that rate, lost at each doubling of nodes.", 0.5),
    Constant("all_to_all_efficiency", "speedup", 0.7, 0.3, "engine", "All-to-all's rate against all-gather's.", 1.2),
    Constant("tp_exposed_share", "share", 0.5, 0.4, "engine", "Of tensor parallelism's overlapped transfers.", 1),
    Constant("cp_exposed_share", "share", 0.5, 0.5, "engine", "Of the keys' ring under context parallelism.", 1),
    Constant("pp_exposed_share", "share", 0.3, 0.6, "engine", "Of an interleaved pipeline's sends.", 1),
)
# vLLM's custom all-reduce leaves larger buffers to NCCL, and so it does more than two GPUs on PCIe.
_CUSTOM_LIMIT_BYTES = 8 * 2**20
_ALL_CHANNELS_BYTES = 2**14
_LONGEST_RING = 8
# The low-latency protocol sends a flag with every word, which halves the payload.
_PCIE_SMALL_SHARE = 0.55


class _Network(NamedTuple):
    """The part of each collective that crosses between nodes."""

    #: That one GPU sends.
    bytes: Array
    hops: Array
    #: Of the number of nodes, from two.
    doublings: Array


class CollectiveCost:
    reads: ClassVar[tuple[Constant, ...]] = _READS

    def __init__(self, table: Array, device: Device, timer: Timer) -> None:
        self.device, columns = device, CollectiveColumns(*table)
        size, gpus, nodes, fanout = columns.bytes, columns.gpus, columns.nodes, columns.fanout
        self.reduces, self.exchanges = columns.is_all_reduce, columns.is_all_to_all
        self.exposure = columns.exposed_by_code.astype(np.intp)
        if device.nvlink_domain:
            # Nodes that share an NVLink domain, such as a GB200 rack, act as one. Only what leaves it uses the network.
            domain_nodes = max(device.nvlink_domain // device.gpus_per_node, 1)
            nodes = np.minimum(nodes, np.ceil(columns.spanned_nodes / domain_nodes))
        self.local = np.maximum(gpus / nodes, 1)
        passes, doublings = 1 + self.reduces, np.log2(self.local)
        self.active = gpus > 1
        bus_bytes = np.where(columns.is_send, size, size * passes * _share_sent(gpus, fanout))
        ring_hops = self.local - 1
        if device.nvlink_domain:
            # Past a ring of eight, NCCL joins rings by a tree, whose depth grows with each doubling.
            ring = np.minimum(self.local, _LONGEST_RING)
            ring_hops = ring - 1 + np.log2(self.local / ring)
        self.hops = np.where(self.exchanges, 1, passes * ring_hops)
        self.channels = np.minimum(size / _ALL_CHANNELS_BYTES, 1)
        self.network = _over_network(columns, nodes, self.local) if nodes.max() > 1 else None
        self.link_bytes = bus_bytes * (self.local > 1)
        self.on_pcie = (self.local > 2) if device.link == "bridge" else np.full(len(size), device.link == "pcie")
        self.pcie_gbps = device.host_link_gbps if device.link == "bridge" else device.link_gbps
        # How far the group has grown from two GPUs to four, and from four to eight.
        self.quad, self.octet = (np.minimum(np.maximum(doublings - step, 0), 1) for step in (1, 2))
        self.custom = (columns.is_custom * self.reduces > 0) & (nodes == 1) & ~(self.on_pcie & (gpus > 2))
        self.custom &= size < _CUSTOM_LIMIT_BYTES
        self.any_custom = bool(self.custom.any())
        # A switch that sums halves an all-reduce's traffic, so only one pass is certain to cross the link.
        self.least_us = np.where(self.exposure, 0, self.link_bytes / passes / (device.link_gbps * 1e3))

    def cost(self, c: Constants) -> Cost:
        rate = self._bytes_per_us(c)
        wire = self.link_bytes / rate
        ramp = self._ramp_us(c, rate)
        small_share = np.where(self.on_pcie, _PCIE_SMALL_SHARE, c["collective_small_share"])
        small = wire / np.minimum(small_share * c["collective_ring_gain"] ** (self.quad + self.octet), 0.8)
        link = np.minimum(small, c["collective_bulk_us"] + wire + ramp)
        latency = c["collective_floor_us"] + self.hops * c["collective_hop_us"]
        latency += self.channels * c["collective_channels_us"]
        if self.network:
            link = np.maximum(link, self._network_us(c, self.network))
            latency += self.network.hops * c["network_hop_us"]
        link /= np.where(self.exchanges, c["all_to_all_efficiency"], 1)
        time = latency + link
        if self.any_custom:
            custom_rate = np.where(self.on_pcie, rate, self.device.link_gbps * 1e3 * c["custom_efficiency"])
            custom = c["custom_floor_us"] + self.link_bytes / custom_rate
            time = np.where(self.custom, np.minimum(time, custom), time)
        exposed = np.array([c[name] if name else 1 for name in EXPOSED_BY])[self.exposure]
        return Cost(time * self.active * exposed, {"latency": latency, "link": link})

    def _network_us(self, c: Constants, network: _Network) -> Array:
        """More nodes cross more switches, where flows collide, and all wait for the slowest."""
        gbps = reached_gbps(self.device) if self.device.network_gbit else c["network_gbps"]
        time: Array = network.bytes / (gbps * 1e3 * (1 - c["network_scale_loss"]) ** network.doublings)
        return time

    def _ramp_us(self, c: Constants, bytes_per_us: Array) -> Array:
        """The time that the large-message protocol takes to fill its pipeline.

        Over PCIe each step waits for a chunk to cross the host. Two GPUs on a bridge have no pipeline to fill: in
        Vidur's timings of the H100 NVL, a pair takes 15 us beyond its bytes at every size, and four GPUs 52 us.
        """
        if self.device.link in ("pcie", "bridge"):
            return np.where(self.on_pcie, self.hops * c["pcie_hop_us"], 0)
        ramp: Array = np.sqrt(self.link_bytes * (c["collective_ramp_mb"] * 1e6)) / bytes_per_us
        ramp *= c["switch_ramp_ratio"] ** (self.reduces * self.octet)
        return ramp

    def _bytes_per_us(self, c: Constants) -> Array:
        if self.device.link == "pcie":
            return self._pcie_bytes_per_us(c)
        crowd = 0.7 * self.quad + 0.3 * self.octet
        share = c["nvlink_pair_efficiency"] ** (1 - crowd) * c["nvlink_efficiency"] ** crowd
        share *= (c["all_reduce_gain"] * c["switch_gain"] ** self.octet) ** self.reduces
        nvlink: Array = share * (c["link_speed"] * self.device.link_gbps * 1e3)
        if self.device.link == "bridge":
            # A ring over bridged pairs crosses PCIe only at every other step.
            return np.where(self.on_pcie, 2 * self._pcie_bytes_per_us(c), nvlink)
        return nvlink

    def _pcie_bytes_per_us(self, c: Constants) -> Array:
        pair = c["pcie_pair_efficiency"] * self.pcie_gbps * 1e3
        rate: Array = pair * c["pcie_quad_speed"] ** self.quad * c["pcie_octet_speed"] ** self.octet
        return rate


def _over_network(columns: CollectiveColumns, nodes: Array, local_gpus: Array) -> _Network:
    size, passes = columns.bytes, 1 + columns.is_all_reduce
    # Each GPU of a node sends its own share through its own adapter.
    sent = size * passes * np.where(columns.is_all_reduce, 1 - 1 / nodes, 1 - 1 / columns.gpus) / local_gpus
    # Nothing is shared when each GPU has bytes of its own for the others.
    sent = np.where(columns.is_all_to_all, size * _share_sent(nodes, columns.fanout), sent)
    return _Network(
        bytes=np.where(columns.is_send, size, sent) * (nodes > 1),
        hops=passes * np.log2(nodes),
        doublings=np.maximum(np.log2(nodes) - 1, 0),
    )


def _share_sent(places: Array, fanout: Array) -> Array:
    """Of a buffer that is spread evenly over `places`, the share that leaves this one.

    A token's `fanout` rows reach each other place with chance 1 - (1 - 1 / places) ** fanout, and travel there as one.
    """
    share: Array = (places - 1) * (1 - (1 - 1 / places) ** fanout) / fanout
    return share
