"""What samples shorter than the cap do to a batch."""

from math import ceil
from statistics import NormalDist
from typing import NamedTuple

from steptime.graph.batch import Batch, Sequences
from steptime.spec.case import Train

# Only the mean length is known, so the standard deviation is taken as this share of it.
LENGTH_SPREAD = 0.5


class Lengths(NamedTuple):
    #: Positions that a typical row computes, padding included.
    row: int
    #: Tokens of a row that are not padding.
    real: float
    #: The length of a sample.
    sample: float
    #: Rows hold padding or several samples.
    ragged: bool

    def batch(self, rows: int, context_parallel: int) -> Batch:
        # A window of half a sample lets through as many pairs as causal attention within each sample.
        reach = ceil(self.sample / 2) if self.ragged and self.sample < self.row else None
        return split_context(rows, self.row, context_parallel, reach)


def split_context(rows: int, length: int, ranks: int, packed_reach: int | None = None) -> Batch:
    """One rank's part. It has an early and a late piece of each row, which see as many keys as a middle one."""
    own = ceil(length / ranks)
    return Batch(Sequences(rows, own, (length - own) // 2, packed_reach=packed_reach))


def lengths_of(case: Train, row_multiple: int = 1) -> Lengths:
    mean = case.mean_seq
    if mean is None or mean == case.seq:
        return Lengths(case.seq, case.seq, case.seq, ragged=False)
    if case.packing:
        return Lengths(case.seq, case.seq, mean, ragged=True)
    # A batch is padded to its longest sample, and GPUs that step together wait for the longest of all.
    # The expected maximum of normal draws is Blom's (1958) approximation.
    draws = min(case.batch * case.data_parallel, 10**9)
    longest = mean * (1 + LENGTH_SPREAD * NormalDist().inv_cdf((draws - 0.375) / (draws + 0.25)))
    row = min(case.seq, ceil(longest / row_multiple) * row_multiple)
    return Lengths(row, mean, mean, ragged=case.batch > 1 or row_multiple > 1)
