"""Scores, softmax and weighted values through torch: a fused kernel where SDPA has one, and else plain matmuls."""

from typing import NamedTuple

from steptime.graph.batch import Batch, Sequences
from steptime.graph.blocks.linear import AUTOCAST
from steptime.graph.footprint import Bytes
from steptime.graph.graph import Launch
from steptime.graph.setup import Kernels, PassSetup, attention_blocks
from steptime.graph.tape import KernelRow, Tape, stream_launches
from steptime.ops.attention import FusedAttention
from steptime.ops.gemm import Gemm
from steptime.spec.architecture import Architecture

FLASH_MAX_HEAD_DIM = 256
# The widest head for which SDPA lets cuDNN run a backward pass on every GPU.
CUDNN_MAX_HEAD_DIM = 128
_OWN_INTERFACES = {"flash": "flash2", "flash3": "flash3", "cudnn": "cudnn"}


class Heads(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    v_dim: int
    window: int | None = None
    dropout: bool = False
    #: The mask depends on the data, so the kernel must read it.
    sparse: bool = False
    bidirectional: bool = False
    softcap: bool = False
    sinks: bool = False
    narrow_softmax: bool = False

    def kv_len(self, group: Sequences) -> int:
        """The cache of a sliding layer holds only its window."""
        return min(group.kv_len(), group.new_tokens + self.window - 1) if self.window else group.kv_len()


class _Choice(NamedTuple):
    #: flash2, flash3, cudnn, efficient, math or eager.
    kernel: str
    reads_mask: bool

    @property
    def repeats_keys(self) -> bool:
        """transformers hands SDPA grouped keys only when there is no mask, and not every kernel takes them."""
        return self.reads_mask or self.kernel in ("efficient", "math")


def trace_scores(tape: Tape, heads: Heads) -> bool:
    """Returns whether the output is saved for the backward pass."""
    setup, size = tape.setup, tape.size
    choice = _choose_kernel(setup, heads)
    kv_heads = heads.kv_heads
    if choice.repeats_keys and kv_heads < heads.heads:
        kv_heads = heads.heads
        tape.forward.by_batch(_repeat_keys, heads, size, choice, False)
        tape.backward.by_batch(_repeat_keys, heads, size, choice, True)
    if tape.weight_size != size and not tape.kernels.compiled:
        tape.both("cast", (heads.heads + kv_heads) * heads.head_dim / 2, AUTOCAST._replace(calls=2))
    if choice.kernel in ("eager", "math"):
        _trace_unfused(tape, heads, "fp32" if choice.kernel == "math" else setup.plain_matmul)
        return False
    tape.forward.by_batch(_fused, setup, heads, choice, False)
    tape.backward.by_batch(_fused, setup, heads, choice, True)
    width = heads.head_dim + heads.v_dim
    tensors = Bytes((heads.heads + kv_heads) * width * size, pair=size if choice.reads_mask else 0)
    # The backward kernel sums the queries' gradient in fp32, and writes a key and value gradient for every query head.
    scratch = heads.heads * (4 * heads.head_dim + 2 * width * size)
    log_sum_exp = Bytes(4 * heads.heads)
    tape.hold(saved=tensors + log_sum_exp, live=tensors, scratch=scratch)
    return True


def trace_copy_back(tape: Tape, width: int) -> None:
    """A fused kernel's output has the queries' layout. When that is by head, the output projection needs a copy."""
    tape.forward.streams("attention", width, KernelRow("transpose", tape.size, tape.size, "strided"))


def may_pick_cudnn(model: Architecture, kernels: Kernels) -> bool:
    if not (kernels.attention == "sdpa" and kernels.prefers_cudnn):
        return False
    return any(block.head_dim <= CUDNN_MAX_HEAD_DIM for block in attention_blocks(model))


def _choose_kernel(setup: PassSetup, heads: Heads) -> _Choice:
    """As in transformers' sdpa_attention.py and torch's sdp_utils.cpp."""
    asked, narrow = setup.kernels.attention, heads.head_dim <= FLASH_MAX_HEAD_DIM
    if asked == "eager":
        return _Choice("eager", reads_mask=True)
    if asked in _OWN_INTERFACES and narrow and not heads.sparse:
        return _Choice(_OWN_INTERFACES[asked], reads_mask=False)
    cudnn = setup.kernels.prefers_cudnn and heads.head_dim <= CUDNN_MAX_HEAD_DIM
    if setup.masked or heads.sparse or (heads.window is not None and heads.window <= setup.filled_window):
        return _Choice("cudnn" if cudnn else "efficient", reads_mask=True)
    if cudnn:
        return _Choice("cudnn", reads_mask=False)
    if not narrow or heads.head_dim != heads.v_dim:
        return _Choice("efficient", reads_mask=False)
    if setup.kernels.has_flash:
        return _Choice("flash2", reads_mask=False)
    # Only the flash and math kernels take grouped keys.
    return _Choice("efficient" if heads.heads == heads.kv_heads else "math", reads_mask=False)


def _takes_grouped_keys(choice: _Choice, group: Sequences) -> bool:
    return not choice.repeats_keys or (choice.kernel == "efficient" and group.new_tokens == 1)


def _repeat_keys(batch: Batch, heads: Heads, size: float, choice: _Choice, backward: bool) -> list[Launch]:
    """Keys and values are each copied for every query head, of which about four share one."""
    keys = sum(group.size * heads.kv_len(group) for group in batch.groups if not _takes_grouped_keys(choice, group))
    row = KernelRow("repeat, or sum the copies", size / 4, size, "reduction" if backward else "strided", calls=2)
    return stream_launches("attention", keys * heads.heads * (heads.head_dim + heads.v_dim) / 2, row) if keys else []


def _fused(batch: Batch, setup: PassSetup, heads: Heads, choice: _Choice, backward: bool) -> list[Launch]:
    launches = []
    for group in batch.groups:
        kv_len, reach = heads.kv_len(group), heads.window or group.packed_reach
        if heads.window and group.packed_reach:
            reach = min(heads.window, group.packed_reach)
        op = FusedAttention(
            group.size,
            heads.heads,
            heads.kv_heads if _takes_grouped_keys(choice, group) else heads.heads,
            heads.head_dim,
            group.new_tokens,
            kv_len,
            setup.plain_matmul,
            causal=not (choice.reads_mask or heads.bidirectional) and group.new_tokens > 1,
            window=None if choice.reads_mask else reach,
            v_dim=None if heads.v_dim == heads.head_dim else heads.v_dim,
            backward=backward,
            kernel=choice.kernel,
        )
        launches.append(Launch(op, "attention"))
        if choice.reads_mask and not backward:
            additive = KernelRow("boolean mask to additive, in every layer", 1, setup.size, "strided")
            launches += stream_launches("attention", group.tokens * kv_len, additive)
    return launches


def _trace_unfused(tape: Tape, heads: Heads, dtype: str) -> None:
    """The score matrix is written out, and its softmax is taken in fp32."""
    size = 4.0 if dtype == "fp32" else tape.size
    for direction, backward in ((tape.forward, False), (tape.backward, True)):
        direction.by_batch(_unfused, heads, dtype, size, _score_rows(tape, heads, size, backward), backward)
    narrow_copy = 0 if size == 4 else size
    saved, scratch = _bytes_for_each_score(tape, heads, size)
    operands = Bytes(heads.heads * (2 * heads.head_dim + heads.v_dim) * size)
    tape.hold(
        saved=Bytes(pair=heads.heads * saved) + operands,
        live=Bytes(pair=heads.heads * (8 + narrow_copy)) + operands,
        scratch=Bytes(pair=heads.heads * scratch),
    )


def _bytes_for_each_score(tape: Tape, heads: Heads, size: float) -> tuple[float, float]:
    """Saved for the backward pass, and its scratch."""
    if tape.kernels.compiled:
        return 2 * size, 2 * size
    dropped = size + 1 if heads.dropout else 0
    if heads.narrow_softmax and tape.weight_size == size:
        return size + dropped, (4 if heads.sinks else 3) * size
    narrow_copy = 0 if size == 4 else size
    # The fp32 softmax, and the probabilities as the values' matmul reads them.
    saved = 4 + (dropped or narrow_copy) + (size if heads.softcap else 0)
    # CUDA's softmax backward holds the fp32 gradient, its product with the output, and the result.
    return saved, 12 - narrow_copy


def _score_rows(tape: Tape, heads: Heads, size: float, backward: bool) -> tuple[tuple[KernelRow, ...], ...]:
    """Kernels over the score matrix, in groups that are priced apart."""
    if tape.kernels.compiled:
        return ((KernelRow("softmax", 2 * size if backward else size, size, "reduction"),),)
    shared = [KernelRow("scale", size, size)]
    if heads.softcap or heads.sinks:
        shared.append(KernelRow("soft cap, or join and drop the sinks", size, size, calls=3))
    if heads.dropout:
        shared.append(KernelRow("dropout", size, size))
    if size != 4:
        shared.append(KernelRow("cast up or down", size, 4, "strided", calls=2))
    if backward:
        return tuple(shared), (KernelRow("times the output", 8, 4), KernelRow("softmax's gradient", 8, 4, "reduction"))
    return tuple(shared), (KernelRow("add the mask", size, size, "strided"), KernelRow("softmax", 4, 4, "reduction"))


def _unfused(
    batch: Batch, heads: Heads, dtype: str, size: float, score_rows: tuple[tuple[KernelRow, ...], ...], backward: bool
) -> list[Launch]:
    launches = []
    for group in batch.groups:
        q_len, kv_len, matrices = group.new_tokens, heads.kv_len(group), group.size * heads.heads
        # Forward: queries by keys, then scores by values. Backward: the same shapes the other way round.
        across, along = (heads.v_dim, heads.head_dim) if backward else (heads.head_dim, heads.v_dim)
        gemms = [Gemm(q_len, kv_len, across, dtype, "nt", matrices), Gemm(q_len, along, kv_len, dtype, "nn", matrices)]
        if backward:
            gemms += [Gemm(kv_len, width, q_len, dtype, "tn", matrices) for width in (across, along)]
        launches += [Launch(gemm, "attention") for gemm in gemms]
        for rows in score_rows:
            launches += stream_launches("attention", matrices * q_len * kv_len, *rows)
        # The matmuls need q, k and v laid out by head, and the output is transposed back.
        mean_operand = matrices * (q_len * heads.head_dim + kv_len * (heads.head_dim + heads.v_dim)) / 3
        launches += stream_launches("attention", mean_operand, KernelRow("transpose", size, size, "strided", calls=4))
    return launches
