import csv
import io
import math
from contextlib import redirect_stdout

import pytest
from hypothesis import given
from hypothesis import strategies as st

from steptime import Custom, Generate, Op, Result, SteptimeError, Train
from steptime.formats.cases import read_cases
from steptime.formats.contract import export_row
from steptime.formats.read import read_results
from steptime.reporting.tables import Format, write_rows
from steptime.spec.case import Kernel
from steptime.store import Store

RESULTS = [
    Result(Custom(name="=SUM(A1)"), "measured", metrics={"time_us": 2.5, "loss": -0.5}, tags={"threads": 2}),
    Result(
        Train(model="gpt2", device="l4", host="-lab", method="lora", offload="none", gpus=2, price=0.8),
        "measured",
        metrics={"step_ms": 1234.567, "step_ms_std": 0.0, "mfu": 0.25, "peak_memory_bytes": 3 * 2**30},
        fits=True,
        warnings=("Throttled, twice.",),
        run="run-1",
        commit="0123456",
        timestamp="2026-01-02T03:04:05Z",
        versions={"torch": "2.10"},
        tags={"held_out": True, "device_ms": 3.5, "kernels": 900, "dtype": "x", "prompt": "hi"},
    ),
    Result(
        Generate(model="gpt2", device="l4", quantization="none"),
        "predicted",
        status="oom",
        metrics={"tpot_ms": 7.5, "tpot_ms_low": 7.0, "tpot_ms_high": 8.0},
        fits=False,
        basis="datasheet only",
    ),
    Result(Op(op="gemm", device="l4", m=1, n=2, k=3), "measured", status="error", message='\'@x "crashed"'),
    Result(Kernel(name="add<float, 2>"), "imported", metrics={"time_us": 1e-3}, tags={"m": 4, "model": "gpt2"}),
]


def printed(rows, format):
    with redirect_stdout(io.StringIO()) as out:
        write_rows(rows, format)
    return out.getvalue()


def whole(result):
    return {name: getattr(result, name) for name in Result.__slots__} | {"case": result.case.effective()}


@pytest.mark.parametrize("format", [Format.CSV, Format.JSON])
def test_what_steptime_prints_reads_back(read, format):
    reading = read(printed([result.row() for result in RESULTS], format))
    assert list(map(whole, reading.results)) == list(map(whole, RESULTS))
    assert reading.notes == []


def test_markdown_reads_back_to_the_digits_that_it_shows(read):
    metrics = {"step_ms": 1500, "tokens_per_s": 12345, "mfu": 0.45, "params": 8.03e9, "cost": 1250, "hours": 0.5}
    result = Result(Custom(name="a|b_ *<c>* @d"), "imported", metrics=metrics | {"peak_memory_bytes": 3 * 2**30})
    assert read(printed([result.row()], Format.MARKDOWN)).results == [result]


TEXT = st.one_of(
    st.text(max_size=6), st.sampled_from(["n/a", "-", "1", "2.50", "true", "'=x", " a ", "1,234", "1.234", "\r", ""])
)
NAMES = st.one_of(TEXT, st.sampled_from(["name", "seq", "source", "details", "bacth", "gpu", "a_version", "time_ms"]))
NUMBERS = st.floats(1e-9, 1e15)


@given(
    name=TEXT.filter(bool),
    message=TEXT,
    warnings=st.lists(TEXT, max_size=3),
    tags=st.dictionaries(NAMES, st.one_of(TEXT, NUMBERS, st.integers(), st.booleans(), st.none()), max_size=4),
    versions=st.dictionaries(NAMES, TEXT, max_size=2),
    samples=st.lists(NUMBERS, min_size=1, max_size=3),
    format=st.sampled_from([Format.CSV, Format.JSON]),
)
def test_export_loses_nothing(name, message, warnings, tags, versions, samples, format, tmp_path_factory):
    metrics = {"time_us": samples[0], "own": 1.0}
    odd = Result(Custom(name=name), "measured", "ok", metrics, None, message, tuple(warnings), versions=versions)
    odd.tags, odd.samples = tags, {"time_us": samples}
    path = tmp_path_factory.mktemp("export") / "table"
    path.write_bytes(printed([export_row(result) for result in (odd, *RESULTS)], format).encode())
    assert list(map(whole, read_results(path).results)) == list(map(whole, (odd, *RESULTS)))


@pytest.mark.parametrize("sign", ["source\na,1,Predicted", "time_us_low\na,1,0.9", "basis\na,1,datasheet only"])
def test_a_prediction_never_becomes_a_measurement(read, sign):
    assert read(f"name,time_us,{sign}").results[0].source == "predicted"


def test_a_table_may_mix_kinds(samples):
    train, too_large, gemm, named = read_results(samples / "table.csv").results
    assert (train.case, train.tags) == (
        Train(kind="train", model="gpt2", device="l4", batch=2, seq=1024, compile=True),
        {"held_out": False},
    )
    assert (too_large.status, too_large.fits, too_large.metrics) == ("oom", False, {})
    assert (gemm.case.k, gemm.time_us, named.case.kind, named.time_us) == (8192, 310.25, "custom", 1250.75)


