"""llama.cpp's kernels. Each takes a launch, and then the longer of its reads and its arithmetic.

One set of formulas serves every backend, each with constants of its own. Arithmetic is measured against a GPU's
*lanes*: its fp32 rate, halved where that counts a second pipe, which integer work and unpacking cannot use.
"""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from steptime.ops.ggml import (
    GGML_BACKENDS,
    NO_MATRIX_UNITS,
    Build,
    GgmlAttention,
    GgmlCopy,
    GgmlMatmul,
    GgmlStream,
    Packing,
)
from steptime.prediction.cost.common import Array, Cost, CostModel, Timer, smooth_max
from steptime.spec.constant import Constant, Constants
from steptime.spec.device import Device

_TWO_FP32_PIPES = ("ampere-gddr", "ada", "hopper", "blackwell", "blackwell-gddr", "rdna3", "rdna4")
# Matrix units wait for the lanes that scale their results, so no kernel passes this multiple of the lanes' rate.
_MATRIX_LANES = 8
_HBM = ("volta", "ampere", "hopper", "blackwell", "cdna1", "cdna2", "cdna3", "cdna4")
_READ_RATIOS = dict.fromkeys(_HBM, "ggml_hbm_read_ratio") | dict.fromkeys(("xe", "xe2"), "ggml_intel_read_ratio")
_READ_RATIOS["pascal"] = "ggml_old_gpu_read_ratio"
_TILE_ROWS = _TILE_OUTPUTS = 128
# The fewest rows that a tile is computed for.
_ROW_PADDING = {"cuda": 8, "rocm": 16, "metal": 32, "vulkan": 32, "cpu": 4}
# `kernel_us` is for a GPU at this clock.
_USUAL_CLOCK_MHZ = 2000
_APPLE_FLOPS_PER_CORE_CYCLE = 256
# I-quants' lookups against K-quants' unpacking. An estimate.
_CODEBOOK_RATIO = 1.5
# The CPU of a chip with unified memory reaches only a part of a wide bus. An estimate.
_UNIFIED_CPU_GBPS = 150
# On CUDA, cuBLAS multiplies by 16-bit weights, and reads them once. This share of its peak is an estimate.
_CUBLAS_SHARE = 0.7
# Routing is skewed: a few tokens share the popular experts, and a prompt reaches rarer ones too.
_FEW_TOKENS = 32
_SHARPNESS = 3


class _EachBackend(NamedTuple):
    unit: str
    gpu_prior: float
    cpu_prior: float
    spread: float
    meaning: str
    maximum: float = float("inf")


