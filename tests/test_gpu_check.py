"""scripts/gpu-check, rehearsed on a CPU."""

import csv
import json
import runpy
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from steptime.api.sources import gather
from steptime.sweep.suite import suite_names

ROOT = Path(__file__).parents[1]
SCRIPT = ROOT / "scripts" / "gpu-check"
check = SimpleNamespace(**runpy.run_path(str(SCRIPT)))


def gpu_check(*words):
    return subprocess.run([sys.executable, SCRIPT, *map(str, words)], capture_output=True, text=True)


def test_a_rehearsal_leaves_a_table_to_refit_from(tmp_path):
    pytest.importorskip("trl")
    done = gpu_check("--rehearse", "--output", tmp_path)
    assert done.returncode == 0, done.stdout + "".join(log.read_text() for log in tmp_path.glob("*.log"))
    assert list(json.loads((tmp_path / "progress.json").read_text()).values()) == ["passed"] * 4
    rows = list(csv.DictReader((tmp_path / "survey.csv").read_text().splitlines()))
    assert [(row["kind"], row["engine"]) for row in rows] == [("train", "trl"), ("generate", "transformers")]
    trained, _ = gather(tmp_path / "survey.csv", {}, None)
    assert (trained.source, trained.case.engine_version) == ("measured", trained.versions["trl"])
    assert trained.step_ms > 0


def test_every_real_step_names_something_that_exists():
    for step in (step for part in check.PARTS for step in check.steps_of(part)):
        if step.name.startswith("measure "):
            assert step.name.removeprefix("measure ") in suite_names()
        else:
            file, _, test = step.name.partition("::")
            assert test in (ROOT / file).read_text()


def test_a_part_stops_at_its_deadline_and_later_goes_on(tmp_path):
    def step(name, code):
        return check.Step(name, ("-c", f"print('ran {name}', flush=True); {code}"))

    first = [step("good", "pass"), step("bad", "exit(3)")]
    assert check.run_part("tests", first, tmp_path, time.monotonic() + 100) == ["passed", "failed"]
    steps = [*first, step("slow", "import time; time.sleep(600)"), step("last", "pass")]
    assert check.run_part("tests", steps, tmp_path, time.monotonic() + 0.5)[2:] == ["cut short", "not started"]
    steps[2] = step("slow", "pass")
    assert check.run_part("tests", steps, tmp_path, time.monotonic() + 100) == ["passed", "failed", "passed", "passed"]
    assert (tmp_path / "tests.log").read_text().splitlines().count("ran good") == 1


def test_carried_wheels_come_before_what_is_installed(tmp_path):
    with zipfile.ZipFile(tmp_path / "pydantic-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("pydantic.py", "raise ImportError('the carried pydantic')")
        wheel.writestr("pydantic-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: pydantic\nVersion: 1\n")
        wheel.writestr("pydantic-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("pydantic-1.dist-info/RECORD", "")
    done = gpu_check("--wheels", tmp_path, "--output", tmp_path / "out")
    assert done.returncode == 1
    assert "not ready: ImportError: the carried pydantic" in done.stderr


@pytest.mark.parametrize(
    ("words", "said"),
    [(["servey"], "no part servey"), (["--minutes", "0"], "cannot be 0"), (["--wheels", "."], "no wheels")],
)
def test_bad_arguments_are_named(tmp_path, words, said):
    done = gpu_check(*words, "--output", tmp_path)
    assert done.returncode != 0
    assert said in done.stderr
