"""Generation graphs against the engines that run here: transformers' generate() and the native decoder."""

from collections import Counter

import pytest

from steptime import Generate, Train
from steptime.graph.engines import native
from steptime.ops.gemm import Gemm
from steptime.prediction.job import prepare
from steptime.spec.models.load import load_config

torch = pytest.importorskip("torch")

WIDER = {"hidden_size": 256, "intermediate_size": 896, "num_hidden_layers": 4, "vocab_size": 2048}


def watch_generate(oracle, case):
    model = oracle.build(Train(model=case.model, precision=case.precision)).eval()
    model.generation_config.eos_token_id = None
    prompts = torch.randint(3, 100, (case.batch, case.prompt))
    with oracle.Watcher() as watcher:
        for weight in model.parameters():
            watcher.follow(weight.untyped_storage())
        model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=case.new_tokens)
    return watcher


def gemms_of(graph):
    found = Counter()
    for stage in graph.stages:
        for op, _, calls in stage.launches:
            if isinstance(op, Gemm) and op.batch == 1:
                found[(*sorted((op.m, op.n)), op.k)] += calls * stage.repeats
    return found


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in ("llama", "qwen3", "phi3", "gpt2", "gpt_bigcode", "gemma3_text", "qwen3_5_text")),
        ("deepseek_v3", {"first_k_dense_replace": 2}),
    ],
)
def test_transformers_runs_the_matmuls_of_the_graph(oracle, config_file, family, changes):
    model = config_file(family, **changes)
    case = Generate(
        model=model, engine="transformers", device="h100-sxm", precision="fp32", batch=3, prompt=21, new_tokens=2
    )
    assert gemms_of(prepare(case).graph) == watch_generate(oracle, case).gemms


@pytest.mark.parametrize(("family", "prompt", "new_tokens"), [("llama", 96, 2), ("phi3", 96, 2), ("llama", 2, 30)])
def test_peak_memory_agrees_with_transformers(oracle, config_file, family, prompt, new_tokens):
    model = config_file(family, **WIDER)
    sizes = {"batch": 4, "prompt": prompt, "new_tokens": new_tokens}
    case = Generate(model=model, engine="transformers", device="h100-sxm", **sizes)
    memory = prepare(case).graph.memory
    weights = memory.parts["weights"]
    assert memory.peak_bytes - weights == pytest.approx(watch_generate(oracle, case).peak - weights, rel=0.15)


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
@pytest.mark.parametrize("tied", [False, True])
def test_weights_and_cache_agree_with_the_native_decoder(config_file, quantization, tied):
    from steptime.runtime.native.checkpoint import RandomCheckpoint
    from steptime.runtime.native.config import decoder_config
    from steptime.runtime.native.decoder import new_cache
    from steptime.runtime.native.weights import load_model

    path = config_file("llama", **WIDER, tie_word_embeddings=tied)
    checkpoint = RandomCheckpoint(torch.device("cpu"))
    model = load_model(decoder_config(load_config(path)), checkpoint, torch.device("cpu"), torch.bfloat16, quantization)
    cache = new_cache(model, 3, 700)
    case = Generate(model=path, engine="native", device="h100-sxm", batch=3, max_len=700, quantization=quantization)
    parts = prepare(case).graph.memory.parts
    held = {tensor.data_ptr(): tensor.nbytes for tensor in model.tensors}
    assert parts["weights"] == pytest.approx(sum(held.values()), rel=0.01)
    assert parts["kv_cache"] == sum(tensor.nbytes for tensor in (*cache.keys, *cache.values))


def test_the_graph_knows_the_native_decoders_limits():
    from steptime.runtime.native import config, decoder

    assert (native.FAMILIES, native.GEMV_ROWS) == (config.FAMILIES, decoder.GEMV_ROWS)
