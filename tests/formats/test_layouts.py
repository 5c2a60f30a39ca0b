"""Files with several tables, comments or local dates, and those that Excel and pandas save."""

import errno
import io
import json
import os
from contextlib import redirect_stdout
from datetime import datetime

import openpyxl
import pytest

from steptime import Custom, Result, SteptimeError
from steptime.formats.cases import read_cases
from steptime.formats.source import MAX_CELL_CHARACTERS
from steptime.reporting.tables import Format, write_rows
from steptime.store import Store


def figures(reading):
    return [(result.case.name, result.metrics) for result in reading.results]


def workbook(*sheets, change=lambda book: None):
    book = openpyxl.Workbook()
    for index, rows in enumerate(sheets):
        sheet = book.create_sheet(f"S{index}") if index else book.active
        for row in rows:
            sheet.append(row)
    change(book)
    book.save(content := io.BytesIO())
    return content.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        "name,ttft_ms\nchat,400\n\nname,tpot_ms\nrag,9\n",
        "name,ttft_ms\nchat,400\ntpot_ms,name\n9,rag\n",
        'name,ttft_ms\nchat,400\n\n"Name";"TPOT (ms)";"host"\n"rag";9;"lab"\n',
        "## A\n|name|ttft_ms|\n|-|-|\n|chat|400|\n\nText.\n## B\n|name|tpot_ms|\n|-|-|\n|rag|9|\n",
        "name,ttft_ms\nchat,400\n\n| name | tpot_ms | host |\n|---|---|---|\n| rag | 9 | lab |\n",
        workbook([["name", "ttft_ms"], ["chat", 400], [], ["name", "tpot_ms", "host"], ["rag", 9, "lab"]]),
        workbook([["Notes"]], [["name", "ttft_ms"], ["chat", 400]], [[], [None, "name", "tpot_ms"], [None, "rag", 9]]),
        "# name,ttft_ms\nchat,400\n# name,tpot_ms\nrag,9\n",
    ],
    ids=range(8),
)
def test_each_table_is_read_under_its_own_header(read, content):
    reading = read(content)
    assert (figures(reading), reading.skipped) == ([("chat", {"ttft_ms": 400}), ("rag", {"tpot_ms": 9})], [])


@pytest.mark.parametrize(
    "content",
    [
        "name,ttft_ms\nchat,400\n\nsetting,value\nthreads,8\n",
        "name,ttft_ms\nchat,400\n\nname,tpot_sm\nrag,8\n",
        "Runs\nname,ttft_ms\nchat,400\nbench,latency\nrag,8\n",
        "name,ttft_ms\nchat,400\n\nname,colour\nrag,8\n",
        "|name|ttft_ms|\n|chat|400|\n\n|size|128|\n|-|-|\n|threads|8|\n",
    ],
)
def test_a_table_of_unknown_columns_is_skipped_whole_and_said_to_be(read, content):
    reading = read(content)
    assert figures(reading) == [("chat", {"ttft_ms": 400})]
    assert [str(row).split(": ")[:2] for row in reading.skipped] == [["line 4", "this whole table"]]


def test_rows_of_words_and_quoted_lines_start_no_table(read):
    reading = read('name,time_us,message\na,1,"x\nname,step_ms,host\n# y"\n\nb,OOM,big\n\nc,failed,no\nd,2,\n')
    assert figures(reading) == [("a", {"time_us": 1}), ("b", {}), ("d", {"time_us": 2})]
    assert reading.results[0].message == "x\nname,step_ms,host\n# y"


def test_tables_of_cases_follow_each_other(written):
    path = written("kind,model\ntrain,gpt2\n# train,x\n\nkind,op,device,backend\nop,attention,l4,compile\n")
    assert [(row.line, row.case.kind) for row in read_cases(path)] == [(2, "train"), (6, "op")]


def test_llama_bench_tables_keep_their_own_settings(read):
    table = "| model | {} | test | t/s |\n|---|---|---|---|\n| m | {} | tg8 | 5.5 ± 0.1 |\n\nbuild: abc (1)\n\n"
    reading = read(table.format("ngl", 99) + table.format("threads", 16))
    assert [result.case.name for result in reading.results] == ["m tg8 ngl=99", "m tg8 threads=16"]


@pytest.mark.parametrize(
    "content",
    [
        "# name,step_ms\nname,time_us\ngemm,410\n",
        "# columns: name, time_us, host, commit\nname,time_us\ngemm,410\n",
        'name,time_us\n# gemm,9\n#gemm,9\n  # "open,9\ngemm,410\n# name,step_ms\n',
        "|name|time_us|\n# |gemm|9|\n|gemm|410|\n",
        "# name,time_us\ngemm,410\n",
        '{"name": "gemm", "time_us": 410}\n# {"name": "gemm", "time_us": 9}\n',
        '[\n{"name": "gemm", "time_us": 410},\n]\n',
    ],
)
def test_a_comment_is_never_a_row_and_never_hides_the_header(read, content):
    reading = read(content)
    assert (figures(reading), reading.skipped) == ([("gemm", {"time_us": 410})], [])


@pytest.mark.parametrize(
    ("cells", "first"),
    [
        (["3/4/2026", "3/16/2026"], "2026-03-04T00:00:00"),
        (["3/4/2026", "16/4/2026"], "2026-04-03T00:00:00"),
        (["3/4/26 10:30", "3/16/26 10:30"], "2026-03-04T10:30:00"),
        (["03-04-2026", "16-04-2026"], "2026-04-03T00:00:00"),
        (["3.4.2026"], "2026-04-03T00:00:00"),
        (["2026/03/04", "16/4/2026"], "2026-03-04T00:00:00"),
        (["4-Mar-26"], "2026-03-04T00:00:00"),
        (["Wed Mar 04 2026 10:30:00 GMT+0100"], "2026-03-04T10:30:00+01:00"),
    ],
)
def test_one_clear_date_settles_its_column(read, cells, first):
    reading = read("name,time_us,timestamp\n" + "".join(f"a,1,{cell}\n" for cell in cells))
    assert (reading.results[0].timestamp, reading.skipped) == (first, [])


