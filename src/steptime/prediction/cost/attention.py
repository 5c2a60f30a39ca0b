"""Fused attention: tiles of queries that each walk over their keys, against one read of the KV cache."""

from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar, NamedTuple

import numpy as np

from steptime.ops.attention import BACKWARD_FLOPS_RATIO, FusedAttention
from steptime.prediction.cost import common
from steptime.prediction.cost.common import Array, Cost, Timer, smooth_max
from steptime.spec.constant import Constant, Constants
from steptime.spec.device import Device

_READS = (
    *common.SHARED,
    Constant("attention_floor_us", "us", 4.5, 0.3, "device", "The shortest fused attention kernel."),
    Constant("attention_efficiency", "of peak", 0.66, 0.1, "device", "Of the tensor rate, at head_dim 128.", 1),
    Constant("attention_power_ratio", "ratio", 1.1, 0.15, "device", "Energy of an attention FLOP against a GEMM's."),
    Constant("attention_tile_us", "us", 3, 0.4, "device", "Starting and finishing one tile of queries."),
    Constant("attention_tail_ratio", "ratio", 0.8, 0.4, "device", "Cost of a last wave's idle SMs.", 1),
    Constant("attention_split_us", "us", 5.5, 0.4, "device", "Combining the parts of a split KV cache."),
    Constant("attention_overlap", "exponent", 2.5, 0.4, "device", "How well math hides DRAM time.", 20),
    Constant("attention_flash2_ratio", "ratio", 1, 0.12, "device", "FlashAttention-2's math time against expected."),
    Constant("attention_flash3_ratio", "ratio", 1, 0.12, "device", "FlashAttention-3's math time against a server's."),
    Constant("attention_cudnn_ratio", "ratio", 1.12, 0.12, "device", "cuDNN's math time against a server's kernel."),
    Constant("attention_efficient_ratio", "ratio", 1.7, 0.2, "device", "SDPA's fallback against FlashAttention-2."),
    Constant("attention_backward_ratio", "ratio", 1.12, 0.12, "device", "Time for a backward FLOP against forward."),
    Constant("attention_traffic_ratio", "ratio", 1.1, 0.15, "device", "Prefill's DRAM traffic against the least."),
    Constant("decode_overlap", "exponent", 4, 0.4, "device", "How well an SM's walk hides DRAM time.", 30),
    Constant("decode_tile_us", "us", 1.8, 0.5, "device", "Starting and finishing one KV head of one sequence."),
    Constant("decode_block_keys", "keys", 96, 0.3, "device", "The fewest keys that a block pays for."),
    Constant("decode_load_gbps", "GB/s", 40, 0.4, "device", "The rate at which one SM walks the KV cache."),
    Constant("decode_head_ns", "ns", 0.08, 0.6, "device", "Writing the output of one query head."),
    Constant("serving_floor_us", "us", 3.5, 0.5, "device", "A server's extra kernels: cache write and scheduling."),
    Constant("serving_sequence_ns", "ns", 10, 1.0, "device", "Scheduling one sequence."),
    Constant("serving_write_ratio", "ratio", 0.6, 0.4, "device", "The cache write, against a copy through DRAM."),
    Constant("serving_load_speed", "speedup", 0.9, 1.0, "device", "A server's walk of the KV cache against SDPA's."),
)

# From serving on, they use the newest matrix instructions that the device has.
_KERNELS = ("flash2", "efficient", "serving", "flash3", "cudnn")
_TILE_ROWS = 128
_DECODE_SPLITS = np.array([[1.0], [4.0], [16.0], [64.0]])
# FlashAttention-2 uses Ampere's matrix instructions. It reaches 35% of an H100's peak where FlashAttention-3 reaches
# up to 75% (Shah et al. 2024, abstract). The Blackwell figure assumes little gain from that chip's doubled rate.
_AMPERE_KERNEL_SHARE = {"hopper": 0.55, "blackwell": 0.3}
# Softmax costs the same for a narrow head as for a wide one: as much as this many columns of the two matmuls.
_SOFTMAX_WIDTH = 40


