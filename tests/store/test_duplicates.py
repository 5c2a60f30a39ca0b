"""The duplicate check across releases. Release 0.1.0 wrote v1-imports.db by importing the tables beside it."""

import shutil
from pathlib import Path

import pytest

from steptime import Custom, Result, Train, export, import_results
from steptime.store import Store

STORES = Path(__file__).parents[1] / "fixtures" / "stores"
TABLES = STORES / "v1-imports"


@pytest.fixture
def old_store(tmp_path):
    return shutil.copy(STORES / "v1-imports.db", tmp_path)


def write(path, text):
    path.write_text(text)
    return path


@pytest.mark.parametrize("name", ["plain.csv", "versions.csv", "dated.csv"])
def test_a_file_that_the_first_release_imported_adds_nothing(old_store, tmp_path, name):
    for path in (TABLES / name, shutil.copy(TABLES / name, tmp_path / "copy.csv")):
        imported = import_results(path, store=old_store)
        assert (imported.stored, imported.already_stored) == (0, len((TABLES / name).read_text().splitlines()) - 1)


def test_such_a_file_adds_only_the_rows_that_it_gained(old_store, tmp_path):
    grown = write(tmp_path / "versions.csv", (TABLES / "versions.csv").read_text() + "train,gpt2,t4,5.0,true,,oom\n")
    first, second = (import_results(grown, store=old_store) for _ in range(2))
    assert (first.stored, first.run, second.stored) == (1, "versions.csv", 0)
    assert list(Store(old_store).results())[-1].case.engine_version == "5.0"


def test_an_old_store_holds_its_own_export_and_its_own_copy(old_store, tmp_path, cli):
    assert cli("export --store", old_store, "--output", tmp_path / "all.csv").status == 0
    for path in (tmp_path / "all.csv", STORES / "v1-imports.db"):
        imported = import_results(path, store=old_store)
        assert (imported.stored, imported.already_stored) == (0, 15)


def test_an_old_stores_engine_version_is_a_field_and_is_exported(old_store, cli):
    (result,) = export(store=old_store, engine_version="0.10")
    assert (result.case.engine_version, result.versions, result.tpot_ms) == ("0.10", {"engine": "0.10"}, 8.5)
    rows = cli("export --run versions.csv --store", old_store).csv
    assert [row["engine_version"] for row in rows] == ["4.50", "4.57", "4.50", "4.57"]


class NextRelease(Train):
    warp_drive: bool = False


@pytest.mark.parametrize("run", [None, "nightly"])
def test_a_new_field_counts_only_away_from_its_default(tmp_path, run):
    store = Store(tmp_path / "results.db")

    def added(case):
        return store.merge([Result(case, "imported", "oom", run=run)], "runs.csv").added

    assert added(Train(model="gpt2")) == 1
    assert added(NextRelease(model="gpt2")) == added(NextRelease(model="gpt2", warp_drive=False)) == 0
    assert [added(NextRelease(model="gpt2", warp_drive=True)) for _ in range(2)] == [1, 0]


@pytest.mark.parametrize("run", [None, "nightly"])
def test_a_tag_that_became_a_field_is_recognised(tmp_path, run):
    store = Store(tmp_path / "results.db")
    store.merge([Result(Train(model="gpt2"), "imported", "oom", run=run, tags={"warp_drive": True})], "runs.csv")
    again = Result(NextRelease(model="gpt2", warp_drive=True), "imported", "oom", run=run)
    assert store.merge([again], "runs.csv").added == 0


def test_learning_a_results_engine_version_does_not_make_it_new(old_store):
    assert import_results(TABLES / "plain.csv", store=old_store, engine_version="4.45").stored == 0


def test_equal_results_of_two_releases_both_count(tmp_path):
    for version in ("0.1", "0.10"):
        table = write(tmp_path / "runs.csv", f"kind,model,engine_version,status\ngenerate,gpt2,{version},oom\n")
        assert import_results(table, store=tmp_path / "results.db").stored == 1


def test_a_row_that_was_refused_before_joins_its_files_run(tmp_path):
    store = Store(tmp_path / "results.db")
    a, b, c = (Result(Custom(name=name), "imported", metrics={"time_us": 1.0}) for name in "abc")
    store.merge([a, c], "x.csv")
    assert store.merge([a, b, c], "x.csv") == (1, 2, "x.csv")
    assert store.merge([a, b], "x.csv") == (2, 0, "x.csv-2")
