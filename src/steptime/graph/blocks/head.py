"""The two ends of a model: the embeddings, and the final norm with the logits that generation samples from."""

from steptime.graph.blocks.collectives import trace_gather, trace_sum
from steptime.graph.blocks.linear import AUTOCAST
from steptime.graph.blocks.matmul import packed, product_of_tokens
from steptime.graph.blocks.norm import trace_norm
from steptime.graph.blocks.pointwise import trace_dropout
from steptime.graph.footprint import Bytes
from steptime.graph.launches import Program, TokenStream
from steptime.graph.setup import PassSetup
from steptime.graph.storage import head_of
from steptime.graph.tape import KernelRow, Tape
from steptime.ops.gemm import Gemm
from steptime.spec.architecture import Architecture


def trace_embedding(tape: Tape, model: Architecture) -> None:
    size, tables = tape.weight_size, 2 if model.learned_positions else 1
    tape.forward.streams("embedding", model.hidden, KernelRow("look up", size, size, "strided", tables))
    tape.forward.tiny("embedding", tape.kernels.bookkeeping)
    trace_sum(tape, model.hidden)
    if tape.setup.trains_weights:
        tape.backward.streams("embedding", model.hidden, KernelRow("scatter", 2 * size, size, "strided", tables))
        # The table's gradient is dense: it is zeroed, and when tied it is added to the LM head's.
        table = model.vocab * model.hidden * size
        tape.backward.record("embedding", TokenStream(0, table, new_share=1))
        if model.tied:
            tape.backward.record("embedding", TokenStream(0, 3 * table, new_share=1 / 3))
    if model.embedding_dropout:
        trace_dropout(tape, model.hidden, size)


def trace_final_norm(tape: Tape, model: Architecture) -> None:
    """With autocast's copy of the LM head's weight."""
    trace_norm(tape, model.norm, tape.setup.parallel.token_share, model.hidden, tape.weight_size)
    if tape.setup.training:
        trace_gather(tape, model.hidden)
    if tape.weight_size != tape.size:
        weights = model.vocab * model.hidden
        tape.forward.on_weights("cast", weights, AUTOCAST)
        if tape.setup.trains_weights:
            tape.backward.on_weights("cast", weights, AUTOCAST)
        tape.hold(saved=Bytes(fixed=weights * tape.size))


def sampling_program(model: Architecture, setup: PassSetup) -> Program:
    """Logits for the last position of one sequence, and a greedy choice among them."""
    tape, head, parallel = Tape(setup), head_of(model), setup.parallel
    gemm, stored = Gemm(1, head.outputs, head.inputs, setup.matmul), setup.storage.stored("head", head)
    if setup.storage.unpacking.covers(stored):
        tape.forward.by_tokens("lm_head", product_of_tokens, setup, "lm_head", gemm, stored)
    else:
        tape.forward.record("lm_head", packed(setup, gemm, stored))
    logits = head.outputs * parallel.tp
    if parallel.tp > 1:
        tape.forward.record("all_gather", parallel.collective("tp", "all_gather", logits * setup.size))
    choose = KernelRow("widen, choose, advance", reads=4, access="reduction", calls=setup.kernels.sampling)
    tape.forward.streams("sampling", logits, choose)
    return Program(tape.forward.records)
