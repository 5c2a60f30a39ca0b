import pytest

from steptime import SteptimeError
from steptime.formats.cases import read_cases
from steptime.measurement.environment import Hardware
from steptime.measurement.support import check_supported, settle
from steptime.prediction.profile import load_profile
from steptime.sweep.forecast import clearly_too_large, forecast
from steptime.sweep.suite import load_suite, suite_names

H100 = Hardware("cuda", "h100-sxm", "NVIDIA H100 80GB HBM3", 8, 81559 * 2**20, 132, "box", {})
CPU = Hardware("cpu", "chip-2t", "Chip", 2, 2**34, 2, "box", {})


def cases_of(source, hardware=H100, **fields):
    return load_suite(source, fields, print).cases_for(hardware, print)


@pytest.mark.parametrize(
    ("name", "hardware"),
    [*((name, H100) for name in suite_names()), *((name, CPU) for name in ("steps", "generate", "calibration"))],
)
def test_every_bundled_case_can_be_measured(name, hardware):
    for case in cases_of(name, hardware):
        check_supported(settle(case, hardware), hardware)


@pytest.mark.parametrize(("name", "memory_gib"), [("h100-sxm", 79.6), ("h200-sxm", 140), ("l40s", 45)])
def test_the_survey_is_broad_and_runs_into_the_edge_of_memory(name, memory_gib):
    gpu = H100._replace(name=name, memory_bytes=memory_gib * 2**30)
    predictions = forecast([settle(case, gpu) for case in cases_of("survey")], gpu, load_profile(None))
    run = [result for result in predictions if not clearly_too_large(result, gpu)]
    assert len({result.case for result in run}) >= 150 * min(1, memory_gib / 60)
    assert any(result.status == "oom" for result in run)


@pytest.mark.parametrize("name", ["steps", "finetune"])
def test_a_suite_covers_the_public_table(shared, name):
    def workload(case):
        model = case.model.rpartition("/")[2].removesuffix(".reconstructed.json")
        return tuple(case.replace(model=model, device=None, host=None, engine_version=None).effective().items())

    assert {workload(row.case) for row in read_cases(shared / "cases" / f"{name}.csv")} <= {
        *map(workload, cases_of(name))
    }


def test_a_bundled_suite_keeps_to_the_gpus_that_there_are():
    assert {case.gpus for case in cases_of("finetune", H100._replace(devices=2))} == {1, 2}


def test_a_toml_file_sweeps_its_lists_and_flags_override_it(tmp_path):
    path = tmp_path / "sweep.toml"
    path.write_text(
        '[defaults]\nprecision = "fp16"\n'
        '[[case]]\nkind = "train"\nmodel = "own.json"\nseq = [8, 16]\nbatch = [1, 2]\n'
        '[[case]]\nonly = ["cpu"]\nop = "add"\nrows = 1\ncols = 1\n'
    )
    assert [(case.seq, case.batch) for case in cases_of(path)] == [(8, 1), (8, 2), (16, 1), (16, 2)]
    first, second, operator = cases_of(path, CPU, seq="32")
    assert (first.model, first.seq, second.batch, operator.precision) == (str(tmp_path / "own.json"), 32, 2, "fp16")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "no cases"),
        ("[[case", "not valid"),
        ("version = 2", "version 2"),
        ('model = "gpt2"', r"under \[defaults\]"),
        ('[case]\nmodel = "gpt2"', r"\[\[case\]\]"),
        ('[[case]]\nmodel = "gpt2"', "kind is missing"),
        ('[[case]]\nkind = "train"\nmodel = "gpt2"\nbach = 2', "Did you mean batch"),
        ('[[case]]\nkind = "train"\nmodel = "gpt2"\nbatch = []', "empty"),
        ('[[case]]\nkind = "train"\nmodel = {a = 1}', "model cannot be"),
        ('[[case]]\nonly = "gpu"', "cuda, mps or cpu"),
    ],
)
def test_a_bad_toml_file_is_explained(tmp_path, text, said):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(SteptimeError, match=said):
        cases_of(tmp_path / "bad.toml")


def test_another_machines_host_label_is_dropped_and_a_flag_is_kept(tmp_path):
    (table := tmp_path / "theirs.csv").write_text("kind,model,device,host\ntrain,gpt2,l40s,lab\n")
    assert [(case.device, case.host) for case in cases_of(table, device="local")] == [("local", None)]
    assert [(case.device, case.host) for case in cases_of(table, host="mine")] == [(None, "mine")]
    assert [case.device for case in cases_of(table, device="t4")] == ["t4"]
