"""The kernels of ggml, llama.cpp's library, which run on any of its backends and so have cost models of their own."""

from typing import NamedTuple

GGML_BACKENDS = ("cuda", "metal", "rocm", "vulkan", "cpu")
#: Generations of GPU.
NO_MATRIX_UNITS = ("pascal", "rdna2")


class Build(NamedTuple):
    """The code that a kernel runs in."""

    backend: str
    #: From before the autumn of 2025, when the GPU backends fused kernels and AMD's were tuned.
    is_early: bool = False
    #: For the CPU: its RAM's datasheet bandwidth, where the case gives it.
    ram_gbps: float | None = None


class Packing(NamedTuple):
    """How a matmul's weights are stored, on average over its layers."""

    #: Bytes for each weight.
    size: float
    #: The share of the weights in each of `TensorType.coding`.
    scaled: float = 0
    nested: float = 0
    codebook: float = 0


class GgmlMatmul(NamedTuple):
    """Each of `tokens` rows is multiplied by `active` of the `matrices`, which are [inputs, outputs]."""

    build: Build
    tokens: float
    outputs: int
    inputs: int
    packing: Packing
    #: The matrix-vector kernel, which handles a few rows with no matrix units.
    by_vector: bool
    matrices: int = 1
    active: int = 1

    @property
    def flops(self) -> float:
        return 2.0 * self.tokens * self.active * self.outputs * self.inputs

    @property
    def bytes(self) -> float:
        """With as many matrices read as could be."""
        return min(self.matrices, self.tokens * self.active) * self.outputs * self.inputs * self.packing.size


class GgmlAttention(NamedTuple):
    build: Build
    #: Query-key pairs that are computed, over all heads.
    scores: float
    #: Multiply-adds for each score.
    width: int
    #: The cache that is read, at 16 bits a value or more.
    bytes: float
    flash: bool
    decodes: bool

    @property
    def flops(self) -> float:
        return 2 * self.scores * self.width


class GgmlStream(NamedTuple):
    """A memory-bound kernel."""

    build: Build
    bytes: float
    flops: float = 0.0


class GgmlCopy(NamedTuple):
    """A copy to or from a GPU, which both sides wait for. Of routed experts, only those that get a token are copied."""

    bytes: float
    tokens: float = 1
    matrices: int = 1
    active: int = 1
    flops: float = 0.0


GgmlKernel = GgmlMatmul | GgmlAttention | GgmlStream | GgmlCopy
