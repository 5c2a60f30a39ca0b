"""The transfers that join the shards of a block."""

from steptime.graph.graph import Launch
from steptime.graph.parallel import Axis
from steptime.graph.setup import PassSetup
from steptime.graph.tape import Tape


def trace_sum(tape: Tape, hidden: int) -> None:
    """Tensor parallelism leaves each GPU a partial sum of a block's output, and of its input's gradient."""
    if tape.setup.parallel.tp > 1:
        for direction in (tape.forward, tape.backward):
            direction.by_tokens(collective_launches, tape.setup, "tp", "all_reduce", hidden * tape.size)


def collective_launches(tokens: float, setup: PassSetup, axis: Axis, op: str, token_bytes: float) -> list[Launch]:
    library = setup.kernels.all_reduce if op == "all_reduce" else "nccl"
    return [Launch(setup.parallel.collective(axis, op, tokens * token_bytes, library), op)]


def trace_expert_exchange(tape: Tape, rows_per_token: float, hidden: int, active: int) -> None:
    """Tokens travel to experts that several replicas share, or their results come back. Call it once for each way."""
    setup, parallel = tape.setup, tape.setup.parallel
    if not parallel.shares_experts:
        return
    for direction in (tape.forward, tape.backward):
        if parallel.ep > 1:
            direction.by_tokens(_all_to_all, setup, rows_per_token / parallel.etp * hidden * tape.size, active)
        if parallel.etp > 1:
            # Every part of an expert needs all its rows. The sum on the way back moves the same bytes.
            gathered = rows_per_token if parallel.ep > 1 else parallel.etp / parallel.tp
            direction.by_tokens(collective_launches, setup, "etp", "all_gather", gathered * hidden * tape.size)


def _all_to_all(tokens: float, setup: PassSetup, token_bytes: float, active: int) -> list[Launch]:
    return [
        Launch(
            setup.parallel.collective("ep", "all_to_all", tokens * token_bytes)._replace(fanout=active), "all_to_all"
        )
    ]
