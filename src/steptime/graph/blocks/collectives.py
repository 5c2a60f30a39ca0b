"""The transfers that join the shards of a block."""

from steptime.graph.parallel import Axis
from steptime.graph.tape import KernelRow, Recorder, Tape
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
        values, outputs = 2 * mixer.kv_heads * mixer.head_dim, mixer.heads * mixer.head_dim
    elif isinstance(mixer, LatentAttention):
        values, outputs = mixer.heads * (mixer.nope_dim + mixer.rope_dim + mixer.v_dim), mixer.heads * mixer.v_dim
    else:
        # A scan trades its share of the tokens for a share of the heads, and back.
        for direction in (tape.forward, tape.backward):
            _record(tape, direction, "cp", "all_to_all", mixer.heads * mixer.head_dim * tape.size, calls=2)
        return
    token_bytes = ranks * values * tape.size
    _record(tape, tape.forward, "cp", "all_gather", token_bytes)
    _record(tape, tape.backward, "cp", "all_gather", token_bytes)
    fused = "cp" in tape.kernels.overlapped_axes
    # torch sums the keys' gradients in fp32 as they travel.
    _record(tape, tape.backward, "cp", "reduce_scatter", token_bytes if fused else ranks * values * 4)
    _trace_ring_merges(tape, outputs, values, fused=fused)


def _trace_ring_merges(tape: Tape, outputs: int, key_values: int, *, fused: bool) -> None:
    """Attention runs once for each rank's keys, and each partial result joins a running one in fp32."""
    size, steps = tape.size, tape.setup.parallel.cp
    if fused:
        forward = backward = [KernelRow("rescale and add", size + 4, 4, calls=steps)]
    else:
        # _SDPAMerger in torch's _context_parallel/_attention.py.
        widen = KernelRow("widen", size, 4, "strided", steps)
        merge = KernelRow(
            "difference, weigh, subtract, copy back", reads=7, writes=4, access="strided", calls=4 * steps
        )
        add = KernelRow("add to the fp32 sum", size + 4, 4, "strided", steps)
        forward, backward = [widen, merge], [add, KernelRow("join the halves, or pack to send", 4, 4, "strided", steps)]
    tape.forward.streams("attention", outputs, *forward)
    tape.backward.streams("attention", outputs, *backward)
    tape.backward.streams("attention", key_values, *backward)
    # Every further call of the backward kernel repeats the passes around its main loop (flash_bwd_preprocess_kernel.h).
    around = (
        KernelRow("output times its gradient, and clear the fp32 sum", 2 * size, 4, "reduction", steps - 1),
        KernelRow("narrow the queries' gradient", 4, size, calls=steps - 1),
        KernelRow("sum each query head's key and value gradients", 2 * size, access="reduction", calls=steps - 1),
    )
    tape.backward.streams("attention", outputs, *around)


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
    setup, kernels = tape.setup, tape.kernels
    collective = setup.parallel.collective(axis, op, token_bytes, kernels.all_reduce if op == "all_reduce" else "nccl")
    exposed_by = _EXPOSED_BY[axis] if axis in kernels.overlapped_axes else None
    # A training step has several axes, and its explanation tells them apart.
    role = f"{axis} {op}" if setup.training else op
    direction.record(role, collective._replace(fanout=fanout, exposed_by=exposed_by), calls)
