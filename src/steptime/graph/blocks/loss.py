"""The LM head and cross-entropy in training: on all the logits at once, or a chunk of tokens at a time."""

from dataclasses import replace
from math import ceil, log2
from typing import NamedTuple

from steptime.graph.blocks.matmul import trace_matmul
from steptime.graph.launches import Program
from steptime.graph.setup import PassSetup
from steptime.graph.tape import KernelRow, Tape
from steptime.spec.architecture import Architecture

# The chunked loss of TRL before 1.20 takes this many tokens at a time.
LOSS_CHUNK_TOKENS = 256
# Since then it works on tiles of tokens by words (kernels/chunked_logprob.py).
_TILE_TOKENS, _TILE_WORDS = 4096, 32768
# Unsloth allows 16 bytes a logit in at most 4 GiB, and cuts the tokens into a multiple of 4 chunks.
_BUDGETED_LOGITS, _BUDGETED_MULTIPLE = 4 * 2**30 / 16, 4
# torchtune's CEWithChunkedOutputLoss, which Axolotl copies, widens an eighth of the logits at a time.
_SPLITS = 8
#: Those that hold all the logits at once.
WHOLE_LOSSES = ("plain", "in_place", "shifted", "split")
# These make their gradients in the forward pass, and those compute the logits again in the backward pass.
_EARLY_GRADIENTS, _RECOMPUTED = ("fused", "budgeted"), ("chunked", "tiled")
# Elementwise kernels between the LM head and the loss: a division, or a division, tanh and product.
_LOGIT_KERNELS = {"plain": 0, "scaled": 1, "softcap": 3}


class LogitBytes(NamedTuple):
    """Held at the peak of the forward pass, and of the backward pass."""

    forward: float
    backward: float


class LossPass(NamedTuple):
    #: plain, in_place, shifted, split, chunked, tiled, fused or budgeted.
    kind: str
    model: Architecture
    #: The kernels for one chunk.
    forward: Program
    backward: Program
    each_logit: LogitBytes
    #: A chunk's weight gradient and the running sum that it is added to.
    summing_bytes: float
    #: Of a batch's tokens, those that reach the LM head.
    token_share: float = 1

    def chunk_tokens(self, tokens: int) -> int:
        if self.kind in WHOLE_LOSSES:
            return tokens
        if self.kind in _RECOMPUTED:
            return min(tokens, LOSS_CHUNK_TOKENS if self.kind == "chunked" else _TILE_TOKENS)
        if self.kind == "budgeted":
            needed = tokens * self.model.vocab / _BUDGETED_LOGITS
            return tokens if needed <= 1 else ceil(tokens / (_BUDGETED_MULTIPLE * ceil(needed / _BUDGETED_MULTIPLE)))
        # Liger's fused_linear_cross_entropy.py keeps a chunk of logits about as large as the hidden states.
        return min(tokens, 1 << ceil(log2(ceil(tokens / ceil(self.model.vocab / self.model.hidden)))))

    def held_bytes(self, tokens: int) -> LogitBytes:
        words = _TILE_WORDS if self.kind == "tiled" else self.model.vocab
        logits = self.chunk_tokens(tokens) * words
        early_sum = self.summing_bytes if self.kind in _EARLY_GRADIENTS else 0
        # The tiled loss sums its input's gradient in fp32.
        input_sum = 4 * tokens * self.model.hidden if self.kind == "tiled" else 0
        return LogitBytes(
            self.each_logit.forward * logits + early_sum,
            self.each_logit.backward * logits + self.summing_bytes + input_sum,
        )


def trace_loss(model: Architecture, setup: PassSetup, kind: str) -> LossPass:
    if kind == "score":
        # A reward model's head gives one number for each token.
        model, kind = replace(model, vocab=1), "plain"
    tape, weights = Tape(setup), model.vocab * model.hidden
    width = _TILE_WORDS if kind == "tiled" else model.vocab
    for start in range(0, model.vocab, width):
        words = min(width, model.vocab - start)
        trace_matmul(tape, "lm_head", words, model.hidden, setup.plain_matmul, trains=setup.trains_head)
    tape.forward.tiny("loss", 2)
    each_logit = _trace_cross_entropy(tape, model, kind)
    summing_bytes = 0.0
    if kind not in WHOLE_LOSSES and setup.trains_head:
        size = tape.weight_size
        tape.backward.on_weights("lm_head", weights, KernelRow("add the chunk's gradient", 2 * size, size))
        # The tiled loss sums in fp32, and narrows that at the end.
        summing_bytes = weights * (4 + (size if size < 4 else 0)) if kind == "tiled" else 2 * weights * size
    replayed = tape.forward.records if kind in _RECOMPUTED else []
    forward, backward = Program(tape.forward.records), Program(replayed + tape.backward.records)
    return LossPass(kind, model, forward, backward, each_logit, summing_bytes)


