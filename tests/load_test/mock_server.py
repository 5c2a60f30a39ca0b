"""An OpenAI-compatible server on loopback whose latencies are known. It counts two tokens a word and five more.

python tests/load_test/mock_server.py TTFT_MS TPOT_MS    prints its URL, and serves until its input closes
"""

import asyncio
import json
import sys
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from time import perf_counter


@dataclass
class Mock:
    ttft_s: float = 0.0
    tpot_s: float = 0.0
    tokens_a_chunk: int = 1
    routes: tuple = ("completions", "chat/completions")
    models: tuple = ("tiny",)
    key: str | None = None
    counts_tokens: bool = True
    #: Fields that it answers with status 422.
    refuses: tuple = ()
    #: It stops after this many tokens, as at an end-of-text token.
    stops_at: int | None = None
    #: From a request's number, counted from 0, to None or one of: status, event, cut, hang, garbage.
    fault: object = lambda number: None
    #: The body of each request, with when it came, and when its first and last tokens were written.
    seen: list = field(default_factory=list)
    most_open: int = 0
    url: str = ""
    _open: int = 0

    async def serve(self, reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while not writer.is_closing():
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                await self._answer(first.split()[1].partition("?")[0].removeprefix("/v1/"), headers, body, writer)
        writer.close()

    async def _answer(self, route, headers, body, writer):
        came_s, login = perf_counter(), headers.get("authorization")
        if self.key and login != f"Bearer {self.key}":
            return _reply(writer, 401, {"error": {"message": f"wrong key: {login}"}})
        if route == "models":
            return _reply(writer, 200, {"data": [{"id": name, "owned_by": "sglang"} for name in self.models]})
        if route == "log":
            return _reply(writer, 200, [[one["came_s"], one["first_s"], one["last_s"]] for one in self.seen])
        if route not in self.routes:
            return _reply(writer, 404, {"detail": "Not Found"})
        request = json.loads(body) | {"came_s": came_s}
        if any(name in request for name in self.refuses):
            return _reply(writer, 422, {"detail": "unexpected field"})
        fault = self.fault(len(self.seen))
        self.seen.append(request)
        if fault == "status":
            return _reply(writer, 503, {"error": {"message": f"overloaded, {login}"}})
        self._open += 1
        self.most_open = max(self.most_open, self._open)
        try:
            return await self._stream(request, fault, writer)
        finally:
            self._open -= 1

    async def _stream(self, request, fault, writer):
        is_chat = "messages" in request
        request["text"] = request["messages"][0]["content"] if is_chat else request["prompt"]
        limit = request.get("max_tokens") or request["max_completion_tokens"]
        tokens = min(limit, self.stops_at or limit)
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
        if is_chat:
            writer.write(_event({"choices": [{"delta": {"role": "assistant", "content": ""}}]}))
        token = _event({"choices": [{"delta": {"content": " a"}} if is_chat else {"text": " a"}]})
        for place in sorted({*range(0, tokens, self.tokens_a_chunk), tokens - 1}):
            await asyncio.sleep(request["came_s"] + self.ttft_s + place * self.tpot_s - perf_counter())
            request["last_s"] = perf_counter()
            request.setdefault("first_s", request["last_s"])
            writer.write(token)
        if fault == "hang":
            await asyncio.sleep(30)
        usage = {"prompt_tokens": 2 * len(request["text"].split()) + 5, "completion_tokens": tokens}
        ending = [{"choices": [{"finish_reason": "length" if tokens == limit else "stop"}]}]
        if self.counts_tokens and request.get("stream_options"):
            ending.append({"choices": [], "usage": usage})
        broken = {"cut": [], "event": [{"error": {"message": "engine died"}}, "[DONE]"], "garbage": ["<html>"]}
        writer.write(b"".join(map(_event, broken.get(fault, [*ending, "[DONE]"]))) + b"0\r\n\r\n")


def _reply(writer, status, content):
    data = json.dumps(content).encode()
    writer.write(b"HTTP/1.1 %d X\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n" % (status, len(data)))
    writer.write(data)


def _event(content):
    data = f"data: {content if isinstance(content, str) else json.dumps(content)}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(data), data)


@contextmanager
def running(**settings):
    mock, ready, stop = Mock(**settings), threading.Event(), []

    async def main():
        server = await asyncio.start_server(mock.serve, "127.0.0.1", 0, backlog=4096)
        mock.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        stopped, loop = asyncio.Event(), asyncio.get_running_loop()
        stop.append(lambda: loop.call_soon_threadsafe(stopped.set))
        ready.set()
        await stopped.wait()
        server.close()

    thread = threading.Thread(target=asyncio.run, args=(main(),), daemon=True)
    thread.start()
    assert ready.wait(30)
    try:
        yield mock
    finally:
        stop[0]()
        thread.join(30)


if __name__ == "__main__":
    with running(ttft_s=float(sys.argv[1]) / 1e3, tpot_s=float(sys.argv[2]) / 1e3) as server:
        print(server.url, flush=True)
        sys.stdin.read()
