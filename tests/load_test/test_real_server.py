"""The load generator against `transformers serve` on loopback, with a tiny random model."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from steptime import measure_serve

START_S = 180


def save_model(folder):
    """It spells words out, a token a character, and has no end-of-text token to stop at."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    letters = Tokenizer(models.BPE({letter: place for place, letter in enumerate("abcdefghijklmnopqrstuvwxyz ")}, []))
    letters.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=27, bos_token_id=None, eos_token_id=None, **sizes)).save_pretrained(folder)


@pytest.fixture
def url(tmp_path):
    for module in ("transformers", "fastapi", "uvicorn", "openai"):
        pytest.importorskip(module)
    save_model(tmp_path / "model")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", tmp_path / "model", "--device", "cpu"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    log = tmp_path / "server.log"
    with log.open("w") as file:
        server = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    try:
        deadline = time.monotonic() + START_S
        while "Uvicorn running" not in log.read_text():
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


def test_lengths_are_met_with_a_tokenizer_that_the_client_never_sees(url, tmp_path):
    model, load = str(tmp_path / "model"), {"concurrency": 2, "requests": 4, "prompt": 199, "new_tokens": 12}
    (result,) = measure_serve(url, model, served_name=model, api_key="none", store=tmp_path / "load.db", **load)
    assert (result.status, result.tags["mean_prompt"], result.tags["mean_new_tokens"]) == ("ok", 199, 12)
    assert result.total_ms == pytest.approx(result.ttft_ms + 11 * result.tpot_ms)
    assert result.tpot_ms > 0
