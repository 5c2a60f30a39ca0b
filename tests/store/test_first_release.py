"""Files that are read differently today. Release 0.1.0 wrote v1-reread.db by importing the tables beside it."""

import shutil
from pathlib import Path

import pytest

from steptime import import_results

TABLES = Path(__file__).parents[1] / "fixtures" / "stores" / "v1-reread"


@pytest.fixture
def old_store(tmp_path):
    return shutil.copy(TABLES.with_suffix(".db"), tmp_path)


def edited(tmp_path, name, old, new):
    (path := tmp_path / name).write_text((TABLES / name).read_text().replace(old, new))
    return path


@pytest.mark.parametrize("name", ["axis.csv", "no-gpus.csv", "fields.csv", "metric.csv", "device.csv", "ibm.csv"])
def test_importing_it_again_adds_nothing(old_store, tmp_path, name):
    for path in (TABLES / name, shutil.copy(TABLES / name, tmp_path / "copy.csv")):
        imported = import_results(path, store=old_store)
        assert (imported.stored, imported.already_stored) == (0, len((TABLES / name).read_text().splitlines()) - 1)


def test_it_adds_only_the_row_that_it_gained(old_store, tmp_path):
    grown = edited(tmp_path, "axis.csv", "train,gpt2,t4,8,4,,oom\n", "train,gpt2,t4,8,8,,oom\ntrain,gpt2,t4,8,4,,oom\n")
    first, second = (import_results(grown, store=old_store) for _ in range(2))
    assert (first.stored, first.run, second.stored) == (1, "axis.csv", 0)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("axis.csv", "8,4,,oom", "8,8,,oom"),
        ("no-gpus.csv", "t4,8,2", "t4,4,2"),
        ("metric.csv", "3.5", "3.6"),
        ("device.csv", "3090 Ti", "4090"),
    ],
)
def test_another_value_in_such_a_column_is_another_result(old_store, tmp_path, name, old, new):
    assert import_results(edited(tmp_path, name, old, new), store=old_store).stored > 0


def test_a_field_that_the_stored_row_never_had_makes_another_result(old_store, tmp_path):
    path = tmp_path / "axis.csv"
    path.write_text("kind,model,device,gpus,tp,objective,status\ntrain,gpt2,t4,8,4,dpo,oom\n")
    assert import_results(path, store=old_store).stored == 1


def test_llama_bench_tests_that_it_stored_by_name_are_not_stored_again(tmp_path):
    files = TABLES.with_name("v1-llama-bench")
    store = shutil.copy(files.with_suffix(".db"), tmp_path)
    assert import_results(files / "bench.jsonl", store=store).stored == 0
    assert import_results(files / "bench.md", store=store).stored == 0
    (faster := tmp_path / "bench.jsonl").write_text((files / faster.name).read_text().replace("140.5", "150.5"))
    assert [import_results(faster, store=store).stored for _ in range(2)] == [1, 0]


def test_a_llama_bench_test_that_is_tracked_today_can_still_be_given_its_model(tmp_path):
    path, store = TABLES.with_name("v1-llama-bench") / "bench.md", tmp_path / "new.db"
    assert import_results(path, store=store).stored == 1
    assert import_results(path, store=store, model="llama-3.1-8b", device="rtx-3090").stored == 1