_EACH_BACKEND = {
    "step_us": _EachBackend("us", 250, 250, 0.7, "To build, start and wait for one pass."),
    "kernel_us": _EachBackend("us", 2, 2, 0.6, "To launch one kernel and wait for its last block, at 2 GHz."),
    "matmul_us": _EachBackend("us", 4, 4, 0.6, "The same for a matmul, which quantises its input first."),
    "bandwidth": _EachBackend("of peak", 0.88, 0.7, 0.12, "Of datasheet bandwidth, reading weights.", 1),
    "stream_ratio": _EachBackend("ratio", 1.3, 1.3, 0.2, "Norms, activations and the like, against their bytes."),
    "unpack_flops": _EachBackend("FLOP", 3, 2, 0.6, "To unpack a weight with one scale, in a matrix-vector kernel."),
    "nested_unpack_flops": _EachBackend("FLOP", 7, 3, 0.6, "The same for a K-quant."),
    "row_flops": _EachBackend("FLOP", 2, 2, 0.6, "What each row adds to that."),
    "matmul_share": _EachBackend("of peak", 0.45, 0.6, 0.4, "Of the matrix units' rate, over many rows.", 1.5),
    "nested_matmul_ratio": _EachBackend("ratio", 1.1, 1.1, 0.15, "That time for a K-quant against other types."),
    "idle_tiles": _EachBackend(
        "tiles", 0.3, 0.1, 0.5, "For each SM, the tiles' worth lost as a matmul starts and ends."
    ),
    "expert_rows": _EachBackend("rows", 16, 2, 0.7, "Rows' worth lost for each expert, in half-empty tiles."),
    "reread_share": _EachBackend(
        "share", 0.5, 0.2, 0.6, "Of weights that miss the cache, what each tile reads again.", 1
    ),
    "expert_reread_share": _EachBackend("share", 0.5, 0.5, 0.6, "The same for an expert that several rows choose.", 1),
    "flash_share": _EachBackend("of peak", 0.3, 0.15, 0.5, "Of the matrix units' rate, in a prompt's attention.", 1.5),
    "eager_share": _EachBackend("of peak", 0.3, 0.3, 0.5, "The same without flash attention.", 1.5),
    "score_bytes": _EachBackend("bytes", 16, 8, 0.5, "Moved for each score without flash attention."),
    "cache_ratio": _EachBackend("ratio", 1.2, 1.5, 0.3, "Reading the cache in a decode step, against its bytes."),
    "eager_cache_ratio": _EachBackend("ratio", 2.2, 1.5, 0.7, "The same without flash attention."),
    "decode_attention_share": _EachBackend("of peak", 0.6, 0.15, 0.9, "Of the lanes' rate, in that attention."),
}
_EARLY = {
    "early_kernel_ratio": "A launch in builds before the autumn of 2025, against today's.",
    "early_matmul_ratio": "The same for many rows by quantised weights.",
    "early_flash_ratio": "The same for a prompt's flash attention.",
}
_ROUTING = (
    Constant(
        "ggml_busy_experts_share", "share", 0.6, 0.3, "engine", "Of a layer's experts, those that a batch uses.", 1
    ),
    Constant("ggml_prompt_experts_share", "share", 0.75, 0.3, "engine", "The same for a prompt.", 1),
)
_CONSTANTS = (
    *(
        Constant(
            f"ggml_{backend}_{name}",
            row.unit,
            row.cpu_prior if backend == "cpu" else row.gpu_prior,
            row.spread,
            "engine",
            row.meaning,
            row.maximum,
        )
        for backend in GGML_BACKENDS
        for name, row in _EACH_BACKEND.items()
    ),
    *(
        Constant(f"ggml_{backend}_{name}", "ratio", 1.3, 0.4, "engine", meaning)
        for backend in GGML_BACKENDS
        for name, meaning in _EARLY.items()
    ),
    Constant("ggml_lanes_matmul_share", "of peak", 1.1, 0.3, "engine", "Of the lanes' rate, with no matrix units."),
    Constant("ggml_intel_matmul_ratio", "ratio", 2, 0.7, "engine", "A matmul's time on Intel's GPUs against others'."),
    Constant("ggml_intel_read_ratio", "ratio", 1.5, 0.4, "engine", "The same for reading memory."),
    Constant("ggml_lpddr_read_ratio", "ratio", 1.05, 0.1, "engine", "The same on an integrated GPU, Apple's aside."),
    Constant("ggml_integrated_matmul_ratio", "ratio", 1.3, 0.3, "engine", "A matmul's time on AMD's integrated GPUs."),
    Constant("ggml_old_gpu_read_ratio", "ratio", 1.2, 0.3, "engine", "The same on Pascal."),
    Constant("ggml_hbm_read_ratio", "ratio", 1.3, 0.15, "engine", "The same with HBM, which few SMs cannot fill."),
    Constant("ggml_l2_time_share", "share", 0.3, 0.4, "engine", "Reading activations from L2, against from memory.", 1),
    Constant("host_ram_gbps", "GB/s", 89.6, 0.3, "host", "The datasheet bandwidth of the RAM beside a GPU."),
    Constant("host_cpu_gflops", "speedup", 900, 0.5, "host", "The fp32 GFLOP/s of the CPU beside a GPU."),
    *_ROUTING,
)


def _column(values: Iterable[float]) -> Array:
    return np.fromiter(values, dtype=float)


