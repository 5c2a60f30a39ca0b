import pytest

from steptime import Generate, Result, SteptimeError, Train, history
from steptime.measurement.environment import Hardware, localise
from steptime.spec.case import CASE_TYPES
from steptime.sweep.resume import finished

HARDWARE = Hardware("cpu", "cpu", "cpu", 1, 2**30, 2, "lab", {"transformers": "5.1.0"})


def test_every_kind_of_case_has_one():
    assert all(case_type.model_fields["engine_version"].default is None for case_type in CASE_TYPES.values())


@pytest.mark.parametrize(
    ("typed", "text"),
    [
        ("0.10", "0.10"),
        (" nightly ", "nightly"),
        (5, "5"),
        (5.0, "5.0"),
        (4.45, "4.45"),
        ("", None),
        (float("nan"), None),
    ],
)
def test_it_is_text_however_it_was_typed(typed, text):
    assert Generate(model="gpt2", engine_version=typed).engine_version == text


def test_a_number_that_may_have_lost_a_zero_is_refused():
    with pytest.raises(SteptimeError, match=r"engine_version.*could mean 0\.1 or 0\.10; write it in quotes"):
        Generate(model="gpt2", engine_version=0.10)


def test_compare_and_history_follow_a_case_across_releases(cli, tmp_path):
    tables = []
    for day, (version, tpot_ms) in enumerate((("0.9", 10), ("0.10", 20)), 1):
        rows = (f"generate,gpt2,l4,{version},{day:07},2026-01-0{day},{tpot_ms + n / 100}\n" for n in range(5))
        tables.append(tmp_path / f"{version}.csv")
        tables[-1].write_text("kind,model,device,engine_version,commit,timestamp,tpot_ms\n" + "".join(rows))
        assert cli("import", tables[-1]).status == 0
    compared = cli("compare", *tables)
    assert compared.status == 1
    assert "engine_version: 0.9 -> 0.10" in compared.out + compared.err
    assert len(history()) == 1


@pytest.mark.parametrize("asked", [None, "4.45"])
def test_a_measured_case_names_the_installed_release(asked):
    assert localise(Train(model="gpt2", engine_version=asked), HARDWARE).engine_version == "5.1.0"


def test_a_sweep_resumes_from_results_stored_without_it():
    case = localise(Train(model="gpt2"), HARDWARE)
    stored = Result(case.replace(engine_version=None), "measured", run="first", versions=HARDWARE.versions)
    assert finished([stored], [case], None, HARDWARE.versions) == ("first", [stored])
