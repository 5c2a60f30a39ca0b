import subprocess
import sys

import pytest
import torch

from steptime import SteptimeError
from steptime.runtime.registry import choose_backends, load_kernel

CPU = torch.device("cpu")


def test_named_operators_win_over_a_bare_backend_which_wins_over_defaults():
    assert choose_backends(None, {"gemv": "triton"}) == dict.fromkeys(choose_backends(None), "torch") | {
        "gemv": "triton"
    }
    chosen = choose_backends("rms_norm:triton + gemv:torch", {"gemv": "compile", "add": "compile"})
    assert [chosen[op] for op in ("rms_norm", "gemv", "add", "rope")] == ["triton", "torch", "compile", "torch"]
    chosen = choose_backends("gemm:torch+triton", {"add": "compile"})
    assert [chosen[op] for op in ("gemm", "add")] == ["torch", "triton"]


@pytest.mark.parametrize(
    ("backend", "cause"),
    [
        ("tritn", "Did you mean triton"),
        ("rmsnorm:torch", "unknown operator 'rmsnorm'. Did you mean rms_norm"),
        ("add:zzz", "no backend 'zzz' is installed. Use torch"),
        ("add:", "no backend '' is installed"),
        ("triton+torch", "names several"),
        ("add:torch+add:triton", "gives add twice"),
    ],
)
def test_bad_backends_name_their_cause(backend, cause):
    with pytest.raises(SteptimeError, match=cause):
        load_kernel("add", choose_backends(backend)["add"], CPU)


@pytest.mark.parametrize(
    ("backend", "variant", "cause"),
    [
        ("torch", "tile:64", "it has none"),
        ("triton", "tiles:64", "no setting 'tiles'; use tile or warps"),
        ("triton", "tile", "whole number"),
        ("triton", "tile:-1", "whole number"),
        ("triton", "tile:1+tile:2", "tile twice"),
    ],
)
def test_bad_variants_name_their_cause(backend, variant, cause):
    pytest.importorskip(backend)
    with pytest.raises(SteptimeError, match=cause):
        load_kernel("relu", backend, CPU, variant)


def test_operators_work_where_triton_is_not_installed():
    script = """
import sys, torch
sys.modules["triton"] = None
from steptime.runtime.registry import choose_backends, load_kernel
print(load_kernel("add", choose_backends(None)["add"], torch.device("cpu"))(torch.ones(1), torch.ones(1)).item())
load_kernel("add", "triton", torch.device("cpu"))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "2.0\n"
    assert "Triton is not installed" in done.stderr
