"""Fitting a kind whose times come from a simulation. This one is a formula, so that the answer is known."""

from typing import NamedTuple

import numpy as np
import pytest

from steptime import Result
from steptime.calibration.fit import fit_profile
from steptime.calibration.kinds import FITTED_KINDS
from steptime.prediction.constants import DECLARED, Constant
from steptime.prediction.interval import uncertainties
from steptime.spec.device import load_device
from steptime.spec.serve import Serve


class Server(NamedTuple):
    case: Serve
    device: object
    architecture: None = None


class Simulation:
    def __init__(self, servers):
        self.clients = np.array([server.case.concurrency for server in servers], dtype=float)

    def metrics(self, constants):
        tpot_ms = constants["decode_ms"] + constants["client_ms"] * self.clients
        return {"tpot_ms": tpot_ms, "ttft_ms": 10 * tpot_ms, "ttft_p99_ms": 20 * tpot_ms}


@pytest.fixture
def rows(monkeypatch):
    for name in ("decode_ms", "client_ms"):
        monkeypatch.setitem(DECLARED, name, Constant(name, "ms", 2, 1.0, "engine", "A part of a step."))
    monkeypatch.setitem(FITTED_KINDS, "serve", FITTED_KINDS["serve"]._replace(prepare=Server, timeline=Simulation))
    rows = []
    for clients in range(1, 31):
        tpot_ms = 10 + 0.5 * clients
        # Means are exact or scattered by 1.3 either way, and the tail is three times what the simulation says.
        metrics = {"tpot_ms": tpot_ms, "ttft_ms": 10 * tpot_ms * 1.3 ** (-1) ** clients, "ttft_p99_ms": 60 * tpot_ms}
        rows.append(Result(Serve(model="gpt2", device="l4", concurrency=clients), "measured", metrics=metrics))
    return rows


@pytest.fixture
def profile(rows):
    return fit_profile(rows, fresh=True).profile


def test_means_are_fitted_and_percentiles_are_not(profile, rows):
    constants = profile.constants(load_device("l4"), None)
    assert (constants["decode_ms"], constants["client_ms"]) == pytest.approx((10, 0.5), rel=0.03)
    # Tails that are precise and a tenth off would outweigh the means, if they were fitted.
    for row in rows:
        row.metrics["ttft_p99_ms"] = 22 * row.tpot_ms
    assert fit_profile(rows, fresh=True).profile.constants(load_device("l4"), None) == constants


def test_each_metric_has_its_own_width(profile):
    servers = [Server(Serve(model="gpt2", device="l4", concurrency=8), load_device("l4"))]
    [uncertainty] = uncertainties(profile, servers, Simulation(servers))
    highs = {
        metric: uncertainty.bounds(metric, 1)[1] for metric in ("tpot_ms", "ttft_ms", "ttft_p99_ms", "tpot_p99_ms")
    }
    assert highs["tpot_ms"] < 1.1
    assert highs["ttft_ms"] == pytest.approx(1.3, rel=0.07)
    assert highs["ttft_p99_ms"] == pytest.approx(3, rel=0.07)
    assert highs["tpot_p99_ms"] > 1.3
