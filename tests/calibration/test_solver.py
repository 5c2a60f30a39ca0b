"""The solver, on a model simple enough to fit by hand: a time that is `size` times one constant."""

from collections import Counter

import numpy as np
import pytest

from steptime import Result, Train
from steptime.calibration.fit import fit_profile
from steptime.calibration.kinds import FITTED_KINDS
from steptime.calibration.rows import build_series, group_rows
from steptime.calibration.solver import Loss, Solver
from steptime.calibration.unknowns import Freedom, Unknowns
from steptime.prediction.constants import DECLARED, Constant
from steptime.prediction.fit_record import Fit
from steptime.prediction.profile import Profile


class Proportional:
    def __init__(self, jobs):
        self.sizes = np.array([job.case.seq for job in jobs], dtype=float)

    def metrics(self, constants):
        return {"step_ms": self.sizes * constants["token_ms"]}


@pytest.fixture(autouse=True)
def proportional(monkeypatch):
    monkeypatch.setitem(DECLARED, "token_ms", Constant("token_ms", "ms", 1, 1.0, "host", "For a token.", maximum=8))
    monkeypatch.setitem(FITTED_KINDS, "train", FITTED_KINDS["train"]._replace(timeline=Proportional))


def runs(token_ms, sizes, model="gpt2"):
    cases = (Train(model=model, device="l4", host="lab", seq=size) for size in sizes)
    return [Result(case, "measured", metrics={"step_ms": token_ms * case.seq}) for case in cases]


def fitted(rows):
    return fit_profile(rows, fresh=True).profile.own.devices["l4"].hosts["lab"]["token_ms"]


def test_exact_rows_give_their_constant():
    assert fitted(runs(3, range(1, 11))) == pytest.approx(3, rel=0.005)


def test_a_fold_has_no_say_in_its_own_residuals():
    [(key, rows)] = group_rows(runs(2, range(1, 21)) + runs(3, range(21, 31)), Counter()).items()
    series = [build_series(key, rows, Counter())]
    solver = Solver(series, Unknowns(series, Profile(Fit(fresh=True)), Freedom()))
    solver.solve()
    is_slow = np.array([row.case.seq > 20 for row in rows])
    [residuals] = solver.held_out([np.where(is_slow, 1.0, 0.0)])
    assert np.exp(residuals[is_slow]) == pytest.approx(2 / 3, rel=0.03)
    assert np.exp(residuals[~is_slow]) == pytest.approx(3 / 2, rel=0.03)


def test_the_error_on_a_new_model_comes_from_the_other_model_alone():
    calibration = fit_profile(runs(2, range(1, 21)) + runs(3, range(1, 11), "gpt2-medium"), fresh=True)
    assert calibration.errors[0].new_model_error == pytest.approx((20 * 1 / 2 + 10 * 1 / 3) / 30, abs=0.03)


def test_the_error_after_a_fit_is_on_rows_that_it_left_out():
    # Each of two rows is predicted by the other: 3 for 2, and 2 for 3.
    assert fit_profile(runs(2, [5]) + runs(3, [7]), fresh=True).errors[0].error_after == pytest.approx(5 / 12, abs=0.06)


def test_repeats_of_a_case_count_as_one_row():
    assert fitted(runs(2, range(1, 11)) + runs(3, [11] * 100)) == pytest.approx(2, rel=0.02)


def test_an_outlier_barely_moves_the_fit():
    assert fitted(runs(2, range(1, 11)) + runs(2000, [11])) == pytest.approx(2, rel=0.01)


def test_a_constant_stops_at_its_ceiling():
    assert fitted(runs(20, range(1, 11))) == pytest.approx(8, rel=0.01)


def test_a_rate_is_fitted_as_the_inverse_of_a_time():
    [(key, rows)] = group_rows(
        [Result(runs(1, [4])[0].case, "measured", metrics={"tokens_per_s": 10})], Counter()
    ).items()
    series = build_series(key, rows, Counter())
    series.timeline.metrics = lambda _: {"tokens_per_s": np.array([5.0])}
    assert series.residuals({}) == pytest.approx([np.log(2)])


def test_the_weight_of_a_residual_is_the_losss_derivative_over_it():
    loss, residuals = Loss(slope=1.3, core=0.5, tail=10), np.array([-30, -1, 0.1, 4])
    derivative = (loss.value(residuals + 1e-6) - loss.value(residuals - 1e-6)) / 2e-6
    assert loss.weight(residuals) == pytest.approx(derivative / residuals, rel=1e-5)
