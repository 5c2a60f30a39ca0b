"""Kernels on a CPU, which has no waves to fill: its libraries repack operands, and its caches blur the roofline."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from steptime.ops.attention import FusedAttention
from steptime.prediction.cost.columns import GemmColumns, StreamColumns
from steptime.prediction.cost.common import Array, Cost, Timer, smooth_max
from steptime.spec.constant import Constant, Constants
from steptime.spec.device import Device

_SHARED = (
    Constant("cpu_floor_us", "us", 3, 0.8, "device", "The shortest kernel on a CPU."),
    Constant("cpu_dram_speed", "ratio", 0.9, 0.3, "device", "Read bandwidth against the device file's."),
    Constant("cpu_cache_speed", "ratio", 2, 0.6, "device", "Cache bandwidth against DRAM's."),
    Constant("cpu_cache_share", "ratio", 0.5, 0.8, "device", "Of the cache, the working set that half survives."),
    Constant("cpu_page_fault_ratio", "ratio", 5, 0.8, "device", "First touch of fresh memory, against a read."),
)


def _mapped(output_bytes: Array) -> Array:
    """The bytes that arrive as fresh pages: glibc maps each allocation above 32 MiB anew."""
    return output_bytes * np.clip(10 * (output_bytes / 2**25 - 0.9), 0, 1)


def _memory_us(device: Device, c: Constants, moved: Array, cold: Array | float = 0) -> Array:
    hit = 1 / (1 + np.square(moved / (device.l2_mb * 2**20 * c["cpu_cache_share"])))
    saved = (moved - cold) * hit * (1 - 1 / max(c["cpu_cache_speed"], 1))
    time: Array = (moved - saved) / (device.memory_gbps * 1e3 * c["cpu_dram_speed"])
    return time


class CpuGemmCost:
    reads: ClassVar[tuple[Constant, ...]] = (
        *_SHARED,
        Constant("cpu_gemm_speed", "ratio", 0.95, 0.3, "device", "fp32 matmul rate against the device file's."),
        Constant("cpu_gemm_half_speed", "ratio", 0.95, 0.5, "device", "The same for 16-bit formats."),
        Constant("cpu_pack_ratio", "ratio", 3, 0.7, "device", "Repacking the weights, against reading them."),
        Constant("cpu_cold_pack_ratio", "ratio", 1, 1.0, "device", "What weights that are not in cache add to that."),
        Constant("cpu_gradient_ratio", "ratio", 4, 1.0, "device", "Writing a new weight gradient, against a read."),
        Constant("cpu_output_ratio", "ratio", 1, 0.8, "device", "Moving the activations, against reading them."),
        Constant("cpu_gemv_ratio", "ratio", 1.1, 0.5, "device", "A matrix-vector product against reading its weights."),
    )

    def __init__(self, table: Array, device: Device, timer: Timer) -> None:
        self.device, self.timer = device, timer
        gemms = GemmColumns(*table)
        inputs, outputs = gemms.batch * gemms.m * gemms.k, gemms.batch * gemms.m * gemms.n
        self.peak_us, self.half = 2e6 * outputs * gemms.k / gemms.peak_flops(device), gemms.size < 4
        self.weight_bytes = gemms.batch * gemms.k * gemms.n * gemms.weight_size
        output_bytes = outputs * np.maximum(gemms.size, 2)
        self.bytes = inputs * gemms.size + self.weight_bytes + output_bytes
        # One row streams the weights. For more, the library first copies them into panels.
        self.packs = 1 - 1 / gemms.m**2
        self.fresh_bytes = _mapped(output_bytes)
        # Gradients go back to the system after each step, whatever their size.
        self.gradient_bytes = np.where((gemms.transposed > 0) & (gemms.batch == 1) & (timer == "step"), output_bytes, 0)
        self.cold = np.minimum(self.weight_bytes / (device.l2_mb * 2**21), 1) ** 2 if timer == "graph" else 1.0
        self.least_us = np.zeros(len(self.bytes))

    def cost(self, c: Constants) -> Cost:
        compute = self.peak_us / np.where(self.half, c["cpu_gemm_half_speed"], c["cpu_gemm_speed"])
        rate = self.device.memory_gbps * 1e3
        compute += (self.bytes - self.weight_bytes) * (c["cpu_output_ratio"] / rate)
        compute += self.weight_bytes * self.packs * (c["cpu_pack_ratio"] + self.cold * c["cpu_cold_pack_ratio"]) / rate
        compute += (self.fresh_bytes * c["cpu_page_fault_ratio"] + self.gradient_bytes * c["cpu_gradient_ratio"]) / rate
        cold = 0 if self.timer == "graph" else self.weight_bytes
        memory = _memory_us(self.device, c, self.bytes, cold) * c["cpu_gemv_ratio"]
        floor = c["cpu_floor_us"]
        return Cost(floor + smooth_max(compute, memory, 2), {"compute": compute, "memory": memory, "launch": floor})


class CpuAttentionCost:
    reads: ClassVar[tuple[Constant, ...]] = (
        *_SHARED,
        Constant("cpu_attention_speed", "ratio", 0.7, 0.5, "device", "Attention's FLOP/s against a matmul's."),
        Constant("cpu_softmax_ns", "ns", 0.5, 0.8, "device", "One attention score."),
        Constant("cpu_attention_memory_ratio", "ratio", 1.5, 0.6, "device", "Moving q, k and v, against reading them."),
        Constant("cpu_attention_backward_ratio", "ratio", 1.1, 0.3, "device", "A backward FLOP against forward."),
    )

    def __init__(self, operators: Sequence[FusedAttention], device: Device, timer: Timer) -> None:
        self.device = device
        columns = [
            (_blocked_flops(op), device.peak_flops(op.dtype), op.head_dim, op.bytes, op.backward) for op in operators
        ]
        flops, peak, head_dim, self.bytes, self.backward = np.array(columns, dtype=float).T
        self.peak_us, self.scores = flops / peak * 1e6, flops / (4 * head_dim)
        self.least_us = np.zeros(len(operators))

    def cost(self, c: Constants) -> Cost:
        compute = self.peak_us / c["cpu_attention_speed"] + self.scores * (c["cpu_softmax_ns"] * 1e-3)
        compute *= np.where(self.backward, c["cpu_attention_backward_ratio"], 1)
        memory = _memory_us(self.device, c, self.bytes) * c["cpu_attention_memory_ratio"]
        floor = 3 * c["cpu_floor_us"]
        return Cost(floor + compute + memory, {"compute": compute, "memory": memory, "launch": floor})


def _blocked_flops(op: FusedAttention) -> float:
    """torch's CPU kernel skips masked keys only in blocks of 512 (FlashAttentionKernel.cpp)."""
    whole = op._replace(causal=False)
    return min(whole.flops, op.flops + whole._replace(kv_len=256).flops)