def _touched(tokens: Array, matrices: Array, active: Array, c: Constants) -> Array:
    """The matrices that get a token, if each token picks `active` of the busy ones at random."""
    busy_share = np.where(tokens > _FEW_TOKENS, c["ggml_prompt_experts_share"], c["ggml_busy_experts_share"])
    busy = np.maximum(matrices * busy_share, active)
    touched: Array = busy * (1 - (1 - active / busy) ** tokens)
    return touched


def _gpu_lanes_tflops(device: Device) -> float:
    return device.fp32_tflops / (2 if device.generation in _TWO_FP32_PIPES else 1)


class _Processors:
    """For each kernel, the rates and constants of the processor that runs it. Rates are for one microsecond."""

    def __init__(self, builds: Sequence[Build], device: Device) -> None:
        self._device = device
        self._is_integrated = device.unified_memory and device.vendor != "apple"
        self._builds = list(dict.fromkeys(builds))
        self._places = np.array([self._builds.index(build) for build in builds], dtype=np.intp)

    def _each(self, values: Iterable[float]) -> Array:
        return _column(values)[self._places]

    def constant(self, c: Constants, name: str) -> Array:
        return self._each(c[f"ggml_{build.backend}_{name}"] for build in self._builds)

    def early_ratio(self, c: Constants, name: str) -> Array:
        return self._each(
            c[f"ggml_{build.backend}_early_{name}_ratio"] if build.is_early else 1 for build in self._builds
        )

    def launch_us(self, c: Constants, name: str = "kernel_us") -> Array:
        slowness = self._each(
            1 if one.backend == "cpu" else _USUAL_CLOCK_MHZ / self._clock_mhz() for one in self._builds
        )
        return self.constant(c, name) * slowness * self.early_ratio(c, "kernel")

    def missed_share(self, working_bytes: Array) -> Array:
        """Of a working set, what the last cache does not hold."""
        share: Array = working_bytes / np.hypot(working_bytes, self._device.l2_mb * 2**20)
        return share

    def activations_us(self, c: Constants, moved_bytes: Array) -> Array:
        """The kernel before has just written them, so those that fit are still in the cache."""
        cached = c["ggml_l2_time_share"]
        slow_bytes = moved_bytes * (cached + (1 - cached) * self.missed_share(moved_bytes))
        return slow_bytes * self.constant(c, "stream_ratio") / self.bytes_rate(c)

    def _clock_mhz(self) -> float:
        device = self._device
        if device.vendor == "apple" and device.generation != "mps":
            return 1e6 * device.fp32_tflops / (device.sms * _APPLE_FLOPS_PER_CORE_CYCLE)
        return device.boost_clock_mhz or _USUAL_CLOCK_MHZ

    def bytes_rate(self, c: Constants) -> Array:
        return 1e3 * self._each(self._gbps(build, c) for build in self._builds) * self.constant(c, "bandwidth")

    def lanes_rate(self, c: Constants) -> Array:
        return 1e6 * self._each(self._lanes_tflops(build, c) for build in self._builds)

    def matrix_rate(self, c: Constants) -> Array:
        return 1e6 * self._each(self._matrix_tflops(build, c) for build in self._builds)

    def _gbps(self, build: Build, c: Constants) -> float:
        device = self._device
        if build.backend != "cpu":
            ratio = "ggml_lpddr_read_ratio" if self._is_integrated else _READ_RATIOS.get(device.generation)
            return device.memory_gbps / c[ratio] if ratio else device.memory_gbps
        if build.ram_gbps or device.type == "cpu":
            return build.ram_gbps or device.memory_gbps
        return min(device.memory_gbps, _UNIFIED_CPU_GBPS) if device.unified_memory else c["host_ram_gbps"]

    def _lanes_tflops(self, build: Build, c: Constants) -> float:
        device = self._device
        if build.backend == "cpu" and device.type != "cpu":
            return c["host_cpu_gflops"] / 1e3
        return _gpu_lanes_tflops(device)

    def _matrix_tflops(self, build: Build, c: Constants) -> float:
        device, lanes = self._device, self._lanes_tflops(build, c)
        if build.backend == "cpu":
            return lanes
        if device.generation in NO_MATRIX_UNITS:
            return lanes * c["ggml_lanes_matmul_share"] / c[f"ggml_{build.backend}_matmul_share"]
        # A GeForce card's datasheet rate is halved by fp32 sums, which these kernels avoid.
        if device.vendor == "nvidia":
            return _MATRIX_LANES * lanes
        peak = min(device.fp16_tflops or lanes, _MATRIX_LANES * lanes)
        if device.vendor == "intel":
            return peak / c["ggml_intel_matmul_ratio"]
        return peak / c["ggml_integrated_matmul_ratio"] if self._is_integrated else peak


