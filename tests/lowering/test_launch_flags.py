"""The settings that a plan prints, read back by each engine's own rules."""

import json
from math import ceil

import pytest

from steptime import Train
from steptime.graph.engines import train_engine
from steptime.prediction.job import prepare


def flags(model, engine, device="h100-sxm", **fields):
    job = prepare(Train(model=model, engine=engine, device=device, **fields))
    return train_engine(engine).launch_flags(job.case, job.architecture)


def settings(*arguments, **fields):
    pairs = (flag.split("=", 1) for flag in flags(*arguments, **fields))
    return {key.removeprefix("parallelism.").removeprefix("pipeline_parallel_"): value for key, value in pairs}


@pytest.mark.parametrize(("ranks", "chunks"), [(4, 1), (4, 5), (8, 2), (3, 1), (8, 4)])
def test_torchtitan_builds_the_stages_that_were_predicted(ranks, chunks):
    layout = {"gpus": 8 * ranks, "pipeline_parallel": ranks, "virtual_stages": chunks, "accumulation": ranks}
    found = settings("llama-3.1-70b", "torchtitan", **layout)
    assert found["schedule"] == ("1F1B" if chunks == 1 else "Interleaved1F1B")
    if 80 % (ranks * chunks):
        parts = json.loads(found["module_fqns_per_model_part"])
        modules = ["tok_embeddings", *(f"layers.{number}" for number in range(80)), "norm", "lm_head"]
        assert (len(parts), [name for part in parts for name in part]) == (ranks * chunks, modules)
    else:
        # _get_pipeline_metadata, where each end counts as one layer by default.
        ends = sum(int(found.get(f"{end}_stage_less_layers", 1)) for end in ("first", "last"))
        assert ceil((80 + ends) / int(found["layers_per_stage"])) == ranks * chunks


@pytest.mark.parametrize(("sharding", "shards"), [("fsdp", 8), ("hsdp", 2), ("ddp", 1)])
def test_torchtitans_degrees_make_up_its_gpus(sharding, shards):
    found = settings("llama-3.1-8b", "torchtitan", gpus=32, tensor_parallel=2, context_parallel=2, sharding=sharding)
    assert [int(found[f"data_parallel_{kind}_degree"]) for kind in ("shard", "replicate")] == [shards, 8 // shards]


def test_torchtitans_own_defaults_are_overridden_where_the_prediction_differs():
    layout = {"gpus": 4, "tensor_parallel": 2, "context_parallel": 2, "sequence_parallel": False}
    found = settings("llama-3.1-8b", "torchtitan", **layout)
    assert (found["activation_remat"], found["enable_sequence_parallel"]) == ("None", "False")
    assert found["context_parallel_load_balancer"].startswith("HeadTail")


def test_megatrons_fsdp_is_told_to_shard():
    line = " ".join(flags("llama-3.1-8b", "megatron", gpus=8, sharding="fsdp"))
    assert "--data-parallel-sharding-strategy optim_grads_params --ckpt-format fsdp_dtensor" in line


def test_megatron_overlaps_tensor_parallelism_only_where_there_is_some():
    assert "--tp-comm-overlap" in flags("llama-3.1-8b", "megatron", gpus=8, tensor_parallel=2)
    assert "--tp-comm-overlap" not in flags("llama-3.1-8b", "megatron", gpus=8, sequence_parallel=True)


def test_megatrons_uneven_layout_holds_every_layer_once():
    words = flags("llama-3.1-70b", "megatron", gpus=24, pipeline_parallel=3)
    layout = words[words.index("--pipeline-model-parallel-layout") + 1]
    assert (layout.replace("|", ""), layout.count("|")) == ("E" + "t" * 80 + "L", 2)


@pytest.mark.parametrize(("device", "backend"), [("h100-sxm", "deepep"), ("gb200", "hybridep")])
def test_megatrons_dispatcher_suits_the_network(device, backend):
    line = " ".join(flags("qwen3-30b-a3b", "megatron", device, gpus=16, expert_parallel=16))
    assert f"--moe-flex-dispatcher-backend {backend}" in line
