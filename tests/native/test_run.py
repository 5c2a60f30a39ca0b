"""`steptime run`, and what it says about checkpoints that it cannot run."""

import json
import weakref
from itertools import islice

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import steptime
from steptime.reporting.reply import stream_text
from steptime.runtime.native import reply as replies
from steptime.runtime.native.tokenizer import Tokenizer
from steptime.spec.collector import collector_paused


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def edit_weights(folder, **tensors):
    weights = load_file(folder / "model.safetensors") | tensors
    save_file({name: value.clone() for name, value in weights.items() if value is not None}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


def refusal(cli, model, *more):
    outcome = cli("run", model, "hi", *more)
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    return outcome.err


def test_a_reply_is_transformers_reply_to_the_chat_template(save_model):
    folder, peer = save_model()
    reply = steptime.run(str(folder), "hi", system="be brief", new_tokens=20, precision="fp32")
    prompt = transformers.AutoTokenizer.from_pretrained(folder).decode(reply.prompt_tokens)
    assert prompt == "<start>system: be brief<end><start>user: hi<end><start>assistant: "
    first = next(reply)
    assert len(reply.tokens) < 20
    assert reply.text.startswith(first)
    assert reply.tokens == peer.generate(torch.tensor([reply.prompt_tokens]), max_new_tokens=20)[0, -20:].tolist()
    assert not reply.finished


def test_any_listed_end_token_stops_the_reply_and_is_not_printed(folder):
    tokens = (reply := steptime.run(str(folder), "hi", new_tokens=8)).text and reply.tokens
    stop = next(token for token in tokens if token != tokens[0])
    edit_json(folder / "generation_config.json", eos_token_id=[256, stop])
    stopped = steptime.run(str(folder), "hi", new_tokens=8)
    assert stopped.text == steptime.run(str(folder), "hi", new_tokens=tokens.index(stop)).text
    assert (stopped.finished, stopped.tokens) == (True, tokens[: tokens.index(stop) + 1])


@pytest.mark.parametrize("backend", [None, "torch"])
@pytest.mark.parametrize("pieces", [0, 1, 99])
def test_a_dropped_replys_weights_are_freed_at_once_without_the_collector(folder, monkeypatch, backend, pieces):
    loaded, load_model = [], replies.load_model

    def watch(*arguments):
        loaded.append(weakref.ref(model := load_model(*arguments)))
        return model

    monkeypatch.setattr(replies, "load_model", watch)
    with collector_paused():
        reply = steptime.run(str(folder), "hi", new_tokens=8, backend=backend)
        list(islice(reply, pieces))
        del reply
        assert [model() for model in loaded] == [None]


def test_a_character_of_several_tokens_streams_whole(folder):
    tokenizer = Tokenizer(folder)
    assert list(tokenizer.stream(tokenizer.encode("a€<end>b"), tokenizer.encode("é"))) == ["a", "", "", "€", "", "b"]


def test_a_stray_byte_token_does_not_end_the_stream(tmp_path):
    vocab = {"<0xC3>": 0, "<0xA9>": 1, "<0xFF>": 2, "a": 3}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], byte_fallback=True))
    tokenizer.decoder = tokenizers.decoders.ByteFallback()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    assert "".join(Tokenizer(tmp_path).stream([0, 1, 2, 3, 3], [])) == "é\ufffdaa"


def test_a_reply_cannot_command_the_terminal(capsys):
    stream_text(["a\n\tb\x1b", "[2J"])
    assert capsys.readouterr().out == "a\n\tb [2J\n"


def test_text_goes_to_stdout_and_figures_to_stderr(cli, folder):
    flags = ("--new-tokens", 9, "--temperature", 0.7, "--top-k", 20, "--seed", 3, "--quantization", "int4")
    outcome = cli("run", folder, "hi", "--no-chat", *flags)
    assert outcome.status == 0
    assert "2 tokens in, 9 out (cut short), the first after" in outcome.err
    [row] = cli("run", folder, "hi", "--no-chat", "--format", "json", *flags).json
    assert (row["prompt"], row["new_tokens"], row["finished"]) == (2, 9, False)
    assert len(outcome.out) == len(row["text"]) + 1 > 1


