"""The decoder against transformers, on tiny random models of each family and on real checkpoints."""

import os

import pytest
import torch
import transformers

import steptime
from steptime.runtime.native.checkpoint import RandomCheckpoint
from steptime.runtime.native.config import decoder_config
from steptime.runtime.native.engine import NativeEngine
from steptime.runtime.native.files import find_model
from steptime.runtime.native.tokenizer import Tokenizer
from steptime.runtime.native.weights import load_model
from steptime.spec.models.load import load_config

LLAMA3_ROPE = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama 2": {"num_key_value_heads": 4},
    "llama 3.2": {"rope_scaling": LLAMA3_ROPE | {"original_max_position_embeddings": 32}, "tie_word_embeddings": True},
    "linear rope": {"rope_scaling": {"type": "linear", "factor": 4.0}, "rope_theta": 500.0, "rms_norm_eps": 0.01},
    "biases": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1},
    "mistral": {"model_type": "mistral", "sliding_window": 5, "head_dim": 24},
    "qwen2": {"model_type": "qwen2", "sliding_window": 5, "max_window_layers": 1},
    "qwen2 window": {"model_type": "qwen2", "sliding_window": 5, "max_window_layers": 1, "use_sliding_window": True},
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
}
slow = pytest.mark.skipif(not os.environ.get("STEPTIME_SLOW_TESTS"), reason="set STEPTIME_SLOW_TESTS=1; needs 12 GB")


@torch.no_grad()
def assert_matches(model, peer, prompts, new_tokens, within, **options):
    """Each greedy token and its logits, against transformers run on each sequence alone and with no cache."""
    engine = NativeEngine(model, len(prompts), max(map(len, prompts)) + new_tokens, **options)
    engine.prefill(prompts)
    logits, tokens = [engine.logits.clone()], [engine.tokens.clone()]
    for _ in range(new_tokens - 1):
        engine.step()
        logits.append(engine.logits.clone())
        tokens.append(engine.tokens.clone())
    for prompt, actual, chosen in zip(
        prompts, torch.stack(logits, 1).cpu(), torch.cat(tokens, 1).tolist(), strict=True
    ):
        expected = peer(torch.tensor([prompt + chosen[:-1]])).logits[0, -new_tokens:]
        print(f"largest difference {(actual - expected).abs().max():.2g}")
        torch.testing.assert_close(actual, expected, atol=within, rtol=0)
        assert chosen == expected.argmax(-1).tolist()
    return engine


def random_prompts(*lengths, vocab=258):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(vocab, (length,), generator=generator).tolist() for length in lengths]


@pytest.mark.parametrize("backend", [None, "torch"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers_in_a_ragged_batch(save_model, load, family, backend):
    folder, peer = save_model(**FAMILIES[family])
    assert_matches(load(folder), peer, random_prompts(19, 1, 7), 12, 1e-4, backend=backend)


@pytest.mark.parametrize("backend", ["reference", "triton", "cpp", "rms_norm:triton+gemv:torch"])
def test_each_backend_matches_transformers(save_model, load, backend, request):
    request.getfixturevalue("cpp") if backend == "cpp" else pytest.importorskip("triton")
    folder, peer = save_model(**FAMILIES["qwen3"], attention_bias=True, num_hidden_layers=1)
    assert_matches(load(folder), peer, random_prompts(9, 4), 3, 1e-4, backend=backend)


def test_a_batch_too_large_for_gemv_matches(save_model, load):
    folder, peer = save_model()
    assert_matches(load(folder), peer, random_prompts(*[3] * 17), 3, 1e-4)


def test_a_sharded_checkpoint_matches(save_model, load):
    folder, peer = save_model(shard_size="50KB")
    assert len(list(folder.glob("*.safetensors"))) > 3
    assert_matches(load(folder), peer, random_prompts(5), 3, 1e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("backend", [None, "torch", "triton"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_cuda_graph_matches_transformers(save_model, load, family, backend):
    folder, peer = save_model(**FAMILIES[family])
    prompts = random_prompts(19, 1, 7)
    engine = assert_matches(load(folder, device="cuda"), peer, prompts, 12, 1e-3, backend=backend)
    last = engine.tokens.flatten().tolist()
    assert engine.mode == "CUDA graph"
    assert list(engine.generate(prompts, 12))[-1] == last
    engine.prefill(prompts)
    torch.cuda.set_sync_debug_mode("error")
    try:
        engine.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def assert_real_weights_match(files):
    model = load_model(files.config, files.checkpoint(), torch.device("cpu"), torch.float32)
    peer = transformers.AutoModelForCausalLM.from_pretrained(files.folder, dtype=torch.float32)
    tokenizer, text = Tokenizer(files.folder), "Who wrote Hamlet?"
    prompt = tokenizer.encode_chat(text) if tokenizer.has_chat_template else tokenizer.encode(text)
    assert_matches(model, peer, [prompt], 64, 1e-3)


def test_smollm2_matches_transformers_and_knows_who_wrote_hamlet():
    try:
        files = find_model("HuggingFaceTB/SmolLM2-135M-Instruct")
        files.checkpoint()
    except steptime.SteptimeError as error:
        if "cannot fetch" not in str(error):
            raise
        pytest.skip(str(error))
    assert_real_weights_match(files)
    assert "Shakespeare" in steptime.run(str(files.folder), "Who wrote Hamlet?", new_tokens=12).text


def test_llama_3_2_1b_matches_transformers_when_its_weights_are_present():
    from huggingface_hub import try_to_load_from_cache

    ids = ("meta-llama/Llama-3.2-1B-Instruct", "meta-llama/Llama-3.2-1B")
    cached = (try_to_load_from_cache(hub_id, "model.safetensors") for hub_id in ids)
    folders = [os.environ.get("STEPTIME_LLAMA_1B"), *(os.path.dirname(f) for f in cached if isinstance(f, str))]  # noqa: PTH120
    if not (folder := next(filter(None, folders), None)):
        pytest.skip("Llama 3.2 1B is not in the Hugging Face cache, and STEPTIME_LLAMA_1B names no folder")
    assert_real_weights_match(find_model(folder))


@slow
def test_llama_3_2_1b_matches_transformers_at_full_size():
    rope = LLAMA3_ROPE | {"original_max_position_embeddings": 8192}
    fields = load_config("llama-3.2-1b") | {"rope_scaling": rope, "rope_theta": 500000.0, "rms_norm_eps": 1e-5}
    checkpoint = RandomCheckpoint(torch.device("cpu"))
    model = load_model(decoder_config(fields), checkpoint, torch.device("cpu"), torch.float32)
    with transformers.initialization.no_init_weights():
        peer = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**fields))
    peer.tie_weights()
    for name, parameter in peer.named_parameters():
        parameter.data = checkpoint.read(name, *parameter.shape)
    assert peer.num_parameters() == 1_235_814_400
    assert_matches(model, peer.eval(), random_prompts(64, vocab=128256), 8, 1e-3)
