"""Fused attention, which never writes the score matrix."""

from typing import NamedTuple

from steptime.spec.dtypes import DTYPE_BYTES

# The backward pass has four matmuls to the forward's two, and recomputes the scores (FlashAttention-2, section 4.1).
BACKWARD_FLOPS_RATIO = 2.5


def visible_pairs(q_len: float, kv_len: float, causal: bool, window: int | None = None) -> float:
    """Query-key pairs that the mask lets through. The queries are the last `q_len` of `kv_len` positions."""
    reach = min(kv_len, window or kv_len)
    if not causal:
        return q_len * reach
    return _causal_pairs(kv_len, reach) - (_causal_pairs(kv_len - q_len, reach) if kv_len > q_len else 0)


def _causal_pairs(positions: float, reach: float) -> float:
    """A triangle until the queries see `reach` keys each, and a band from there on."""
    if positions <= reach:
        return positions * (positions + 1) / 2
    return reach * (reach + 1) / 2 + (positions - reach) * reach


class FusedAttention(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    head_dim: int
    q_len: int
    kv_len: int
    dtype: str
    causal: bool = True
    window: int | None = None
    #: Set when values are narrower than keys, as in latent attention.
    v_dim: int | None = None
    kv_dtype: str | None = None
    #: The backward pass alone.
    backward: bool = False
    #: Which implementation runs: flash2 (also SDPA's flash backend), efficient (SDPA's fallback for masks and fp32),
    #: flash3, cudnn, or serving (the best that vLLM and SGLang have for the device, over a paged cache).
    kernel: str = "flash2"
    #: Keys and values are one latent tensor, read once.
    shared_kv: bool = False

    @property
    def flops(self) -> float:
        pairs = self.batch * self.heads * visible_pairs(self.q_len, self.kv_len, self.causal, self.window)
        return (
            2 * pairs * (self.head_dim + (self.v_dim or self.head_dim)) * (BACKWARD_FLOPS_RATIO if self.backward else 1)
        )

    @property
    def bytes(self) -> float:
        """Queries, output and each KV head once; the backward pass moves their gradients too."""
        width = self.head_dim + (self.v_dim or self.head_dim)
        keys = min(self.kv_len, self.window + self.q_len - 1) if self.window else self.kv_len
        queries = self.heads * self.q_len * width * DTYPE_BYTES[self.dtype]
        return self.batch * (queries + self.kv_heads * keys * self.key_bytes) * (2 if self.backward else 1)

    @property
    def key_bytes(self) -> float:
        """One head's key and value at one position."""
        values = 0 if self.shared_kv else self.v_dim or self.head_dim
        return (self.head_dim + values) * DTYPE_BYTES[self.kv_dtype or self.dtype]