def test_a_base_model_continues_the_text_up_to_its_context(cli, folder):
    (folder / "chat_template.jinja").unlink()
    outcome = cli("run", folder / "config.json", "x" * 125, "--format", "json")
    assert outcome.json[0]["new_tokens"] == 3
    assert "has no chat template" in outcome.err
    assert "leaves room for 3 new" in outcome.err
    assert "needs a chat template" in refusal(cli, folder, "--system", "be brief")
    assert "has 128 tokens" in cli("run", folder, "x" * 128).err
    assert "the text is empty" in cli("run", folder, "").err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--new-tokens 0", "new_tokens must be 1 or more"),
        ("--temperature nan", "temperature must be 0 or more"),
        ("--temperature 1 --top-p 0", "top_p must be above 0"),
        ("--top-k 5", "give a temperature too"),
        ("--backend gemv:tirton", "Did you mean triton?"),
        ("--backend gemvv:torch", "unknown operator 'gemvv'"),
        ("--quantization fp8", "'fp8' is not one of"),
    ],
)
def test_bad_flags_are_named(cli, folder, flags, message):
    assert message in refusal(cli, folder, *flags.split())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "gemma2"}, "llama, mistral, qwen2 or qwen3 models, and this one is gemma2"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, "this model's is yarn"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "this model's is dynamic"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "not a valid llama config"),
        ({"rope_parameters": {"rope_theta": "1e4"}}, "RoPE settings"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 0.0}}, "RoPE settings"),
        ({"partial_rotary_factor": 0.5}, "does not support partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "does not support hidden_act gelu"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "is already quantised"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2.input_layernorm.weight"),
        ({"intermediate_size": 128}, "has shape [96, 64], but its config.json calls for [128, 64]"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused(cli, folder, fields, message):
    edit_json(folder / "config.json", **fields)
    assert message in refusal(cli, folder)


def test_int4_needs_whole_groups(cli, save_model):
    assert "this model has 72; use int8" in refusal(cli, save_model(intermediate_size=72)[0], "--quantization", "int4")


def test_damaged_and_pickled_checkpoints_are_refused(cli, folder):
    weights = folder / "model.safetensors"
    edit_weights(folder, **{"model.norm.weight": torch.ones(64, dtype=torch.int8)})
    assert "is stored as torch.int8" in refusal(cli, folder)
    weights.write_bytes(weights.read_bytes()[:-10])
    assert "is damaged" in refusal(cli, folder)
    weights.rename(folder / "pytorch_model.bin")
    assert "pickled weights are never loaded" in refusal(cli, folder)
    (folder / "tokenizer.json").unlink()
    assert "has no tokenizer.json" in refusal(cli, folder)
    assert "there is no file or folder" in refusal(cli, folder / "absent")
    assert "has no published weights" in refusal(cli, "cs336-small")


def test_an_index_must_name_shards_beside_it(cli, save_model):
    folder, _ = save_model(shard_size="50KB")
    (shard := next(folder.glob("*.safetensors"))).unlink()
    assert f"has no {shard.name}" in refusal(cli, folder)
    for name in ("../other.safetensors", "weights.bin", 5):
        edit_json(folder / "model.safetensors.index.json", weight_map={"lm_head.weight": name})
        assert "not a .safetensors file beside it" in refusal(cli, folder)


def test_code_in_a_checkpoint_is_never_run(cli, folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "custom.Config"})
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.T", None]}, tokenizer_class="T")
    assert cli("run", folder, "hi", "--new-tokens", 1).status in (0, 2)
    assert not (folder / "ran").exists()


def test_weights_that_overflow_give_an_error_and_not_noise(cli, folder):
    edit_weights(folder, **{"model.norm.weight": torch.full((64,), 1e6)})
    outcome = cli("run", folder, "hi", "--precision", "fp16")
    assert (outcome.status, outcome.out.strip()) == (2, "")
    assert "not finite" in outcome.err