class _AttentionColumns(NamedTuple):
    """As in `FusedAttention`."""

    batch: Array
    heads: Array
    kv_heads: Array
    q_len: Array
    kv_len: Array
    #: Keys that one query sees at most.
    reach: Array
    causal: Array
    #: Of a key and a value together.
    width: Array
    key_bytes: Array
    peak_flops: Array
    flops: Array
    bytes: Array
    backward: Array
    #: Its place in `_KERNELS`.
    kernel_code: Array


class AttentionCost:
    reads: ClassVar[tuple[Constant, ...]] = _READS

    def __init__(self, operators: Sequence[FusedAttention], device: Device, timer: Timer) -> None:
        self.device, self.timer = device, timer
        columns = _columns(operators, device)
        batch, heads, kv_heads = columns.batch, columns.heads, columns.kv_heads
        q_len, kv_len, causal = columns.q_len, columns.kv_len, columns.causal
        width, peak, flops = columns.width, columns.peak_flops, columns.flops
        self.reach, self.key_bytes, self.bytes = columns.reach, columns.key_bytes, columns.bytes
        self.backward, self.kernel = columns.backward, columns.kernel_code.astype(np.intp)
        self.serving = self.kernel == _KERNELS.index("serving")
        self.peak_us = flops / peak * 1e6
        self.least_us = common.datasheet_us(device, self.peak_us, self.bytes)
        # A server sends even a one-token prompt through its prefill kernel.
        self.is_prefill = (q_len > 1) | (self.backward > 0) | (self.serving * (kv_len == 1) > 0)
        self.any_prefill = bool(self.is_prefill.any())
        self.batch, self.query_heads = batch, batch * heads
        self.written_bytes = 2 * batch * kv_heads * q_len * self.key_bytes

        # One SM's time for one query-key pair. Kernels exist for head sizes in steps of 32.
        pair_us = (np.ceil(width / 64) * 64 + _SOFTMAX_WIDTH) * (2e6 * device.sms * 256 / (256 + _SOFTMAX_WIDTH)) / peak
        self.decode_math_us = self.query_heads * self.reach * pair_us / device.sms
        self.decode_waves = _waves(batch * kv_heads / device.sms * _DECODE_SPLITS)

        # A server's kernel packs the query heads of one KV head into the same tile, except on Blackwell.
        packed = np.where(self.serving * (device.generation != "blackwell"), heads / kv_heads, 1)
        positions = _TILE_ROWS / packed
        tiles = np.ceil(q_len / positions - 1e-9)
        walks_per_sm = self.query_heads / packed / device.sms
        self.prefill_waves = _waves(walks_per_sm * tiles)
        longest = np.minimum(self.reach + _TILE_ROWS, kv_len)
        native = self.kernel >= _KERNELS.index("serving")
        key_us = _TILE_ROWS * pair_us / np.where(native, 1, _AMPERE_KERNEL_SHARE.get(device.generation, 1.0))
        self.longest_walk_us = longest * key_us
        self.mean_walks_us = walks_per_sm * _keys_walked(tiles, positions, kv_len, longest, causal) * key_us

    def cost(self, c: Constants) -> Cost:
        floor = c["attention_floor_us"] + self.serving * c["serving_floor_us"]
        working_set = self.bytes if self.timer == "graph" else self.bytes * 1e9
        memory = common.memory_us(self.device, c, self.bytes, working_set)
        busy = smooth_max(self._decode_us(c), memory, max(c["decode_overlap"], 1))
        compute = self.decode_math_us
        if self.any_prefill:
            compute = np.where(self.is_prefill, self._prefill_us(c), compute)
            prefill = smooth_max(compute, memory * c["attention_traffic_ratio"], max(c["attention_overlap"], 1))
            busy = np.maximum(busy, prefill * self.is_prefill)
        write_us = self.written_bytes * (c["serving_write_ratio"] / (self.device.memory_gbps * 1e3))
        paging = self.serving * (write_us + self.batch * (c["serving_sequence_ns"] * 1e-3))
        return Cost(floor + paging + busy, {"compute": compute, "memory": memory, "launch": floor})

    def _prefill_us(self, c: Constants) -> Array:
        ratios = {
            "flash2": c["attention_flash2_ratio"],
            "efficient": c["attention_flash2_ratio"] * c["attention_efficient_ratio"],
            "serving": 1,
            "flash3": c["attention_flash3_ratio"],
            "cudnn": c["attention_cudnn_ratio"],
        }
        ratio = np.array([ratios[kernel] / c["attention_efficiency"] for kernel in _KERNELS])[self.kernel]
        starts = (self.prefill_waves[0] + self.prefill_waves[1] * c["attention_tail_ratio"]) * c["attention_tile_us"]
        mean, longest = self.mean_walks_us * ratio, self.longest_walk_us * ratio
        # With too few tiles to fill the device, long walks are cut in four at the price of a second pass.
        split = c["attention_split_us"] + smooth_max(starts + 2 * mean, longest / 4, 3)
        tiled = np.minimum(smooth_max(starts + mean, longest, 3), split)
        tiled *= np.where(self.backward, BACKWARD_FLOPS_RATIO * c["attention_backward_ratio"], 1)
        tiled /= common.clock_share(self.device, self.timer, c)
        if self.timer == "ncu":
            return tiled
        return smooth_max(tiled, common.power_limited_us(self.peak_us * c["attention_power_ratio"], self.timer, c), 8)

    def _decode_us(self, c: Constants) -> Array:
        key_us = self.key_bytes * (1e-3 / c["decode_load_gbps"]) / np.where(self.serving, c["serving_load_speed"], 1)
        options = np.maximum(self.reach / _DECODE_SPLITS, c["decode_block_keys"]) * key_us + c["decode_tile_us"]
        options *= self.decode_waves[0] + self.decode_waves[1] * c["attention_tail_ratio"]
        options[1:] += c["attention_split_us"]
        best: Array = np.maximum(options.min(axis=0), self.decode_math_us / c["attention_efficiency"])
        best += self.query_heads * (c["decode_head_ns"] * 1e-3)
        return best


