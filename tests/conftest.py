import csv
import io
import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from steptime.cli.main import run

# Tests run side by side, and threads that fight over cores are far slower than one each.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Under any of these, Typer colours its help even where there is no terminal.
for name in ("GITHUB_ACTIONS", "FORCE_COLOR", "PY_COLORS"):
    os.environ.pop(name, None)

settings.register_profile(
    "seeded", derandomize=True, max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    """No test sees the developer's own store or calibration."""
    monkeypatch.setenv("STEPTIME_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("STEPTIME_STORE", raising=False)
    monkeypatch.setenv("COLUMNS", "80")


@pytest.fixture(scope="session")
def shared():
    """Other people's measurements, kept beside the repository."""
    if not SHARED.is_dir():
        pytest.skip("the public data folder is absent")
    return SHARED


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def csv(self):
        return list(csv.DictReader(io.StringIO(self.out)))


@pytest.fixture
def cli(capsys):
    """Run a command in this process: cli("predict train gpt2", "--device", path). Only the first part is split."""

    def invoke(words, *more):
        capsys.readouterr()
        status = run([*words.split(), *map(str, more)])
        return Outcome(status, *capsys.readouterr())

    return invoke
