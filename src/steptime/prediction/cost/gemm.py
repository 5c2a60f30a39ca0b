"""Matrix multiplication: the best of several tilings in whole waves, against DRAM and the power limit."""

from typing import ClassVar, NamedTuple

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


class _Work(NamedTuple):
    """What follows from the number of rows."""

    rows: Array
    peak_us: Array
    input_bytes: Array
    #: Inputs and outputs.
    activation_bytes: Array


class GemmCost:
    reads: ClassVar[tuple[Constant, ...]] = _READS

    def __init__(self, table: Array, device: Device, timer: Timer) -> None:
        self.device, self.timer = device, timer
        self.gemms = gemms = GemmColumns(*table)
        self.us_per_product = 2e6 / gemms.peak_flops(device)
        # fp4 is taken to reach the same share of its peak as fp8 does.
        self.fp32, self.fp8 = gemms.multiplies_in("fp32"), gemms.multiplies_in("fp8") | gemms.multiplies_in("fp4")
        self.any_fp32, self.any_uneven = bool(self.fp32.any()), bool(gemms.uneven.any())
        self.packed, self.output_size = gemms.weight_size < gemms.size, np.maximum(gemms.size, 2)
        self.weights = gemms.batch * gemms.k * gemms.n
        self.weight_bytes = self.weights * gemms.weight_size
        self.work = self._work(gemms.m)
        self.least_us = common.datasheet_us(device, self.work.peak_us, self.weight_bytes + self.work.activation_bytes)
        self.rows_ratio = 1.0
        self.waves: tuple[Array, Array] | None = None
        self.sm_flops_per_us = max((device.fp16_tflops or 0) * 1e6 / device.sms, _LEAST_SM_FLOPS_PER_US)

    def _work(self, rows: Array) -> _Work:
        gemms = self.gemms
        input_bytes = gemms.batch * rows * gemms.k * gemms.size
        output_bytes = gemms.batch * rows * gemms.n * self.output_size
        return _Work(rows, self.weights * rows * self.us_per_product, input_bytes, input_bytes + output_bytes)

    def cost(self, c: Constants) -> Cost:
        gemms = self.gemms
        if self.any_uneven and c["grouped_rows_ratio"] != self.rows_ratio:
            self.rows_ratio, self.waves = c["grouped_rows_ratio"], None
            # An expert that gets any token gets one row, so only the rest can spread unevenly.
            self.work = self._work(np.where(gemms.uneven, np.ceil(1 + self.rows_ratio * (gemms.m - 1) - 1e-6), gemms.m))
        work, unpack = self.work, np.where(self.packed, c["gemm_unpack_ratio"], 1)
        compute = self._compute_us(c, unpack)
        weights = self.weight_bytes * unpack
        moved = weights + work.activation_bytes
        floor = c["gemm_floor_us"]
        if self.timer == "graph":
            working_set = moved + (_INPUT_COPIES - 1) * (weights + work.input_bytes)
            memory = common.memory_us(self.device, c, moved, working_set)
        elif self.timer == "step":
            memory = common.memory_us(self.device, c, moved, moved, work.activation_bytes)
        else:
            memory = common.memory_us(self.device, c, moved, moved, 0)
            floor += c["gemm_cold_us"] * (self.timer == "ncu")
        busy = smooth_max(compute, memory, max(c["gemm_overlap"], 1))
        if self.any_uneven and (is_widened := self.packed & (gemms.size > 1) & (gemms.uneven > 0)).any():
            # An SM widens each packed weight again for every tile of rows. Fast memory leaves that as the limit.
            widened = np.where(is_widened, self.weights * np.ceil(work.rows / _WIDENING_ROWS), 0)
            widening = widened / (self.device.sms * 1e3 * c["experts_unpack_rate"])
            busy, compute = smooth_max(busy, widening, 8), np.maximum(compute, widening)
        return Cost(floor + busy, {"compute": compute, "memory": memory, "launch": floor})

    def _compute_us(self, c: Constants, unpack: Array) -> Array:
        gemms, rows, peak_us = self.gemms, self.work.rows, self.work.peak_us
        drag = np.where(self.fp8, 1 / c["gemm_fp8_speed"], unpack)
        drag *= 1 + gemms.transposed * (c["gemm_transposed_ratio"] - 1)
        fp32_efficiency = c["gemm_fp32_efficiency"] * _FP32_LANES.get(self.device.generation, 1.0)
        slowness = drag / np.where(self.fp32, fp32_efficiency, c["gemm_efficiency"])
        tiled = self._best_tiling_us(c, slowness) * np.where(rows == 1, c["gemv_ratio"], 1)
        # Only a matrix's contiguous dimension needs aligning, and only to feed tensor cores.
        ragged = (gemms.n * gemms.size) % 16 + (np.where(gemms.transposed, rows, gemms.k) * gemms.size) % 16
        if ragged.any():
            unaligned = (ragged > 0) & (gemms.batch == 1) & ~self.fp32
            tiled = np.maximum(tiled, peak_us * unaligned * slowness * c["gemm_unaligned_ratio"])
        unthrottled: Array = tiled / common.clock_share(self.device, self.timer, c)
        if self.timer == "ncu":
            return unthrottled
        limited = common.power_limited_us(peak_us * drag, self.timer, c)
        time = smooth_max(unthrottled, limited, 8)
        if self.any_fp32:
            return np.where(self.fp32, unthrottled * np.maximum(limited / (peak_us * _FP32_POWER_HEADROOM), 1), time)
        return time

    def _best_tiling_us(self, c: Constants, slowness: Array) -> Array:
        """Arrays are [tiling, operator]. They are large, so they are updated in place."""
        gemms, sms = self.gemms, self.device.sms
        # One step of one tile's reduction: its arithmetic, or the loads that feed it.
        step = np.where(self.fp32, c["gemm_fp32_operand_cost"], c["gemm_operand_cost"]) * _EXTRA_OPERANDS
        step += 1
        step *= _AREA
        step *= slowness * self.us_per_product * sms
        load_us = c["gemm_load_flops"] / self.sm_flops_per_us
        np.maximum(step, _TILE_M * (gemms.size * load_us) + _TILE_N * (gemms.weight_size * load_us), out=step)
        # A smooth maximum with the latency, in operations far cheaper than a power.
        tile = np.square(np.square(step, out=step), out=step)
        tile += (c["gemm_k_step_us"] / _K_STEP) ** 4
        np.sqrt(np.sqrt(tile, out=tile), out=tile)
        tile *= np.maximum(gemms.k / _SPLITS, 16)
        store_us = c["gemm_store_flops"] / self.sm_flops_per_us
        tile += (_AREA * store_us) * self.output_size
        tile += _PARTIAL_SUMS * (c["gemm_split_bytes"] * store_us)
        waves, idle_waves = self.waves = self.waves or self._waves()
        # Idle SMs leave the others more power, which a locked clock cannot use.
        tile *= waves + idle_waves * (1 if self.timer == "ncu" else c["gemm_tail_ratio"])
        tile += _IS_SPLIT * c["gemm_split_us"] + _FILL * c["gemm_fill_us"]
        best: Array = tile.min(axis=0)
        return best

    def _waves(self) -> tuple[Array, Array]:
        """Waves of tiles over the SMs, and the idle part of the last."""
        tiles_per_sm = np.ceil(self.work.rows / _TILE_M)
        tiles_per_sm *= np.ceil(self.gemms.n / _TILE_N)
        tiles_per_sm *= self.gemms.batch / self.device.sms * _SPLITS
        waves = np.maximum(tiles_per_sm, 1)
        return waves, np.ceil(tiles_per_sm - 1e-9) - waves
