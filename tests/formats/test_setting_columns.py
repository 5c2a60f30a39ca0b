"""A cell that would change the answer is understood, or it is an error."""

import pytest

from steptime.formats.cases import read_cases
from steptime.spec.case import CASE_TYPES

SPELLINGS = {
    "tensor_parallel": ["tp", "TP size", "tp_degree", "tensor_parallel", "tensor_model_parallel_size"],
    "pipeline_parallel": ["pp", "pipeline_size", "pipeline_parallel", "pipeline_parallel_size", "pipeline_stages"],
    "context_parallel": ["cp", "context_parallel_size"],
    "expert_parallel": ["ep", "moe_ep_size", "expert_model_parallel_size"],
    "data_parallel": ["dp", "data_parallel_size"],
}
# The axis over which a kind spreads `gpus` when nothing else is said.
IMPLIED = {"train": "data_parallel", "generate": "tensor_parallel"}


@pytest.fixture
def row_of(written):
    def read(kind, **cells):
        cells = {"kind": kind, "model": "qwen3-30b-a3b", **cells} | ({"concurrency": 4} if kind == "serve" else {})
        (row,) = read_cases(written(",".join(cells) + "\n" + ",".join(f'"{cell}"' for cell in cells.values())))
        return row

    return read


@pytest.mark.parametrize("kind", ["train", "generate", "serve"])
@pytest.mark.parametrize(("axis", "column"), [(axis, name) for axis, names in SPELLINGS.items() for name in names])
def test_a_degree_of_parallelism_is_never_ignored(row_of, kind, axis, column):
    row = row_of(kind, gpus=8, **{column: 8})
    if axis in CASE_TYPES[kind].model_fields:
        assert getattr(row.case, axis) == 8
    elif axis == IMPLIED.get(kind):
        assert row_of(kind, **{column: 8}).case.gpus == row.case.gpus == 8
        assert "but gpus is 8" in row_of(kind, gpus=8, **{column: 2}).error
    else:
        assert f"is not modelled for {kind}" in row.error
    assert row_of(kind, **{column: 1}).case.gpus == 1


def test_two_columns_must_agree(row_of):
    assert "another column gives a different tensor_parallel" in row_of("serve", gpus=8, tp=4, tensor_parallel=8).error
    assert "another column gives a different tensor_parallel" in row_of("generate", tp=4, tp_size=8).error


def test_another_tools_setting_is_an_error_unless_it_is_off_or_restated(row_of):
    assert "state it in the column sharding" in row_of("train", zero_stage=3).error
    assert "not modelled for generate" in row_of("generate", num_beams=4).error
    assert "not modelled for train" in row_of("train", ring_parallel_degree=4).error
    assert row_of("train", trace="profile.json").error is None
    assert row_of("train", zero_stage=3, sharding="zero3").case.sharding == "zero3"
    assert row_of("generate", load_in_4bit="false", num_beams=1).case.quantization is None


def test_named_cases_and_stored_results_keep_such_columns_as_tags(read):
    assert read("name,tp,quant,time_us\na,8,awq,1").results[0].tags == {"tp": 8, "quant": "awq"}
    (stored,) = read("kind,model,status,step_ms,source,pp\ntrain,gpt2,ok,1,imported,8").results
    assert (stored.case.gpus, stored.tags) == (1, {"pp": 8})


@pytest.mark.parametrize("cells", [{"batch": "8,128"}, {"seq": "128,512"}, {"seq": "1,024", "batch": "4,256"}])
def test_a_list_in_a_cell_is_an_error(row_of, cells):
    assert "a list? A cell holds one value" in row_of("train", **cells).error


@pytest.mark.parametrize("seq", ["1,024", "8,192", "16,384", "1,536", "2,000"])
def test_a_size_with_a_thousands_comma_is_a_number(row_of, seq):
    assert row_of("train", seq=seq).case.seq == int(seq.replace(",", ""))
    assert row_of("train", seq=seq, samples="1,500").case.samples == 1500
