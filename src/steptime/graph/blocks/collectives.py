"""The transfers that join the shards of a block."""

from steptime.graph.graph import Launch
from steptime.graph.launches import Deferred
from steptime.graph.parallel import Axis
from steptime.graph.setup import PassSetup
from steptime.graph.tape import Recorder, Tape
from steptime.spec.blocks import Attention, LatentAttention, Mixer

_EXPOSED_BY = {"tp": "tp_exposed_share", "cp": "cp_exposed_share"}


def trace_gather(tape: Tape, hidden: int) -> None:
    """Before a block. Each tensor-parallel rank needs every token, and finds only part of their gradients."""
    parallel, token_bytes = tape.setup.parallel, hidden * tape.size
    if parallel.tp == 1:
        return
    if not parallel.sequence_parallel:
        _record(tape, tape.backward, "tp", "all_reduce", token_bytes)
        return
    _record(tape, tape.forward, "tp", "all_gather", token_bytes)
    _record(tape, tape.backward, "tp", "reduce_scatter", token_bytes)
    if tape.kernels.regathers_input and tape.setup.trains_weights:
        _record(tape, tape.backward, "tp", "all_gather", token_bytes)
        tape.saved_input_share = 1 / parallel.tp


def trace_sum(tape: Tape, hidden: int) -> None:
    """After a block. Each tensor-parallel rank has a partial sum of its output."""
    parallel, token_bytes = tape.setup.parallel, hidden * tape.size
    if parallel.tp == 1:
        return
    if parallel.sequence_parallel:
        _record(tape, tape.forward, "tp", "reduce_scatter", token_bytes)
        _record(tape, tape.backward, "tp", "all_gather", token_bytes)
    else:
        _record(tape, tape.forward, "tp", "all_reduce", token_bytes)


def trace_context_exchange(tape: Tape, mixer: Mixer) -> None:
    """Keys and values pass every context-parallel rank in both passes, and their gradients come back (Liu et al. 2023).

    A ring moves the same bytes as a gather.
    """
    ranks = tape.setup.parallel.cp
    if ranks == 1:
        return
    if isinstance(mixer, Attention):
        values = 2 * mixer.kv_heads * mixer.head_dim
    elif isinstance(mixer, LatentAttention):
        values = mixer.heads * (mixer.nope_dim + mixer.rope_dim + mixer.v_dim)
    else:
        # A scan trades its share of the tokens for a share of the heads, and back.
        for direction in (tape.forward, tape.backward):
            _record(tape, direction, "cp", "all_to_all", mixer.heads * mixer.head_dim * tape.size, calls=2)
        return
    token_bytes = ranks * values * tape.size
    _record(tape, tape.forward, "cp", "all_gather", token_bytes)
    _record(tape, tape.backward, "cp", "all_gather", token_bytes)
    _record(tape, tape.backward, "cp", "reduce_scatter", token_bytes)


def trace_expert_exchange(tape: Tape, rows_per_token: float, hidden: int, active: int) -> None:
    """Tokens travel to experts that several replicas share, or their results come back. Call it once for each way."""
    parallel, row_bytes = tape.setup.parallel, hidden * tape.size
    if not parallel.shares_experts:
        return
    for direction in (tape.forward, tape.backward):
        if parallel.ep > 1:
            _record(tape, direction, "ep", "all_to_all", rows_per_token / parallel.etp * row_bytes, fanout=active)
        if parallel.etp > 1:
            # Every part of an expert needs all its rows. The sum on the way back moves the same bytes.
            rows = rows_per_token if parallel.ep > 1 else parallel.etp / parallel.tp
            _record(tape, direction, "etp", "all_gather", rows * row_bytes)


def _record(
    tape: Tape, direction: Recorder, axis: Axis, op: str, token_bytes: float, calls: int = 1, fanout: int = 1
) -> None:
    direction.record(op, Deferred(_launches, (tape.setup, axis, op, token_bytes, fanout), by_tokens=True), calls)


def _launches(tokens: float, setup: PassSetup, axis: Axis, op: str, token_bytes: float, fanout: int) -> list[Launch]:
    kernels = setup.kernels
    collective = setup.parallel.collective(
        axis, op, tokens * token_bytes, kernels.all_reduce if op == "all_reduce" else "nccl"
    )
    exposed_by = _EXPOSED_BY[axis] if axis in kernels.overlapped_axes else None
    # A training step has several axes, and its explanation tells them apart.
    return [Launch(collective._replace(fanout=fanout, exposed_by=exposed_by), f"{axis} {op}" if setup.training else op)]