class CpuStreamCost:
    reads: ClassVar[tuple[Constant, ...]] = (
        *_SHARED,
        Constant("cpu_stream_ratio", "ratio", 1.2, 0.5, "device", "An elementwise kernel against reading its bytes."),
        Constant("cpu_strided_ratio", "ratio", 1.6, 0.6, "device", "The same for broadcasts, casts and copies."),
        Constant("cpu_reduction_ratio", "ratio", 1.6, 0.6, "device", "The same for norms, softmax and sums."),
        Constant("cpu_vector_speed", "ratio", 0.2, 0.8, "device", "Elementwise FLOP/s against a matmul's."),
    )

    def __init__(self, table: Array, device: Device, timer: Timer) -> None:
        self.device = device
        streams = StreamColumns(*table)
        self.bytes, self.access = streams.bytes, streams.access_code.astype(np.intp)
        self.peak_us = streams.flops / (device.fp32_tflops * 1e6)
        self.fresh_bytes = _mapped(streams.bytes * streams.new_share)
        self.least_us = np.zeros(len(self.bytes))

    def cost(self, c: Constants) -> Cost:
        ratios = np.array([c["cpu_stream_ratio"], c["cpu_strided_ratio"], c["cpu_reduction_ratio"]])
        memory = _memory_us(self.device, c, self.bytes) * ratios[self.access]
        memory += self.fresh_bytes * (c["cpu_page_fault_ratio"] / (self.device.memory_gbps * 1e3))
        compute = self.peak_us / c["cpu_vector_speed"]
        floor = c["cpu_floor_us"]
        return Cost(floor + smooth_max(compute, memory, 2), {"compute": compute, "memory": memory, "launch": floor})
