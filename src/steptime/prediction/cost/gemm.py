"""Matrix multiplication: the best of several tilings in whole waves, against DRAM and the power limit."""

from typing import ClassVar

import numpy as np

from steptime.prediction.cost import common
from steptime.prediction.cost.columns import GemmColumns
from steptime.prediction.cost.common import Array, Cost, Timer, smooth_max
from steptime.spec.constant import Constant, Constants
from steptime.spec.device import Device

_READS = (
    *common.SHARED,
    Constant("gemm_floor_us", "us", 2.4, 0.3, "device", "The shortest GEMM kernel."),
    Constant("gemm_efficiency", "of peak", 0.92, 0.06, "device", "Of an SM's tensor rate, in the main loop.", 1),
    Constant("gemm_fp32_efficiency", "of peak", 0.87, 0.08, "device", "The same without tensor cores.", 1),
    Constant("gemm_operand_cost", "FMAs", 8, 0.7, "device", "To fetch one operand of a tile from shared memory."),
    # Shared memory feeds 32 operands a clock to 128 lanes. With no ceiling, a fit to wide GEMMs ruins thin ones.
    Constant("gemm_fp32_operand_cost", "FMAs", 4, 0.5, "device", "The same without tensor cores.", 12),
    Constant("gemm_fp8_speed", "speedup", 0.85, 0.15, "device", "fp8's share of its peak against 16-bit's.", 1.3),
    Constant("gemm_load_flops", "FLOP/B", 58, 0.2, "device", "What an SM could compute while it loads a byte."),
    Constant("gemm_store_flops", "FLOP/B", 200, 0.3, "device", "The same for a byte of an output tile."),
    Constant("gemm_fill_us", "us", 0.35, 0.9, "device", "Filling the pipeline of a 64 x 64 tile."),
    Constant("gemm_k_step_us", "us", 0.1, 0.5, "device", "The latency of 64 steps of a tile's reduction."),
    Constant("gemm_tail_ratio", "ratio", 0.5, 0.8, "device", "Cost of a last wave's idle SMs against busy ones.", 1),
    Constant("gemm_split_us", "us", 2.8, 0.3, "device", "The second pass that sums a split reduction."),
    Constant("gemm_split_bytes", "B", 3, 1.0, "device", "Extra traffic for each partial sum."),
    Constant("gemm_overlap", "exponent", 2.8, 0.25, "device", "How well math hides DRAM time; 1 is not at all.", 20),
    Constant("gemv_ratio", "ratio", 0.8, 0.25, "device", "Tile time of the one-row kernel against the general one.", 1),
    Constant("gemm_transposed_ratio", "ratio", 1.02, 0.04, "device", "Math time of the tn layout against nt."),
    Constant("gemm_unaligned_ratio", "ratio", 1.9, 0.2, "device", "Math time of rows not 16-byte aligned.", 2),
    Constant("gemm_unpack_ratio", "ratio", 1.2, 0.15, "device", "Time to use quantised weights against their size."),
    # Uneven loads leave tiles part full, and the kernel gathers its own rows. The prior is from NVIDIA's aiconfigurator
    # measurements of fused layers of experts on A100 and H100.
    Constant("grouped_rows_ratio", "ratio", 1.6, 0.15, "device", "Rows of even matmuls as slow as routed experts."),
    Constant("experts_unpack_rate", "speedup", 20, 0.4, "engine", "Experts' weights that an SM widens in 1 ns."),
    Constant("gemm_cold_us", "us", 4, 0.5, "device", "Extra time for a kernel that starts on flushed caches."),
)

