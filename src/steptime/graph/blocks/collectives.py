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
