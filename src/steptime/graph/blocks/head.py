"""The two ends of a model: the embeddings, and the final norm with the logits that generation samples from."""

from steptime.graph.batch import Batch
from steptime.graph.blocks.collectives import trace_gather, trace_sum
from steptime.graph.blocks.linear import AUTOCAST
from steptime.graph.blocks.matmul import product_launches
from steptime.graph.blocks.norm import trace_norm
from steptime.graph.blocks.pointwise import trace_dropout
from steptime.graph.footprint import Bytes
from steptime.graph.graph import Launch
from steptime.graph.launches import TokenStream
from steptime.graph.setup import PassSetup
from steptime.graph.storage import head_of
from steptime.graph.tape import KernelRow, Tape, stream_launches
from steptime.ops.gemm import Gemm
from steptime.spec.architecture import Architecture
from steptime.spec.blocks import Linear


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


def trace_sampling(tape: Tape, model: Architecture) -> None:
    """Logits for the last position of each sequence, and a greedy choice among them."""
    tape.forward.by_batch(_sample, tape.setup, head_of(model))


def _sample(batch: Batch, setup: PassSetup, head: Linear) -> list[Launch]:
    gemm, parallel = Gemm(batch.sequences, head.outputs, head.inputs, setup.matmul), setup.parallel
    launches = product_launches(setup, "lm_head", gemm, setup.storage.stored("head", head))
    logits = batch.sequences * head.outputs * parallel.tp
    if parallel.tp > 1:
        launches.append(Launch(parallel.collective("tp", "all_gather", logits * setup.size), "all_gather"))
    choose = KernelRow("widen, choose, advance", reads=4, access="reduction", calls=setup.kernels.sampling)
    return launches + stream_launches("sampling", logits, choose)
