"""Reading a model from a GGUF file's header."""

import struct

import pytest
from gguf_files import Shape
from hypothesis import given
from hypothesis import strategies as st

import steptime
from steptime import Generate, SteptimeError
from steptime.spec.models.load import load_architecture


def predict(model, **fields):
    return steptime.predict(Generate(model=str(model), device="rtx-3060", **fields))


@pytest.mark.parametrize(
    "shape",
    [Shape(), Shape(tied=True), Shape(experts=8), Shape("qwen3moe", experts=16), Shape("gemma3", layers=12, window=64)],
)
def test_a_file_is_predicted_as_its_config_is(tmp_path, shape):
    read = predict(shape.write(tmp_path / "m.gguf"), prompt=2000)
    named = predict(shape.write_config(tmp_path / "m.json"), prompt=2000, engine="llama.cpp", quantization="f16")
    assert (read.case.engine, read.case.quantization) == ("llama.cpp", "f16")
    for metric in ("params", "ttft_ms", "tpot_ms", "peak_memory_bytes"):
        assert read.metrics[metric] == pytest.approx(named.metrics[metric], rel=0.01), metric


def test_a_long_list_of_tokens_is_skipped(tmp_path):
    plain = predict(Shape().write(tmp_path / "a.gguf"))
    with_tokens = predict(Shape().write(tmp_path / "b.gguf", tokens=[f"t{number}" for number in range(5000)]))
    assert with_tokens.total_ms == plain.total_ms
    assert with_tokens.file_bytes == (tmp_path / "b.gguf").stat().st_size


def test_any_part_names_a_split_model_and_a_missing_part_is_named(tmp_path):
    Shape().write(tmp_path / "m.gguf", split_max_tensors=30)
    parts = sorted(tmp_path.glob("m-*.gguf"))
    whole = predict(Shape().write(tmp_path / "whole.gguf"))
    assert len(parts) == 3
    assert [predict(part).peak_memory_bytes for part in parts] == [whole.peak_memory_bytes] * 3
    parts[1].unlink()
    with pytest.raises(SteptimeError, match=r"cannot read .*00002-of-00003"):
        predict(parts[0])
    with pytest.raises(SteptimeError, match="one part of a split model"):
        predict(parts[0].rename(tmp_path / "renamed.gguf"))


def test_one_of_ollamas_blobs_is_a_gguf_file(tmp_path):
    (tmp_path / "blobs").mkdir()
    assert predict(Shape().write(tmp_path / "blobs" / "sha256-0a1b")).case.engine == "llama.cpp"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "not a GGUF file"),
        (lambda data: data[:300], "damaged .it ends early"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:4] + struct.pack("<I", 99) + data[8:], "version 99"),
        (lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:], "it claims .* tensors"),
        (lambda data: data[:16] + struct.pack("<Q", 2**60) + data[24:], "it claims .* keys"),
        (lambda data: data.replace(b"token_embd", b"image_embd"), "holds no language model"),
        (lambda data: data.replace(b"block_count", b"block_total"), "gives no llama.block_count"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, damage, cause):
    file = Shape(layers=1).write(tmp_path / "m.gguf")
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(SteptimeError, match=f"m.gguf.*{cause}"):
        predict(file)


@pytest.fixture(scope="module")
def small_file(tmp_path_factory):
    shape = Shape(layers=1, hidden=32, width=32, heads=2, kv_heads=1, head_dim=16, vocab=32)
    return shape.write(tmp_path_factory.mktemp("gguf") / "m.gguf")


@given(place=st.integers(0, 1300), value=st.integers(0, 255))
def test_a_changed_byte_gives_an_answer_or_a_message(small_file, place, value):
    data = bytearray(small_file.read_bytes())
    data[place] = value
    changed = small_file.with_name(f"{place}-{value}.gguf")
    changed.write_bytes(data)
    (result,) = steptime.predict_cases([Generate(model=str(changed), device="rtx-3060")])
    assert result.message if result.status == "error" else result.total_ms > 0


def test_what_contradicts_the_file_is_refused(tmp_path):
    file = Shape().write(tmp_path / "m.gguf")
    with pytest.raises(SteptimeError, match="is f16, not q4_k_m"):
        predict(file, quantization="q4_k_m")
    with pytest.raises(SteptimeError, match=r"a GGUF file is for engine llama.cpp"):
        predict(file, engine="vllm")
    with pytest.raises(SteptimeError, match="for transformers, name the model"):
        steptime.predict(steptime.Train(model=str(file), device="l4"))
    with pytest.raises(SteptimeError, match="No such file"):
        load_architecture(str(tmp_path / "absent.gguf"))