def _waves(tiles_per_sm: Array) -> tuple[Array, Array]:
    """Waves of work, and the idle part of the last."""
    busy = np.maximum(tiles_per_sm, 1)
    return busy, np.ceil(busy - 1e-9) - busy


def _columns(operators: Sequence[FusedAttention], device: Device) -> _AttentionColumns:
    fields: dict[str, Sequence[Any]] = dict(zip(FusedAttention._fields, zip(*operators, strict=True), strict=True))
    peaks, generation = {dtype: device.peak_flops(dtype) for dtype in set(fields["dtype"])}, device.generation
    fields |= {
        "reach": [min(op.kv_len, op.window) if op.window else op.kv_len for op in operators],
        "width": [op.head_dim + (op.v_dim or op.head_dim) for op in operators],
        "key_bytes": [op.key_bytes for op in operators],
        "kernel_code": [_kernel_code(op.kernel, op.dtype, generation) for op in operators],
        "peak_flops": [peaks[dtype] for dtype in fields["dtype"]],
        "flops": [op.flops for op in operators],
        "bytes": [op.bytes for op in operators],
    }
    return _AttentionColumns(*np.array([fields[name] for name in _AttentionColumns._fields], dtype=float))


@cache
def _kernel_code(kernel: str, dtype: str, generation: str) -> int:
    # Before Hopper, every kernel has the same instructions to work with, and runs as FlashAttention-2 does.
    runs_as_flash2 = {
        "efficient": dtype == "fp32",
        "flash3": generation not in _AMPERE_KERNEL_SHARE,
        "cudnn": generation not in _AMPERE_KERNEL_SHARE,
    }
    return _KERNELS.index("flash2" if runs_as_flash2.get(kernel, kernel not in _KERNELS) else kernel)


def _keys_walked(tiles: Array, positions: Array, kv_len: Array, longest: Array, causal: Array) -> Array:
    """Keys over all tiles of one head. Under a causal mask each tile stops `positions` keys before the next."""
    whole = np.where(causal, np.minimum(np.floor((kv_len - longest) / positions) + 1, tiles), tiles)
    rest = np.maximum(np.minimum(tiles, np.ceil(kv_len / positions)) - whole, 0)
    keys: Array = whole * longest + rest * (kv_len - positions * (whole + (rest - 1) / 2))
    return keys
