import gzip
import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import steptime
from steptime.diagnosis.spans import length, union, without

LOADING = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


def write_trace(path, step_us, events):
    """Three equal steps. Each event is (category, name, start, duration) within one."""
    marked = [("user_annotation", "ProfilerStep#1", 0, step_us), ("cpu_op", "aten::mm", 1, 5), *events]
    rows = [
        {"ph": "X", "cat": category, "name": name, "pid": 0, "ts": 10**9 + step * step_us + start, "dur": duration}
        for step in range(3)
        for category, name, start, duration in marked
    ]
    devices = [{"id": 0, "name": "NVIDIA H100 80GB HBM3"}]
    path.write_text(json.dumps({"deviceProperties": devices, "traceEvents": rows}))
    return path


def kernels(start, count, duration, period):
    return [("kernel", "gemm", start + number * period, duration) for number in range(count)]


def waits(count, period):
    return [("cuda_runtime", "cudaStreamSynchronize", number * period + 100, 910) for number in range(count)]


@pytest.mark.parametrize(
    ("events", "cause", "lost_ms"),
    [
        (kernels(0, 10, 990, 1000), None, 0),
        ([("user_annotation", LOADING, 0, 6000), *kernels(6000, 4, 1000, 1000)], "data", 6),
        (kernels(0, 100, 20, 100), "host-bound", 8),
        ([*kernels(0, 5, 1000, 2000), *waits(5, 2000)], "synchronisation", 5),
        ([*kernels(0, 6, 1000, 1000), ("kernel", "ncclDevKernel_AllReduce", 3000, 7000)], "communication", 4),
    ],
)
def test_idle_time_goes_to_what_the_host_was_doing(tmp_path, events, cause, lost_ms):
    found = steptime.diagnose(write_trace(tmp_path / "trace.json", 10_000, events))
    assert found.measured_ms == pytest.approx(10)
    assert [(each.name, each.lost_ms) for each in found.causes] == ([(cause, pytest.approx(lost_ms))] if cause else [])
    assert [change.cause for change in found.changes] == ([cause] if cause else [])


def test_slow_kernels_show_only_beside_the_model(cli, tmp_path):
    step_us = 4e3 * steptime.predict(steptime.Train(model="llama-3.1-8b", device="h100-sxm")).step_ms
    path = write_trace(tmp_path / "trace.json", step_us, kernels(0, 1, step_us, 0))
    assert "--model" in cli("diagnose", path).out
    assert cli("diagnose", path, "--model", "llama-3.1-8b", "--format", "json").json[0]["cause"] == "slow kernels"


def test_a_trace_is_read_however_it_was_saved(cli, tmp_path):
    text = write_trace(tmp_path / "trace.json", 10_000, kernels(0, 100, 20, 100)).read_text()
    for name, data in {"t.json.gz": gzip.compress(text.encode()), "t.txt": text.encode("utf-16")}.items():
        (tmp_path / name).write_bytes(data)
        assert steptime.diagnose(tmp_path / name).causes[0].name == "host-bound"
    (tmp_path / "cut.json").write_text(text[:500])
    assert "cut short" in cli("diagnose", tmp_path / "cut.json").err


def test_a_real_profilers_trace_shows_a_slow_loader(tmp_path):
    torch = pytest.importorskip("torch")

    def collate(rows):
        time.sleep(0.3)
        return torch.stack(rows)

    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters())
    with torch.profiler.profile() as profiler:
        for batch in torch.utils.data.DataLoader(torch.ones(3, 8), collate_fn=collate):
            model(batch).sum().backward()
            optimizer.step()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    found = steptime.diagnose(tmp_path / "trace.json")
    assert found.parts["data"] >= 300
    assert "num_workers" in next(change.setting for change in found.changes if change.cause == "data")


spans = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=6)


@given(spans, spans)
def test_spans_subtract_as_sets_do(first, second):
    kept, removed = ({tick for start, end in group for tick in range(start, end)} for group in (first, second))
    assert length(without(union(first), union(second))) == len(kept - removed)
