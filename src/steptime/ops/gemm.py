"""Matrix multiplication."""

from typing import NamedTuple

from steptime.spec.dtypes import DTYPE_BYTES


class Gemm(NamedTuple):
    """`batch` products of [m, k] by [k, n] in one kernel, each with its own operands."""

    m: float
    n: int
    k: int
    dtype: str
    layout: str = "nt"
    batch: int = 1
    #: Set when the [k, n] operand is stored quantised and unpacked inside the kernel.
    weight_dtype: str | None = None
    #: The products are those of routed experts, whose rows differ and average `m`.
    uneven: bool = False
    #: Bytes in a weight with its scales, where they are not the usual ones of `weight_dtype`.
    own_weight_size: float | None = None

    @property
    def weight_size(self) -> float:
        return self.own_weight_size or DTYPE_BYTES[self.weight_dtype or self.dtype]

    @property
    def flops(self) -> float:
        return 2.0 * self.batch * self.m * self.n * self.k

    @property
    def bytes(self) -> float:
        """Each operand read once and the output written once. An fp8 product writes 16-bit values."""
        size = DTYPE_BYTES[self.dtype]
        weights = self.k * self.n * self.weight_size
        return self.batch * (self.m * self.k * size + weights + self.m * self.n * max(size, 2))
