"""A case's text comes from a template. It must be what plain JSON of the case would be."""

import json

import pytest

from steptime import Custom, Generate, Op, Serve, Train
from steptime.spec.identity import identity_of
from steptime.store.case_text import case_text

CASES = [
    Train(model="gpt2", gpus=1, name="100% %(seq)s \N{GREEK SMALL LETTER MU}"),
    Train(model="gpt2", gpus=16, name="b"),
    Train(model="gpt2", gpus=16, name=None),
    Train(model="gpt2", gpus=32, nodes=None),
    Train(model="gpt2", gpus=32, nodes=8),
    Train(model="gpt2", method="lora", lora_rank=8, checkpointing=True),
    Train(model="gpt2", method="full", lora_rank=8, checkpointing="selective"),
    Train(model="gpt2", gpus=4, tensor_parallel=2, engine_version="4.57"),
    Train(model="gpt2", gpus=4, tensor_parallel=1, engine_version=None),
    Generate(model="gpt2", price=1, batch=1),
    Serve(model="gpt2", tensor_parallel=2),
    Serve(model="gpt2", tensor_parallel=4),
    Serve(model="gpt2", gpus=2),
    Serve(model="gpt2", gpus=4),
    Op(op="gemm", m=1, n=2, k=3),
    Custom(name="a"),
]


def compact(value):
    return json.dumps(value, separators=(",", ":"))


@pytest.mark.parametrize("order", [CASES, CASES[::-1]])
def test_templates_leave_no_trace(order):
    for case in order:
        text, identity, given = case_text(case), identity_of(case), dict(sorted(case.given().items()))
        defaults = {name: value for name, value in case.effective().items() if name not in given}
        assert text.stored == compact({"given": given, "defaults": defaults})
        assert text.original == compact(sorted(identity.original.items()))
        assert text.added == (compact(sorted(identity.added.items())) if identity.added else "")