# Output tiles and the ways to split the reduction that a library chooses among (NVIDIA, Matrix Multiplication
# Background User's Guide; CUTLASS, "Parallelized Reductions").
_TILINGS = [
    (256, 128, 1), (128, 256, 1), (128, 128, 1), (128, 64, 1), (64, 128, 1), (64, 64, 1), (32, 64, 1), (16, 128, 1),
    (16, 32, 1), (128, 128, 2), (128, 128, 4), (128, 128, 8), (64, 64, 4), (64, 64, 16), (16, 64, 4), (16, 64, 16),
    (32, 32, 32),
]  # fmt: skip
_TILE_M, _TILE_N, _SPLITS = np.array(_TILINGS, dtype=float).T[:, :, None]
_AREA, _IS_SPLIT = _TILE_M * _TILE_N, (_SPLITS > 1) * 1.0
_PARTIAL_SUMS, _FILL = _AREA * _IS_SPLIT, np.sqrt(_AREA) / 64
# Operands fetched for each product, beyond what the largest tile fetches.
_EXTRA_OPERANDS = 1 / _TILE_M + 1 / _TILE_N - (1 / 256 + 1 / 128)
_K_STEP = 64
# The most rows in a tile of Marlin, the usual kernel for weights that stay packed.
_WIDENING_ROWS = 64
# An SM's loads keep pace with its tensor cores, but are no slower on cards whose tensor cores are held back.
_LEAST_SM_FLOPS_PER_US = 2e6
# A benchmark cycles through copies of its inputs and reuses its output buffer.
_INPUT_COPIES = 6
# Half of these chips' fp32 lanes also do the integer work (NVIDIA's GA102 white paper), which a GEMM needs some of.
_FP32_LANES = dict.fromkeys(("ampere-gddr", "ada", "blackwell-gddr"), 0.75)
# These chips' rate is that of their vector units. rocBLAS uses their matrix cores, which do twice as much in fp32
# (AMD lab notes, "AMD matrix cores").
_FP32_LANES |= dict.fromkeys(("cdna1", "cdna2"), 2.0)
# Plain fp32 units draw less than tensor cores, so only cards with a tight power limit slow down for them.
_FP32_POWER_HEADROOM = 1.3


class GemmCost:
    reads: ClassVar[tuple[Constant, ...]] = _READS

    def __init__(self, table: Array, device: Device, timer: Timer) -> None:
        self._gemms, self._device, self._timer = GemmColumns(*table), device, timer
        self._any_uneven = bool(self._gemms.uneven.any())
        self._tiled = _Tiled(self._gemms, device, timer)
        self._rows_ratio = 1.0
        self.least_us = self._tiled.least_us

    def cost(self, c: Constants) -> Cost:
        if self._any_uneven and c["grouped_rows_ratio"] != self._rows_ratio:
            gemms, self._rows_ratio = self._gemms, c["grouped_rows_ratio"]
            # An expert that gets any token gets one row, so only the rest can spread unevenly.
            rows = np.where(gemms.uneven, np.ceil(1 + self._rows_ratio * (gemms.m - 1) - 1e-6), gemms.m)
            self._tiled = _Tiled(gemms._replace(m=rows), self._device, self._timer)
        return self._tiled.cost(c)


