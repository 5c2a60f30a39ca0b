"""The LM head and cross-entropy in training: on all the logits at once, or a chunk of tokens at a time."""

from dataclasses import replace
from math import ceil, log2
from typing import NamedTuple

from steptime.graph.blocks.matmul import trace_matmul
from steptime.graph.launches import Program
from steptime.graph.setup import PassSetup
from steptime.graph.tape import KernelRow, Tape
from steptime.spec.architecture import Architecture

# TRL's chunked loss takes this many tokens at a time.
LOSS_CHUNK_TOKENS = 256
#: Those that hold all the logits at once.
WHOLE_LOSSES = ("plain", "in_place")
# Elementwise kernels between the LM head and the loss: a division, or a division, tanh and product.
_LOGIT_KERNELS = {"plain": 0, "scaled": 1, "softcap": 3}


class LogitBytes(NamedTuple):
    """Held at the peak of the forward pass, and of the backward pass."""

    forward: float
    backward: float


class LossPass(NamedTuple):
    #: plain, in_place, chunked or fused.
    kind: str
    model: Architecture
    #: The kernels for one chunk.
    forward: Program
    backward: Program
    each_logit: LogitBytes
    #: A chunk's weight gradient and the running sum that it is added to.
    summing_bytes: float

    def chunk_tokens(self, tokens: int) -> int:
        if self.kind in WHOLE_LOSSES:
            return tokens
        if self.kind == "chunked":
            return min(tokens, LOSS_CHUNK_TOKENS)
        # Liger's fused_linear_cross_entropy.py keeps a chunk of logits about as large as the hidden states.
        return min(tokens, 1 << ceil(log2(ceil(tokens / ceil(self.model.vocab / self.model.hidden)))))

    def held_bytes(self, tokens: int) -> LogitBytes:
        logits = self.chunk_tokens(tokens) * self.model.vocab
        # The fused loss computes its gradients in the forward pass.
        early_sum = self.summing_bytes if self.kind == "fused" else 0
        return LogitBytes(
            self.each_logit.forward * logits + early_sum, self.each_logit.backward * logits + self.summing_bytes
        )


def trace_loss(model: Architecture, setup: PassSetup, kind: str) -> LossPass:
    if kind == "score":
        # A reward model's head gives one number for each token.
        model, kind = replace(model, vocab=1), "plain"
    tape, weights = Tape(setup), model.vocab * model.hidden
    trace_matmul(tape, "lm_head", model.vocab, model.hidden, setup.plain_matmul, trains=setup.trains_weights)
    tape.forward.tiny("loss", 2)
    each_logit = _trace_cross_entropy(tape, model, kind)
    summing_bytes = 0.0
    if kind not in WHOLE_LOSSES and setup.trains_weights:
        size = tape.weight_size
        tape.backward.on_weights("lm_head", weights, KernelRow("add the chunk's gradient", 2 * size, size))
        summing_bytes = 2 * weights * size
    replayed = tape.forward.records if kind == "chunked" else []
    forward, backward = Program(tape.forward.records), Program(replayed + tape.backward.records)
    return LossPass(kind, model, forward, backward, each_logit, summing_bytes)


def evaluation_logit_bytes(model: Architecture, setup: PassSetup, tokens: int) -> float:
    """The logits, their fp32 copy and its log-softmax. Trainers ask for logits even when the loss is fused."""
    narrow_copy = 0 if setup.size == 4 else setup.size
    return tokens * model.vocab * (narrow_copy + 4 + 4)


def _trace_cross_entropy(tape: Tape, model: Architecture, kind: str) -> LogitBytes:
    size, vocab = tape.size, model.vocab
    if kind == "fused":
        # Chunks overlap by one, so two are live.
        tape.forward.streams("loss", vocab, KernelRow("read twice, write the gradient", 2 * size, size, "reduction"))
        return LogitBytes(2 * size, 2 * size)
    if kind == "in_place":
        # Megatron's vocab_parallel_cross_entropy turns one fp32 copy into the softmax, and then into the gradient.
        widen = KernelRow("widen and subtract the maximum", size, 4)
        sums = (KernelRow("maximum", size, access="reduction"), KernelRow("exponentiate and sum", 4, 4, "reduction"))
        tape.forward.streams("loss", vocab, widen, *sums, KernelRow("divide", 4, 4))
        tape.backward.streams("loss", vocab, KernelRow("scale and narrow", 4, size))
        return LogitBytes(size + 4, size + 4)
    if tape.kernels.compiled:
        tape.forward.streams("loss", vocab, KernelRow("log-sum-exp", size, access="reduction"))
        tape.backward.streams("loss", vocab, KernelRow("gradient", size, size, "reduction"))
        return LogitBytes(2 * size, 3 * size)
    tape.both("loss", vocab, KernelRow("scale or cap", size, size, calls=_LOGIT_KERNELS[model.logits]))
    wide_copy = 0 if size == 4 else 4
    if wide_copy:
        tape.both("loss", vocab, KernelRow("cast", size, 4, "strided"))
    # log_softmax reads a long row twice, since the row does not fit in shared memory.
    tape.forward.streams("loss", vocab, KernelRow("log_softmax", reads=8, writes=4, access="reduction"))
    zeros = KernelRow("zeros for the label's gradient", writes=4)
    tape.backward.streams("loss", vocab, zeros, KernelRow("log_softmax's gradient", 12, 4, "reduction"))
    # The logits stay referenced. Beside them live the log-softmax and, in backward, two fp32 gradients.
    logits = 2 * size if model.logits == "softcap" else size
    return LogitBytes(logits + wide_copy + 4, logits + 4 + 2 * 4)
