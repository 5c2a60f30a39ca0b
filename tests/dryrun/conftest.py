import textwrap

import pytest

import steptime


@pytest.fixture(autouse=True, scope="session")
def _imported_once():
    """Each dry run is a fork, which then has nothing left to import."""
    pytest.importorskip("peft")
    pytest.importorskip("transformers.trainer")
    pytest.importorskip("steptime.dryrun.session")


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text):
        (tmp_path / "train.py").write_text("import torch\nfrom torch import nn\n" + textwrap.dedent(text))
        return tmp_path / "train.py"

    return write


@pytest.fixture
def dry_run(script):
    def run(text, *args, device="h100-sxm", **options):
        return steptime.predict_script(script(text), args, device=device, **options)[0]

    return run