def evaluation_logit_bytes(model: Architecture, setup: PassSetup, tokens: int) -> float:
    """The logits, their fp32 copy and its log-softmax. Trainers ask for logits even when the loss is fused."""
    narrow_copy = 0 if setup.size == 4 else setup.size
    return tokens * model.vocab * (narrow_copy + 4 + 4)


def _trace_cross_entropy(tape: Tape, model: Architecture, kind: str) -> LogitBytes:
    size, vocab = tape.size, model.vocab
    if kind == "tiled":
        tape.forward.streams("loss", vocab, KernelRow("fold into the log-sum-exp", size, access="reduction"))
        tape.backward.streams("loss", vocab, KernelRow("overwrite with the gradient", writes=size))
        return LogitBytes(size, size)
    if kind == "fused":
        # Chunks overlap by one, so two are live.
        tape.forward.streams("loss", vocab, KernelRow("read twice, write the gradient", 2 * size, size, "reduction"))
        return LogitBytes(2 * size, 2 * size)
    if kind == "shifted":
        # nanotron's sharded_cross_entropy is the next one with each operator apart, and subtracts into a second copy.
        copies = (KernelRow("widen", size, 4, "strided"), KernelRow("subtract the maximum; divide", 4, 4, "strided", 2))
        tape.forward.streams("loss", vocab, *copies, KernelRow("maximum; sum", 4, access="reduction", calls=2))
        tape.forward.streams("loss", vocab, KernelRow("exponentiate", 4, 4))
        tape.backward.streams(
            "loss", vocab, KernelRow("scale", 4, 4, "strided"), KernelRow("narrow", 4, size, "strided")
        )
        return LogitBytes(size + 2 * 4, size + 4)
    if kind == "in_place":
        # Megatron's vocab_parallel_cross_entropy turns one fp32 copy into the softmax, and then into the gradient.
        widen = KernelRow("widen and subtract the maximum", size, 4)
        sums = (KernelRow("maximum", size, access="reduction"), KernelRow("exponentiate and sum", 4, 4, "reduction"))
        tape.forward.streams("loss", vocab, widen, *sums, KernelRow("divide", 4, 4))
        tape.backward.streams("loss", vocab, KernelRow("scale and narrow", 4, size))
        return LogitBytes(size + 4, size + 4)
    if kind == "budgeted" or (tape.kernels.compiled and not tape.kernels.eager_loss):
        tape.forward.streams("loss", vocab, KernelRow("log-sum-exp", size, access="reduction"))
        tape.backward.streams("loss", vocab, KernelRow("gradient", size, size, "reduction"))
        return LogitBytes(size, size * (1 + 1 / _SPLITS)) if kind == "split" else LogitBytes(2 * size, 3 * size)
    tape.both("loss", vocab, KernelRow("scale or cap", size, size, calls=_LOGIT_KERNELS[model.logits]))
    wide_copy = 0 if size == 4 else 4
    if wide_copy:
        tape.both("loss", vocab, KernelRow("cast", size, 4, "strided"))
    # log_softmax reads a long row twice, since the row does not fit in shared memory.
    tape.forward.streams("loss", vocab, KernelRow("log_softmax", reads=8, writes=4, access="reduction"))
    zeros = KernelRow("zeros for the label's gradient", writes=4)
    tape.backward.streams("loss", vocab, zeros, KernelRow("log_softmax's gradient", 12, 4, "reduction"))
    if kind == "split":
        return LogitBytes(size + 4 + wide_copy / _SPLITS, 4 + 2 * 4 / _SPLITS)
    # Beside the logits live the log-softmax and, in backward, two fp32 gradients.
    logits = 2 * size if model.logits == "softcap" else size
    kept = logits if tape.kernels.keeps_logits else logits - size
    return LogitBytes(logits + wide_copy + 4, kept + 4 + 2 * 4)