class _Tiled:
    """Arrays are [tiling, operator] or [operator]."""

    def __init__(self, gemms: GemmColumns, device: Device, timer: Timer) -> None:
        self.device, self.timer = device, timer
        m, n, k, batch, size, weight_size = gemms.m, gemms.n, gemms.k, gemms.batch, gemms.size, gemms.weight_size
        peak, self.transposed = gemms.peak_flops(device), gemms.transposed
        # fp4 is taken to reach the same share of its peak as fp8 does.
        self.fp32, self.fp8 = gemms.multiplies_in("fp32"), gemms.multiplies_in("fp8") | gemms.multiplies_in("fp4")
        self.packed, self.one_row = weight_size < size, m == 1
        # An SM widens each packed weight again for every tile of rows. Fast memory leaves that as the limit.
        is_widened = self.packed & (size > 1) & (gemms.uneven > 0)
        self.widened_per_sm = np.where(is_widened, batch * n * k * np.ceil(m / _WIDENING_ROWS) / device.sms, 0)
        self.fp32_lanes = _FP32_LANES.get(device.generation, 1.0)
        output_size = np.maximum(size, 2)
        self.weight_bytes, self.input_bytes = batch * k * n * weight_size, batch * m * k * size
        self.activation_bytes = self.input_bytes + batch * m * n * output_size
        us_per_product = 2e6 / peak
        self.peak_us = batch * m * n * k * us_per_product
        self.least_us = common.datasheet_us(device, self.peak_us, self.weight_bytes + self.activation_bytes)
        # Only a matrix's contiguous dimension needs aligning, and only to feed tensor cores.
        ragged = (n * size) % 16 + (np.where(self.transposed, m, k) * size) % 16
        self.unaligned_us = self.peak_us * ((ragged > 0) & (batch == 1) & ~self.fp32)

        tiles_per_sm = np.ceil(m / _TILE_M) * np.ceil(n / _TILE_N) * (batch / device.sms) * _SPLITS
        self.waves = np.maximum(tiles_per_sm, 1)
        self.idle_waves = np.ceil(tiles_per_sm - 1e-9) - self.waves
        self.depth = np.maximum(k / _SPLITS, 16)
        # For one step of one tile's reduction.
        self.math_us = _AREA * (us_per_product * device.sms)
        self.loaded_bytes = _TILE_M * size + _TILE_N * weight_size
        self.stored_bytes = _AREA * output_size
        self.sm_flops_per_us = max((device.fp16_tflops or 0) * 1e6 / device.sms, _LEAST_SM_FLOPS_PER_US)

    def cost(self, c: Constants) -> Cost:
        unpack = np.where(self.packed, c["gemm_unpack_ratio"], 1)
        compute = self._compute_us(c, unpack)
        weights = self.weight_bytes * unpack
        moved = weights + self.activation_bytes
        floor = c["gemm_floor_us"]
        if self.timer == "graph":
            working_set = moved + (_INPUT_COPIES - 1) * (weights + self.input_bytes)
            memory = common.memory_us(self.device, c, moved, working_set)
        elif self.timer == "step":
            memory = common.memory_us(self.device, c, moved, moved, self.activation_bytes)
        else:
            memory = common.memory_us(self.device, c, moved, moved, 0)
            floor += c["gemm_cold_us"] * (self.timer == "ncu")
        busy = smooth_max(compute, memory, max(c["gemm_overlap"], 1))
        if self.widened_per_sm.any():
            widening = self.widened_per_sm / (1e3 * c["experts_unpack_rate"])
            busy, compute = smooth_max(busy, widening, 8), np.maximum(compute, widening)
        return Cost(floor + busy, {"compute": compute, "memory": memory, "launch": floor})

    def _compute_us(self, c: Constants, unpack: Array) -> Array:
        drag = np.where(self.fp8, 1 / c["gemm_fp8_speed"], unpack)
        drag *= 1 + self.transposed * (c["gemm_transposed_ratio"] - 1)
        slowness = drag / np.where(self.fp32, c["gemm_fp32_efficiency"] * self.fp32_lanes, c["gemm_efficiency"])
        operand_cost = np.where(self.fp32, c["gemm_fp32_operand_cost"], c["gemm_operand_cost"])
        math = self.math_us * (slowness + slowness * operand_cost * _EXTRA_OPERANDS)
        step = np.maximum(math, self.loaded_bytes * (c["gemm_load_flops"] / self.sm_flops_per_us))
        # A smooth maximum with the latency, in operations far cheaper than a power.
        tile = np.sqrt(np.sqrt(np.square(step * step) + (c["gemm_k_step_us"] / _K_STEP) ** 4)) * self.depth
        store_us = c["gemm_store_flops"] / self.sm_flops_per_us
        tile += (self.stored_bytes + _PARTIAL_SUMS * c["gemm_split_bytes"]) * store_us
        # Idle SMs leave the others more power, which a locked clock cannot use.
        tile *= self.waves + self.idle_waves * (1 if self.timer == "ncu" else c["gemm_tail_ratio"])
        tile += _IS_SPLIT * c["gemm_split_us"] + _FILL * c["gemm_fill_us"]
        tiled = tile.min(axis=0) * np.where(self.one_row, c["gemv_ratio"], 1)
        unthrottled: Array = np.maximum(tiled, self.unaligned_us * slowness * c["gemm_unaligned_ratio"])
        unthrottled /= common.clock_share(self.device, self.timer, c)
        if self.timer == "ncu":
            return unthrottled
        limited = common.power_limited_us(self.peak_us * drag, self.timer, c)
        throttled = unthrottled * np.maximum(limited / (self.peak_us * _FP32_POWER_HEADROOM), 1)
        time: Array = np.where(self.fp32, throttled, smooth_max(unthrottled, limited, 8))
        return time
