"""Robust least squares on log time, with heavy-tailed priors: Levenberg-Marquardt around reweighted linear solves."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from steptime.calibration.rows import RowSeries
from steptime.calibration.unknowns import ConstantSlot, Unknowns
from steptime.prediction.constants import DECLARED
from steptime.prediction.cost.common import Array

# The model's errors are alike for like rows, so a series counts as at most this many independent ones.
_MAX_INDEPENDENT_ROWS = 400
# The noise assumed before any row is seen, the rows that this assumption counts as, and the most ever assumed.
_PRIOR_NOISE, _PRIOR_NOISE_ROWS, _MAX_NOISE = 0.04, 4, 0.1
_CEILING_SLACK = 0.003
# The steps in a constant's logarithm that give slopes. A simulation's times move in small jumps, and need a long one.
_DIFFERENCE_STEP, _SIMULATED_DIFFERENCE_STEP = 1e-3, 0.1
# A simulation's slopes are costly, so they are kept until some constant's logarithm has moved this far.
_SIMULATED_SLOPE_RANGE = 0.5
_LONGEST_STEP = 1.0


class Loss(NamedTuple):
    """Quadratic within `core`, then linear, and beyond `tail` only logarithmic, so that outliers count for little."""

    slope: float
    core: float
    tail: float

    def value(self, u: Array) -> Array:
        value: Array = self.slope * self.tail * np.log1p((np.hypot(self.core, u) - self.core) / self.tail)
        return value

    def weight(self, u: Array) -> Array:
        """The derivative over `u`."""
        size = np.hypot(self.core, u)
        weight: Array = self.slope / size / (1 + (size - self.core) / self.tail)
        return weight


# For residuals, in units of their median size, and for factors, in standard deviations.
_ROW_LOSS, _PRIOR_LOSS = Loss(slope=1.3, core=0.5, tail=10), Loss(slope=2.5, core=2, tail=3)
_CONVEX_TAIL = 1e6


class Solver:
    """Lists hold one entry for each series."""

    def __init__(self, series: Sequence[RowSeries], unknowns: Unknowns) -> None:
        self.series, self.unknowns = series, unknowns
        self.factors: Array = np.zeros(unknowns.loadings.shape[1])
        self.weights = [_weights(item) for item in series]
        self.residuals = self._residuals(self.factors)
        self._loss, self._prior = _ROW_LOSS._replace(tail=_CONVEX_TAIL), _PRIOR_LOSS._replace(tail=_CONVEX_TAIL)
        self._slopes: list[Array] = [np.empty(0)] * len(series)
        #: The logarithms at which each series' slopes were taken.
        self._slopes_at: dict[int, Array] = {}
        self._linearise()

    def solve(self) -> Array:
        """Fit, and return which slots the rows could not identify. Those stay at their starting values."""
        # Fit with a convex loss first, which converges from a poor start. Then down-weight outliers.
        self._descend(steps=10)
        self._loss, self._prior = _ROW_LOSS, _PRIOR_LOSS
        self._descend(steps=8)
        frozen = self._unidentified()
        self.unknowns.freeze(frozen)
        self.residuals = self._residuals(self.factors)
        self._linearise()
        self._descend(steps=2)
        return frozen

    def held_out(self, folds: Sequence[Array]) -> list[Array]:
        """Each observation's residual under a fit without its fold, with the model linearised at the full fit."""
        found = [residuals.copy() for residuals in self.residuals]
        for fold in np.unique(np.concatenate(folds)):
            if fold < 0 or not self.unknowns.slots:
                continue
            weights = [np.where(own == fold, 0, usual) for usual, own in zip(self.weights, folds, strict=True)]
            moved = self._linear_residuals(self._linear_fit(weights, damping=0.05, rounds=6))
            for residuals, without, own in zip(found, moved, folds, strict=True):
                residuals[own == fold] = without[own == fold]
        return found

    def _descend(self, steps: int) -> None:
        if not self.unknowns.slots:
            return
        damping = 0.5
        for _ in range(steps):
            before = self._objective(self.factors, self.residuals)
            step = self._linear_fit(self.weights, damping, rounds=4) - self.factors
            step /= max(np.abs(self.unknowns.loadings @ step).max() / _LONGEST_STEP, 1)
            for halvings in range(6):
                factors = self.factors + step / 2**halvings
                residuals = self._residuals(factors)
                if (gain := before - self._objective(factors, residuals)) > 0:
                    break
            else:
                return
            self.factors, self.residuals = factors, residuals
            damping *= 4 if halvings else 1 / 3
            self._linearise()
            if gain < 0.02 + 3e-4 * before and not halvings:
                return

    def _residuals(self, factors: Array) -> list[Array]:
        logs = self.unknowns.logs(factors)
        return [item.residuals(self.unknowns.constants(number, logs)) for number, item in enumerate(self.series)]

    def _linearise(self) -> None:
        logs = self.unknowns.logs(self.factors)
        self.noise = [_noise(item, residuals) for item, residuals in zip(self.series, self.residuals, strict=True)]
        for number, (item, usual) in enumerate(zip(self.series, self.residuals, strict=True)):
            own, earlier = logs[self.unknowns.columns[number]], self._slopes_at.get(number)
            if item.kind.simulated and earlier is not None and np.all(np.abs(own - earlier) < _SIMULATED_SLOPE_RANGE):
                continue
            step = _SIMULATED_DIFFERENCE_STEP if item.kind.simulated else _DIFFERENCE_STEP
            constants = self.unknowns.constants(number, logs)
            moved = [
                item.residuals(constants | {name: constants[name] * np.exp(-step)})
                for name in self.unknowns.names[number]
            ]
            self._slopes[number] = (usual[:, None] - np.reshape(moved, (-1, len(usual))).T) / step
            self._slopes_at[number] = own

    def _objective(self, factors: Array, residuals: list[Array]) -> float:
        rows = zip(self.weights, residuals, self.noise, strict=True)
        misfit = sum(float(weights @ self._loss.value(values / noise)) for weights, values, noise in rows)
        excess = np.maximum(self.unknowns.logs(factors) - self.unknowns.ceilings, 0) / _CEILING_SLACK
        return misfit + float(self._prior.value(factors).sum() + excess @ excess / 2)

    def _linear_residuals(self, factors: Array) -> list[Array]:
        change = self.unknowns.loadings @ (factors - self.factors)
        parts = zip(self.residuals, self._slopes, self.unknowns.columns, strict=True)
        return [residuals + slopes @ change[columns] for residuals, slopes, columns in parts]

    def _normal_equations(self, weights: Sequence[Array], factors: Array) -> tuple[sparse.csr_array, Array]:
        """The rows' curvature and gradient in the slots, with each row reweighted by its residual at `factors`."""
        size = len(self.unknowns.slots)
        gradient, blocks, rows, columns = np.zeros(size), [], [], []
        for number, residuals in enumerate(self._linear_residuals(factors)):
            slopes, slots, noise = self._slopes[number], self.unknowns.columns[number], self.noise[number]
            weighted = slopes.T * (weights[number] * self._loss.weight(residuals / noise) / noise**2)
            gradient[slots] += weighted @ residuals
            blocks.append((weighted @ slopes).ravel())
            rows.append(np.repeat(slots, len(slots)))
            columns.append(np.tile(slots, len(slots)))
        places = (np.concatenate(rows), np.concatenate(columns))
        return sparse.csr_array((np.concatenate(blocks), places), shape=(size, size)), gradient

    def _linear_fit(self, weights: Sequence[Array], damping: float, rounds: int) -> Array:
        loadings, factors = self.unknowns.loadings, self.factors
        for _ in range(rounds):
            curvature, gradient = self._normal_equations(weights, factors)
            excess = self.unknowns.logs(factors) - self.unknowns.ceilings
            capped = excess > 0
            curvature += sparse.diags_array(np.where(capped, 1 / _CEILING_SLACK**2, 0))
            gradient += np.where(capped, excess, 0) / _CEILING_SLACK**2
            prior = self._prior.weight(factors)
            matrix = loadings.T @ curvature @ loadings + sparse.diags_array(prior + damping)
            total_gradient = loadings.T @ gradient + prior * factors + damping * (factors - self.factors)
            factors = factors - spsolve(matrix.tocsc(), total_gradient, permc_spec="MMD_AT_PLUS_A")
        return factors

    def _unidentified(self) -> Array:
        """Slots that the rows neither narrowed nor moved."""
        curvature, _ = self._normal_equations(self.weights, self.factors)
        spreads, slots = self.unknowns.spreads, self.unknowns.slots
        narrowed = np.zeros(len(slots))
        for device in {slot.device for slot in slots}:
            own = np.flatnonzero([slot.device == device for slot in slots])
            precision = np.eye(len(own)) + curvature[own][:, own].toarray() * np.outer(spreads[own], spreads[own])
            narrowed[own] = 1 - np.diag(np.linalg.inv(precision))
        moved = np.abs(self.unknowns.loadings @ self.factors) / spreads
        # Devices that lack a constant borrow it from others, so it is frozen only if no device identifies it.
        identified = (narrowed >= 0.1) | (moved >= 0.25)
        fitted = {_lending_group(slot) for slot, known in zip(slots, identified, strict=True) if known}
        return np.array([_lending_group(slot) not in fitted for slot in slots])


def _lending_group(slot: ConstantSlot) -> tuple[str | None, str]:
    """A host's value is lent to its other devices, and an engine's to every host."""
    return None if DECLARED[slot.name].scope == "engine" else slot.host, slot.name


def _weights(series: RowSeries) -> Array:
    """The weight of each observation. Repeats of a case share one."""
    repeats = Counter(series.fingerprints)
    shares = np.array([1 / repeats[mark] for mark in series.fingerprints])[series.rows]
    return np.where(series.is_fitted, shares / (1 + len(repeats) / _MAX_INDEPENDENT_ROWS), 0)


def _noise(series: RowSeries, residuals: Array) -> Array:
    """For each observation, the typical residual of its metric."""
    noise = np.empty(len(residuals))
    for metric in series.metric_names:
        own, scale = series.metrics == metric, series.kind.noise.get(metric, 1)
        count, typical = own.sum(), np.median(np.abs(residuals[own])) / scale
        pooled = (count * typical**2 + _PRIOR_NOISE_ROWS * _PRIOR_NOISE**2) / (count + _PRIOR_NOISE_ROWS)
        noise[own] = scale * min(pooled**0.5, _MAX_NOISE)
    return noise
