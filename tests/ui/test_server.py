"""The server's guards, and how the command starts and stops."""

import json
import os
import signal
import socket
import subprocess
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil
import pytest
from calculator_page import steptime_ui

from steptime.ui.server import MAX_REQUEST_BYTES
from steptime.ui.worker import AnswerProcess

QUESTION = json.dumps({"ask": "answer", "kind": "generate", "fields": {"model": "gpt2", "device": "l4"}}, indent=1)


def request(url, method="POST", path="/answer", **headers):
    connection = HTTPConnection(urlsplit(url).netloc, timeout=120)
    headers = {"Content-Type": "application/json"} | {name.replace("_", "-"): text for name, text in headers.items()}
    connection.request(method, path, QUESTION if method == "POST" else None, headers)
    response = connection.getresponse()
    return response, response.read()


def test_the_page_is_answered_under_either_name_of_loopback(served):
    for host in (urlsplit(served).netloc, "localhost:9000"):
        response, body = request(served, Host=host, Origin=f"http://{host}")
        assert (response.status, json.loads(body)["fits"]) == (200, True)
    policy = request(served, "GET", "/")[0].headers["Content-Security-Policy"]
    assert ("default-src 'none'" in policy, "unsafe" in policy) == (True, False)


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({"Origin": "https://example.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Host": "example.test", "Origin": "http://example.test"}, 403),
        ({"Host": "localhost.example.test", "method": "GET", "path": "/"}, 403),
        ({"Content_Type": "text/plain"}, 415),
        ({"Content_Length": str(MAX_REQUEST_BYTES + 1)}, 413),
        ({"Content_Length": "-1"}, 411),
        ({"method": "GET", "path": "/../server.py"}, 404),
    ],
)
def test_other_requests_are_refused(served, changes, status):
    response, body = request(served, **changes)
    assert (response.status, list(json.loads(body))) == (status, ["error"])


def test_a_case_past_the_time_limit_is_stopped_and_the_next_is_answered():
    fields = {"model": "qwen3-8b", "device": "l4", "rate": "1", "requests": "1e6", "new_tokens_std": "50"}
    answers = AnswerProcess(time_limit_s=2)
    try:
        slow = answers.ask(json.dumps({"ask": "answer", "kind": "serve", "fields": fields}).encode())
        assert "takes over 2 seconds" in json.loads(slow)["error"]["message"]
        assert json.loads(answers.ask(QUESTION.encode()))["fits"]
    finally:
        answers.close()


def test_a_port_in_use_is_named(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        outcome = cli("ui --port", port)
    assert (outcome.status, f"port {port} is in use" in outcome.err) == (2, True)


def test_it_listens_on_loopback_and_ctrl_c_ends_it_quietly():
    def as_in_a_terminal():
        os.setsid()
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with steptime_ui(stderr=subprocess.PIPE, preexec_fn=as_in_a_terminal) as (url, process):
        server = psutil.Process(process.pid)
        assert [one.laddr.ip for one in server.net_connections()] == ["127.0.0.1"]
        assert request(url, "GET", "/")[0].status == 200
        children = server.children()
        os.killpg(process.pid, signal.SIGINT)
        assert (process.wait(60), process.stderr.read()) == (130, "")
        assert [child.is_running() for child in children] == [False, False]