@pytest.mark.parametrize("cell", ["46085", "March 2026", "10:30", "4 March", "26-03-14", "4 Mar 2026 10:30 IST"])
def test_no_part_of_a_date_is_guessed(read, cell):
    with pytest.raises(SteptimeError, match=r"column timestamp.*write it as 2025-01-31"):
        read(f"name,time_us,timestamp\na,1,{cell}")


def test_dates_in_both_orders_settle_nothing(read):
    with pytest.raises(SteptimeError, match="day or the month first"):
        read("name,time_us,timestamp\na,1,3/4/2026\na,1,3/16/2026\na,1,16/3/2026")


MARCH_4_MS = (56 * 365 + 14 + 31 + 28 + 3) * 86_400_000  # 56 years with 14 leap days, then to 4 March 2026.
ROWS = [["a", 1.234, MARCH_4_MS], ["b", 402, None]]
NAMES = ["name", "time_us", "timestamp"]
RECORDS = [dict(zip(NAMES, row, strict=True)) for row in ROWS]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps({name: {str(i): record[name] for i, record in enumerate(RECORDS)} for name in NAMES}),
        json.dumps(dict(enumerate(RECORDS))),
        json.dumps({"columns": NAMES, "index": [0, 1], "data": ROWS}),
        json.dumps({"schema": {}, "data": RECORDS}),
        json.dumps(RECORDS),
        workbook([["Runs"], ["# name", "step_ms"], NAMES, ["a", 1.234, datetime(2026, 3, 4, 0, 0)], ["b", 402]]),
    ],
    ids=["columns", "index", "split", "table", "records", "xlsx"],
)
def test_what_pandas_and_excel_save(read, content):
    reading = read(content)
    assert figures(reading) == [("a", {"time_us": 1.234}), ("b", {"time_us": 402})]
    assert datetime.fromisoformat(reading.results[0].timestamp) == datetime(2026, 3, 4)


def test_json_that_only_python_writes_is_read_whole(read):
    rows = [{"name": "a", "time_us": 1}, {"name": "b", "time_us": 2, "mfu": float("nan"), "seed": 2**70}]
    assert figures(read(json.dumps(rows))) == [("a", {"time_us": 1}), ("b", {"time_us": 2})]


def test_a_workbook_whose_cells_would_read_as_empty_is_refused(read):
    rows = [["model", "batch", "seq", "step_ms"], ["gpt2", 4, 8, 1], ["gpt2", None, 16, 2]]
    with pytest.raises(SteptimeError, match="the cells B2:B3 are merged"):
        read(workbook(rows, change=lambda book: book.active.merge_cells("B2:B3")))
    rows[2][1] = "=B2*2"
    with pytest.raises(SteptimeError, match="the formula in B3 was never calculated"):
        read(workbook(rows))


def test_padded_quotes_and_numbers_as_text(read):
    assert figures(read('"name","time_us"  \n"a","1"  \n')) == [("a", {"time_us": 1})]
    assert read('{"avg_latency": "2", "latencies": ["1", "1", "4"]}').results[0].total_ms == 1000


def test_a_name_spelt_in_two_ways_is_pointed_out(read):
    assert "'gemm' and 'GEMM' are kept as different cases" in read("name,time_us\ngemm,1\nGEMM,2").notes[0]


def test_csv_is_written_as_utf8_in_any_locale():
    with redirect_stdout(io.TextIOWrapper(content := io.BytesIO(), "ascii", write_through=True)):
        write_rows([{"name": "café"}], Format.CSV)
        assert content.getvalue() == "name\ncafé\n".encode()


def test_a_small_fraction_is_not_bytes(read):
    reading = read("name,peak_memory_bytes\na,14.9\nb,14.9 GB\nc,3000000000.5")
    assert [result.peak_memory_bytes for result in reading.results] == [14.9e9, 3000000000.5]
    assert "14.9, which is not bytes" in reading.skipped[0].reason


def test_a_very_wide_table_gets_a_short_note(read):
    reading = read("name,time_us," + ",".join(f"tag_c{i}" for i in range(5000)) + "\na,1," + ",".join("1" * 5000))
    assert (len(reading.results[0].tags), reading.notes[0].endswith("tag_c19 and 4,980 more")) == (5000, True)


def test_an_export_with_very_many_samples_reads_back(cli, tmp_path):
    samples = {"time_us": [1.2345678901234567] * (MAX_CELL_CHARACTERS // 18)}
    Store().add([Result(Custom(name="a"), "measured", metrics={"time_us": 1.2}, samples=samples)])
    cli("export --output", tmp_path / "all.csv")
    cli("import", tmp_path / "all.csv", "--store", tmp_path / "copy.db")
    assert next(Store(tmp_path / "copy.db").results()).samples == samples


def test_a_failed_or_empty_export_keeps_the_last_backup(cli, written, monkeypatch):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    backup = written("name,time_us\na,1\n", "backup.csv")
    empty = cli("export --output", backup)
    cli("import", backup)
    monkeypatch.setattr(os, "fsync", full_disk)
    for done in (empty, cli("export --output", backup)):
        assert (done.status, str(backup) in done.err, backup.read_text()) == (2, True, "name,time_us\na,1\n")
