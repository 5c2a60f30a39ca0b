"""The bounds that spare a training search most of its grid must not change its answer."""

import random

import pytest

import steptime
from steptime import Train
from steptime.planning.frontier import Search

DEVICES = ("l4", "l40s", "rtx-4090", "a100-sxm-40gb", "a100-sxm-80gb", "h100-pcie", "h100-sxm", "b200", "mi300x")
OPTIONS = {
    "precision": ("bf16", "mixed-bf16"),
    "loss": ("fused",),
    "offload": ("optimizer", "activations"),
    "optimizer": ("adamw-8bit", "sgd"),
    "mean_seq": (60, 120),
    "compile": (True,),
}


def drawn_question(seed):
    draw = random.Random(seed)
    job = Train(
        model=draw.choice(("llama-3.2-1b", "llama-3.1-8b", "qwen3-30b-a3b", "llama-3.1-70b")),
        method=draw.choice(("full", "lora", "qlora")),
        seq=draw.choice((128, 1024, 8192)),
        tokens=10**8,
        **{name: draw.choice(values) for name, values in OPTIONS.items() if draw.random() < 0.2},
    )
    return job, {
        "price": {device: round(draw.uniform(0.5, 4), 2) for device in draw.sample(DEVICES, 4)},
        "global_batch": draw.choice((None, 16, 48, 256)),
        "deadline": draw.choice((None, None, "10m", "3h")),
        "budget": draw.choice((None, None, None, 20)),
    }


def answer(job, question):
    found = steptime.plan(job, **question)
    return [one and one.case for one in (*found.choices, found.rival, found.closest)], found.binding


@pytest.mark.parametrize("seed", range(6))
def test_the_plan_is_that_of_a_search_that_rules_nothing_out(seed, monkeypatch):
    job, question = drawn_question(seed)
    pruned = answer(job, question)
    monkeypatch.setattr(Search, "beats", lambda *bounds: False)
    assert pruned == answer(job, question)
