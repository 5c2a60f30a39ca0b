"""Activation checkpointing: which of a layer's kernels run again in the backward pass, and what it keeps meanwhile."""

from typing import Literal, NamedTuple

from steptime.graph.footprint import Bytes
from steptime.graph.launches import Deferred, Recorded
from steptime.graph.tape import Tape
from steptime.ops.collective import Collective
from steptime.ops.gemm import Gemm

#: until_saved: torch's non-reentrant checkpoint, which stops at the last saved tensor. whole: the entire layer.
#: attention: only the scores (Korthikanti et al. 2022, section 5). alternate_matmuls: torchtitan's policy.
Recompute = Literal["none", "until_saved", "whole", "attention", "alternate_matmuls"]


class RecomputeSplit(NamedTuple):
    """One tape's forward kernels, split by whether they run again."""

    replayed: list[Recorded]
    skipped: list[Recorded]
    kept: Bytes


def checkpoint(tape: Tape, policy: Recompute, input_bytes: Bytes) -> RecomputeSplit:
    records, saved = tape.forward.records, tape.footprint.saved
    match policy:
        case "none":
            return RecomputeSplit([], records, saved)
        case "until_saved":
            return RecomputeSplit(records[: tape.replayed], records[tape.replayed :], input_bytes)
        case "whole":
            return RecomputeSplit(records, [], input_bytes)
        case "attention":
            scores = [record for record in records if _mixes_tokens(record)]
            others = [record for record in records if not _mixes_tokens(record)]
            return RecomputeSplit(scores, others, Bytes(saved.token, fixed=saved.fixed))
        case "alternate_matmuls":
            return _alternate_matmuls(tape, input_bytes)


def _alternate_matmuls(tape: Tape, input_bytes: Bytes) -> RecomputeSplit:
    """Keeps the output of attention, of every other matmul, and of reduce-scatters and all-to-alls.

    All else runs again, all-reduces included, as far as the last saved tensor.
    """
    replayed: list[Recorded] = []
    skipped: list[Recorded] = []
    kept_values, matmuls, after_attention = 0.0, 0, False
    for place, record in enumerate(tape.forward.records):
        keeps = _mixes_tokens(record) or _is_collective(record, "reduce_scatter", "all_to_all")
        if isinstance(gemm := record.work, Gemm):
            keeps, matmuls = matmuls % 2 == 0, matmuls + 1
            # Attention's output is the next matmul's input.
            kept_values += (gemm.n if keeps else 0) + (gemm.k if after_attention else 0)
            after_attention = False
        after_attention = after_attention or _mixes_tokens(record)
        (skipped if keeps or place >= tape.replayed else replayed).append(record)
    sums = sum(1 for record in tape.forward.records if _is_collective(record, "reduce_scatter"))
    return RecomputeSplit(replayed, skipped, input_bytes * (1 + sums) + Bytes(kept_values * tape.size))


def _is_collective(record: Recorded, *ops: str) -> bool:
    return isinstance(record.work, Collective) and record.work.op in ops


def _mixes_tokens(record: Recorded) -> bool:
    return isinstance(record.work, Deferred) and not record.work.by_tokens