def test_an_oom_cell_is_a_result(read):
    (result,) = read("name,step_ms\na,OOM").results
    assert (result.status, result.fits, result.metrics) == ("oom", False, {})


def test_kind_may_be_left_out_only_where_the_fields_settle_it(read):
    reading = read("name,model,seq,prompt,op,total_ms\n,gpt2,8,,,1\n,gpt2,,8,,1\n,,,,add,1\na,,,,,1\n,gpt2,,,,1")
    assert [result.case.kind for result in reading.results] == ["train", "generate", "op", "custom"]
    assert "kind is missing" in reading.skipped[0].reason
    assert "A name will do" in reading.skipped[0].reason


def test_defaults_fill_only_what_the_table_lacks(read):
    reading = read("model,seq,batch,step_ms\ngpt2,8,2,1", device="NVIDIA L4", batch="9", precision="BFloat16")
    assert reading.results[0].case == Train(kind="train", model="gpt2", seq=8, batch=2, device="l4", precision="bf16")
    assert "no use was made of batch" in reading.notes[0]
    with pytest.raises(SteptimeError, match="Did you mean device"):
        read("name,time_us\na,1", devcie="l4")


def test_a_device_that_cannot_be_calibrated_on_is_pointed_out(read):
    assert "only for tracking: unknown or ambiguous device 'h100'" in read("op,device,time_us\nadd,h100,1").notes[0]


@pytest.mark.parametrize(
    ("column", "meant"),
    [
        ("bacth", "batch"),
        ("batch_size", "batch"),
        ("Seq len", "seq"),
        ("sqe", "seq"),
        ("gpu", "device"),
        ("lorarank", "lora_rank"),
        ("chekpointng", "checkpointing"),
        ("time_ms", "time_us, in us"),
        ("peak_memory_gb", "peak_memory_bytes, in bytes"),
        ("token_per_s", "tokens_per_s"),
        ("step_ms_sdt", "step_ms_std"),
        ("held_ot", "held_out"),
    ],
)
def test_a_misspelt_column_is_an_error(written, column, meant):
    path = written(f"kind,model,step_ms,{column}\ntrain,gpt2,1,2")
    for read in (read_results, read_cases):
        with pytest.raises(SteptimeError, match=rf"Did you mean {meant}\?"):
            read(path)


def test_other_columns_are_kept_and_named(written):
    path = written("name,time_us,Notes,driver,seed,held_out,device_ms,kernels\na,1,x,550.10,7,yes,1.5,3")
    reading, notes = read_results(path), []
    tags = {"notes": "x", "driver": "550.10", "seed": 7, "held_out": True, "device_ms": 1.5, "kernels": 3}
    assert reading.results[0].tags == tags
    list(read_cases(path, notes.append))
    assert reading.notes[0].endswith(": notes, driver, seed")
    assert notes == [f"{path}: {reading.notes[0]}"]


def test_common_columns_are_not_taken_for_slips(read):
    reading = read("name,ttft_ms,date,image,ttft_p75_ms\na,1,today,cuda,2")
    assert reading.results[0].tags == {"date": "today", "image": "cuda", "ttft_p75_ms": 2}


def test_a_field_that_a_named_case_lacks_is_kept_and_named(read):
    reading = read("name,batch,time_us\na,4,1")
    assert (reading.results[0].tags, reading.notes[0].endswith("its name alone: batch")) == ({"batch": 4}, True)


def test_read_cases_answers_every_row_and_ignores_metrics(written):
    path = written(
        "kind,model,batch,prompt,step_ms,fits\ntrain,gpt2,2,,junk,maybe\ntrain,gpt2,2.5,,,\ntrain,gpt2,,8,,\ntrain\n"
    )
    good, fraction, other_kind, short = read_cases(path)
    assert good == (
        2,
        {"kind": "train", "model": "gpt2", "batch": "2"},
        Train(kind="train", model="gpt2", batch=2),
        None,
    )
    assert (fraction.case, fraction.error) == (None, "column batch: '2.5' is not a whole number")
    assert "prompt is a field of generate" in other_kind.error
    assert (short.line, short.error) == (5, "it has 1 cell, but the header has 6")


def test_files_are_found_beside_the_table(written, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "config.json").touch()
    path = written("kind,model,device\ntrain,../a.json,gpu.toml\ntrain,mine,l4\ntrain,org/name,l4")
    assert [(row.case.model, row.case.device) for row in read_cases(path)] == [
        (str(tmp_path.parent / "a.json"), str(tmp_path / "gpu.toml")),
        (str(tmp_path / "mine"), "l4"),
        ("org/name", "l4"),
    ]


def test_a_store_reads_as_a_file():
    Store().add(RESULTS)
    assert read_results(Store().path).results == RESULTS


def test_every_public_table_reads_whole(shared):
    for path in (shared / "cases").glob("*.csv"):
        rows, reading = list(csv.DictReader(path.read_text().splitlines())), read_results(path)
        assert (reading.skipped, reading.notes) == ([], [])
        assert [row.case for row in read_cases(path)] == [result.case for result in reading.results]
        for row, result in zip(rows, reading.results, strict=True):
            assert all(math.isclose(float(row[name]), value) for name, value in result.metrics.items())
            assert result.metrics or result.status == "oom"
