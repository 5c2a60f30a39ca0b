"""Compiling and caching the cpp backend, with a one-line source in place of the kernels."""

import pytest
import torch

from steptime import SteptimeError
from steptime.runtime.cpp import build, library
from steptime.runtime.native.engine import NativeEngine


@pytest.fixture
def source(cpp, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    (tmp_path / "replay.cpp").write_text('extern "C" int answer() { return 42; }')
    return tmp_path / "replay.cpp"


def cached(tmp_path):
    return list((tmp_path / "steptime" / "cpp").iterdir())


def test_it_compiles_once_for_each_source(source, tmp_path):
    assert build.build().answer() == 42
    [first] = cached(tmp_path)
    inode = first.stat().st_ino
    build.build()
    assert first.stat().st_ino == inode
    source.write_text(source.read_text().replace("42", "43"))
    assert build.build().answer() == 43


def test_a_truncated_library_is_rebuilt(source, tmp_path):
    build.build()
    [path] = cached(tmp_path)
    whole = path.read_bytes()
    path.unlink()  # this process has the old file mapped
    path.write_bytes(whole[:5000])
    build.build()
    assert path.stat().st_size == len(whole)


def test_a_cache_that_others_can_write_to_is_not_used(source, tmp_path):
    (tmp_path / "steptime" / "cpp").mkdir(parents=True)
    (tmp_path / "steptime" / "cpp").chmod(0o777)
    assert build.build().answer() == 42
    assert cached(tmp_path) == []


def test_a_failed_compile_gives_its_cause_and_leaves_nothing(source, tmp_path):
    source.write_text("#error too old")
    with pytest.raises(build.BuildError, match=r"too old.*needs C\+\+20"):
        build.build()
    assert cached(tmp_path) == []


@pytest.mark.parametrize("lack", ["no C++ compiler named absent++", "this CPU lacks AVX2"])
def test_the_engine_falls_back_to_torch_and_says_why(cpp, folder, load, monkeypatch, lack):
    expected = list(NativeEngine(load(folder), 1, 8).generate([[1, 2]], 5))
    if "compiler" in lack:
        monkeypatch.setenv("CXX", "absent++")
    else:
        monkeypatch.setattr(build, "_processor_flags", lambda: {"fma", "f16c"})
    monkeypatch.setattr(library, "_library", library._library.__wrapped__)
    engine = NativeEngine(load(folder), 1, 8)
    assert engine.choice.backends == {"torch"}
    assert lack in engine.choice.warning
    assert list(engine.generate([[1, 2]], 5)) == expected
    assert NativeEngine(load(folder), 1, 8, backend="torch").choice.warning is None
    with pytest.raises(SteptimeError, match="backend cpp cannot run here"):
        NativeEngine(load(folder, torch.bfloat16), 1, 8, backend="cpp")
