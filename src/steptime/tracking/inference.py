"""Decides which of many measured changes are more than noise.

Every number here is the logarithm of one independent run, signed so that larger is worse. A change counts when it
passes two tests, each corrected for the number of cases:

1. A moderated t-test (Smyth 2004), whose variance is shared with cases of the same metric and a similar size.
2. The same statistic against its values when the runs of every case are dealt to the two sides anew, which assumes
   nothing about the shape of the noise (Tusher, Tibshirani and Chu 2001). This is what keeps machines quiet whose runs
   land on one of two levels.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from math import ceil, comb
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtr, stdtrit

Floats = NDArray[np.float64]

#: The share of reported slowdowns that may be false. With nothing changed, the chance of reporting any.
FALSE_DISCOVERY_RATE = 0.05
CONFIDENCE = 0.90
#: Both sides together. Fewer leave a case with next to no measure of its own noise.
MIN_RUNS = 4

_NEIGHBOURS = 16
# Equal readings come from a coarse clock or from rounding more often than from a lack of noise.
_MIN_VARIANCE = 1e-3**2
_POWER = 0.8
_MAX_RUNS_NEEDED = 10_000


class Runs(NamedTuple):
    """One metric of one case, with at least `MIN_RUNS` runs."""

    metric: str
    base: Sequence[float]
    new: Sequence[float]


class Shift(NamedTuple):
    """The mean of new less the mean of base, with its interval."""

    mean: float
    low: float
    high: float
    significant: bool
    #: Of one run.
    deviation: float


@dataclass
class _Block:
    """The cases that have the same numbers of runs, one a row, base runs first."""

    index: NDArray[np.intp]
    values: Floats
    base_runs: int

    def contrast(self, in_new: Floats) -> tuple[Floats, Floats]:
        """The difference of means and the sum of squares within sides, for each case and each row of `in_new`."""
        centred = self.values - self.values.mean(axis=1, keepdims=True)
        difference = centred @ in_new.T * self.scale
        squares = (centred**2).sum(axis=1, keepdims=True) - difference**2 / self.scale
        return difference, np.maximum(squares, 0)

    @property
    def new_runs(self) -> int:
        return int(self.values.shape[1]) - self.base_runs

    @property
    def scale(self) -> float:
        """The variance of a difference of means, over that of one run."""
        return 1 / self.base_runs + 1 / self.new_runs


def estimate_shifts(cases: Sequence[Runs]) -> list[Shift]:
    """Slowdowns and speed-ups are tested as two families, so that only the first spends the risk of a false alarm."""
    if not cases:
        return []
    blocks = _blocks(cases)
    mean, squares, own_df, scale = np.zeros((4, len(cases)))
    for block in blocks:
        as_measured = np.repeat([[0.0, 1.0]], [block.base_runs, block.new_runs], axis=1)
        mean[block.index], squares[block.index] = (part[:, 0] for part in block.contrast(as_measured))
        own_df[block.index], scale[block.index] = block.values.shape[1] - 2, block.scale
    borrowed_squares, borrowed_df = _borrow(cases, squares / own_df)
    df = own_df + borrowed_df
    variance = np.maximum((squares + borrowed_squares) / df, _MIN_VARIANCE)
    error = np.sqrt(variance * scale)

    p_t = stdtr(df, -np.abs(mean) / error)
    p_value = np.maximum(p_t, _relabelled_p(p_t, blocks, borrowed_squares, df))
    significant = _discoveries(np.where(mean > 0, p_value, 1)) | _discoveries(np.where(mean < 0, p_value, 1))
    margin = stdtrit(df, (1 + CONFIDENCE) / 2) * error
    columns = (mean, mean - margin, mean + margin, significant, np.sqrt(variance))
    return [Shift(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]


def group_shift(differences: Sequence[float], groups: int = 1) -> Shift:
    """The common shift of cases with one run a side, each case being one observation of it."""
    values, df = np.array(differences), len(differences) - 1
    mean, variance = float(values.mean()), max(float(values.var(ddof=1)), _MIN_VARIANCE)
    error = (variance / len(values)) ** 0.5
    margin = float(stdtrit(df, (1 + CONFIDENCE) / 2)) * error
    significant = bool(stdtr(df, -abs(mean) / error) <= FALSE_DISCOVERY_RATE / groups)
    return Shift(mean, mean - margin, mean + margin, significant, (variance / 2) ** 0.5)


def runs_needed(deviation: float, change: float, cases: int) -> int:
    """Runs a side that find `change` four times in five, were it the only one among `cases`."""
    z = float(ndtri(1 - FALSE_DISCOVERY_RATE / cases) + ndtri(_POWER))
    # The last term allows for estimating the variance (Guenther 1981).
    return min(ceil(2 * (z * deviation / max(change, 1e-9)) ** 2 + z**2 / 8), _MAX_RUNS_NEEDED)


def _blocks(cases: Sequence[Runs]) -> list[_Block]:
    by_size = defaultdict(list)
    for index, case in enumerate(cases):
        by_size[len(case.base), len(case.new)].append(index)
    return [
        _Block(np.array(index), np.array([[*cases[i].base, *cases[i].new] for i in index]), base_runs)
        for (base_runs, _), index in by_size.items()
    ]


def _borrow(cases: Sequence[Runs], variance: Floats) -> tuple[Floats, Floats]:
    """The sum of squares and the degrees of freedom that each case takes from its neighbours in size.

    Short kernels are noisier than long ones, so a variance for the whole suite would suit neither.
    """
    squares, borrowed_df = np.zeros((2, len(cases)))
    by_metric = defaultdict(list)
    for index, case in enumerate(cases):
        by_metric[case.metric].append((sum(case.base) / len(case.base), index))
    for sized in by_metric.values():
        order = np.array([index for _, index in sorted(sized)])
        count = min(_NEIGHBOURS, len(order) - 1)
        if not count:
            continue
        rank = np.arange(len(order))[:, None]
        window = np.clip(rank - count // 2, 0, len(order) - count - 1) + np.arange(count + 1)
        neighbours = order[window[window != rank].reshape(-1, count)]
        ranked = np.sort(variance[neighbours], axis=1)
        # One erratic case must not blunt the test for all those around it.
        typical = np.minimum(ranked, ranked[:, [max(count - 2, 0)]]).mean(axis=1)
        # Cases differ in noise, so each neighbour is trusted for one degree of freedom only.
        borrowed_df[order] = count
        squares[order] = typical * borrowed_df[order]
    return squares, borrowed_df


def _relabelled_p(p_t: Floats, blocks: list[_Block], borrowed_squares: Floats, df: Floats) -> Floats:
    """How often a relabelled case, any of them, gives a t-test result as extreme as each of `p_t`."""
    limit = int(np.clip(500_000 // len(p_t), 20, 125))
    extremes, weights = [], []
    for block in blocks:
        difference, squares = block.contrast(_relabellings(block.base_runs, block.new_runs, limit))
        block_df = df[block.index, None]
        variance = np.maximum((squares + borrowed_squares[block.index, None]) / block_df, _MIN_VARIANCE)
        t = np.abs(difference) / np.sqrt(variance * block.scale)
        # The tail alone decides anything, and the distribution function is slow.
        tail = t > 1.6
        extremes.append(stdtr(np.broadcast_to(block_df, t.shape)[tail], -t[tail]))
        # Each case weighs the same, and each relabelling stands for one direction of the two.
        weights.append(np.full(tail.sum(), 1 / (2 * t.shape[1] * len(p_t))))
    extreme, weight = np.concatenate(extremes), np.concatenate(weights)
    order = np.argsort(extreme)
    # Half a step more, as the observed result is itself one draw (a mid-p value).
    share = np.concatenate([[0.0], np.cumsum(weight[order]) + weight[order] / 2])
    return share[np.searchsorted(extreme[order], p_t, side="right")]


@cache
def _relabellings(base_runs: int, new_runs: int, limit: int) -> Floats:
    """Up to `limit` other ways to deal the runs, a row each, with 1 for new. No row mirrors the true one."""
    total = base_runs + new_runs
    if comb(total, new_runs) <= 2 * limit + 2:
        # With equal sides, fixing the first run leaves out each row's mirror image.
        chosen = combinations(range(base_runs == new_runs, total), new_runs)
        rows = np.array([np.isin(np.arange(total), new) for new in chosen], dtype=float)
    else:
        measured = np.tile(np.arange(total) >= base_runs, (limit, 1))
        rows = np.random.default_rng(0).permuted(measured, axis=1).astype(float)
    kept = rows[:, base_runs:].sum(axis=1)
    return np.asarray(rows[(kept < new_runs) & ((kept > 0) | (base_runs != new_runs))])


def _discoveries(p_value: Floats) -> NDArray[np.bool_]:
    # scipy.stats takes half a second to load, and the correction can only raise a p-value.
    if p_value.min() > FALSE_DISCOVERY_RATE:
        return np.zeros(len(p_value), dtype=bool)
    from scipy.stats import false_discovery_control

    return np.asarray(false_discovery_control(p_value, method="bh") <= FALSE_DISCOVERY_RATE)
