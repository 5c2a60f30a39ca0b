"""The real huggingface_hub client, in a process of its own, against a stand-in Hub on loopback."""

import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

CONFIG = (Path(__file__).parents[1] / "fixtures" / "models" / "llama.json").read_bytes()
MODELOPT = b'{"quantization": {"quant_algo": "FP8"}}'
REFUSALS = {"gated": (401, "GatedRepo"), "missing": (404, "RepoNotFound"), "adapter": (404, "EntryNotFound")}
REFUSALS |= {"expired": (401, "Other"), "scoped": (403, "Other"), "limited": (429, "Other"), "down": (503, "Other")}
LOAD = """
import json, sys
from steptime import SteptimeError
from steptime.spec.models.load import load_architecture

def answer(model):
    try:
        return load_architecture(model).quantization or load_architecture(model).hidden
    except SteptimeError as error:
        return str(error)

print(json.dumps([answer(model) for model in sys.argv[1:]]))
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.paths.append(self.path)
        status, code = REFUSALS.get(self.path.split("/")[2], (200, None))
        is_side_file = self.path.endswith("hf_quant_config.json")
        if is_side_file and "/fp8/" not in self.path:
            status, code = 404, "EntryNotFound"
        self.body = MODELOPT if is_side_file else CONFIG
        self.send_response(status)
        headers = {"X-Error-Code": code} if code else {"ETag": f'"{len(self.body)}"', "Content-Length": len(self.body)}
        for name, value in (headers | {"X-Repo-Commit": "0" * 40}).items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def load(port, home, *models, **settings):
    inherited = {name: value for name, value in os.environ.items() if not name.upper().startswith("HF_")}
    own = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(home), "HF_HUB_DISABLE_TELEMETRY": "1"}
    env = inherited | own | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"} | settings
    done = subprocess.run([sys.executable, "-c", LOAD, *models], env=env, capture_output=True, text=True, check=True)
    return json.loads(done.stdout)


def test_only_configs_are_fetched_and_each_refusal_names_its_fix(hub, tmp_path):
    models = ("org/tiny", "org/fp8", "org/gated", "org/missing", "org/adapter", "org/gated", "org/a--b")
    found, quantized, gated, missing, adapter, _, malformed = load(hub.server_port, tmp_path, *models)
    assert (found, quantized) == (64, "fp8")
    assert "is gated" in gated
    assert "HF_TOKEN" in gated
    assert "check the spelling" in missing
    assert "has no config.json" in adapter
    assert {path.rpartition("/")[2] for path in hub.paths} == {"config.json", "hf_quant_config.json"}
    assert sum("gated" in path for path in hub.paths) == 1
    assert "check the spelling" in malformed

    hub.paths.clear()
    cached, other = load(hub.server_port, tmp_path, "org/tiny", "org/other", HF_HUB_OFFLINE="1")
    assert cached == 64
    assert "HF_HUB_OFFLINE" in other
    assert hub.paths == []


def test_a_refused_token_or_an_unwritable_cache_is_not_blamed_on_the_network(hub, tmp_path):
    (file := tmp_path / "file").touch()
    models = ("org/expired", "org/scoped", "org/limited", "org/down", "org/tiny")
    fixes = ("renew HF_TOKEN", "HF_TOKEN may read it", "rate limit", "(HTTP 503); try again later", "can be written")
    for message, fix in zip(load(hub.server_port, tmp_path, *models, HF_HUB_CACHE=str(file)), fixes, strict=True):
        assert fix in message


def test_an_unreachable_hub(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        (message,) = load(closed.getsockname()[1], tmp_path, "org/tiny")
    assert message.startswith("cannot fetch org/tiny from the Hugging Face Hub (Connect")