def _cost(launch_us: Array, memory_us: Array, compute_us: Array) -> Cost:
    limits = {"launch": launch_us, "memory": memory_us, "compute": compute_us}
    return Cost(launch_us + smooth_max(memory_us, compute_us, _SHARPNESS), limits)


class _GgmlCost:
    reads: ClassVar[tuple[Constant, ...]] = _CONSTANTS

    def __init__(self, operators: Sequence[Any], device: Device, timer: Timer) -> None:
        self.on = _Processors([op.build for op in operators], device)
        # Some of these kernels run on the CPU, so the GPU's datasheet does not bound them.
        self.least_us = np.zeros(len(operators))
        self.bytes, self.flops = _column(op.bytes for op in operators), _column(op.flops for op in operators)


class GgmlStreamCost(_GgmlCost):
    def cost(self, c: Constants) -> Cost:
        return _cost(self.on.launch_us(c), self.on.activations_us(c, self.bytes), self.least_us)


class GgmlMatmulCost(_GgmlCost):
    def __init__(self, operators: Sequence[GgmlMatmul], device: Device, timer: Timer) -> None:
        super().__init__(operators, device, timer)
        self.sms = device.sms
        self.tokens, self.outputs = _column(op.tokens for op in operators), _column(op.outputs for op in operators)
        self.matrices, self.active = _column(op.matrices for op in operators), _column(op.active for op in operators)
        self.weights = _column(op.outputs * op.inputs for op in operators)
        self.size, self.scaled, nested, codebook = np.array([op.packing for op in operators], dtype=float).T
        self.nested, self.nested_unpacking = nested + codebook, nested + _CODEBOOK_RATIO * codebook
        self.by_vector = np.array([op.by_vector for op in operators])
        self.routed = self.active < self.matrices
        self.by_cublas = np.array([op.build.backend == "cuda" and op.packing == Packing(2) for op in operators])
        self.by_cublas &= device.generation not in NO_MATRIX_UNITS
        self.cublas_rate = 1e6 * _CUBLAS_SHARE * max(device.fp16_tflops or 0, _MATRIX_LANES * _gpu_lanes_tflops(device))
        padding = _column(_ROW_PADDING[op.build.backend] for op in operators)
        self.padded_tokens = np.ceil(self.tokens / padding) * padding
        self.activation_bytes = _column(4 * op.tokens * op.active * (op.inputs + op.outputs) for op in operators)

    def cost(self, c: Constants) -> Cost:
        on, touched = self.on, _touched(self.tokens, self.matrices, self.active, c)
        rows, matrix_bytes = self.tokens * self.active / touched, self.weights * self.size
        # A matrix is read for each tile of rows, and an expert of the vector kernel for each row.
        rereads = np.where(self.by_cublas, 0, np.maximum(rows / _TILE_ROWS - 1, 0))
        by_tiles = rereads * on.constant(c, "reread_share") * on.missed_share(matrix_bytes)
        by_rows = np.where(self.routed, (rows - 1) * on.constant(c, "expert_reread_share"), 0)
        memory_us = touched * matrix_bytes * (1 + np.where(self.by_vector, by_rows, by_tiles)) / on.bytes_rate(c)
        compute_us = np.where(self.by_vector, self._vector_us(c), self._tiled_us(c, touched))
        return _cost(on.launch_us(c, "matmul_us"), memory_us + on.activations_us(c, self.activation_bytes), compute_us)

    def _vector_us(self, c: Constants) -> Array:
        """A dense matrix is unpacked once for all rows, and an expert again for each of its tokens."""
        on = self.on
        unpack = self.scaled * on.constant(c, "unpack_flops") + self.nested_unpacking * on.constant(
            c, "nested_unpack_flops"
        )
        each_weight = np.where(self.routed, self.tokens, 1) * unpack + self.tokens * on.constant(c, "row_flops")
        time_us: Array = self.active * self.weights * each_weight / on.lanes_rate(c)
        return time_us

    def _tiled_us(self, c: Constants, touched: Array) -> Array:
        on = self.on
        routed_rows = self.tokens * self.active / touched + on.constant(c, "expert_rows")
        rows = np.where(self.routed, np.minimum(routed_rows, self.padded_tokens), self.padded_tokens)
        tiles = touched * np.ceil(self.outputs / _TILE_OUTPUTS) * np.ceil(rows / _TILE_ROWS)
        slowdown = 1 + on.constant(c, "idle_tiles") * self.sms / tiles
        slowdown *= 1 + (self.scaled + self.nested) * (on.early_ratio(c, "matmul") - 1)
        slowdown *= 1 + self.nested * (on.constant(c, "nested_matmul_ratio") - 1)
        rate = np.where(self.by_cublas, self.cublas_rate, on.matrix_rate(c) * on.constant(c, "matmul_share"))
        time_us: Array = 2 * touched * rows * self.weights * slowdown / rate
        return time_us


class GgmlAttentionCost(_GgmlCost):
    def __init__(self, operators: Sequence[GgmlAttention], device: Device, timer: Timer) -> None:
        super().__init__(operators, device, timer)
        self.scores = _column(op.scores for op in operators)
        self.flash, self.decodes = np.array([(op.flash, op.decodes) for op in operators]).T

    def cost(self, c: Constants) -> Cost:
        on = self.on
        cache_ratio = np.where(
            self.flash | ~self.decodes, on.constant(c, "cache_ratio"), on.constant(c, "eager_cache_ratio")
        )
        moved = self.bytes * cache_ratio + np.where(self.flash, 0, self.scores * on.constant(c, "score_bytes"))
        flash_share = on.constant(c, "flash_share") / on.early_ratio(c, "flash")
        prompt_rate = on.matrix_rate(c) * np.where(self.flash, flash_share, on.constant(c, "eager_share"))
        rate = np.where(self.decodes, on.lanes_rate(c) * on.constant(c, "decode_attention_share"), prompt_rate)
        return _cost(on.launch_us(c), moved / on.bytes_rate(c), self.flops / rate)


class GgmlCopyCost:
    reads: ClassVar[tuple[Constant, ...]] = (
        Constant("ggml_copy_us", "us", 20, 0.7, "engine", "To stop one processor, copy a little and start another."),
        Constant("ggml_copy_share", "of peak", 0.8, 0.3, "engine", "Of the host link's rate, copying weights.", 1),
        *_ROUTING,
    )

    def __init__(self, operators: Sequence[GgmlCopy], device: Device, timer: Timer) -> None:
        self.least_us = np.zeros(len(operators))
        self.link_us = _column(op.bytes for op in operators) / (device.host_link_gbps * 1e3)
        self.tokens, self.matrices, self.active = np.array(
            [(op.tokens, op.matrices, op.active) for op in operators], float
        ).T

    def cost(self, c: Constants) -> Cost:
        copied = _touched(self.tokens, self.matrices, self.active, c)
        link = self.link_us * copied / self.matrices / c["ggml_copy_share"]
        return Cost(c["ggml_copy_us"] + link, {"latency": c["ggml_copy_us"], "link": link})


GGML_MODELS: dict[type, type[CostModel]] = {
    GgmlMatmul: GgmlMatmulCost,
    GgmlAttention: GgmlAttentionCost,
    GgmlStream: GgmlStreamCost,
    GgmlCopy: GgmlCopyCost,
}
