"""Sends one request, and times the server-sent events of its answer."""

import json
from dataclasses import dataclass
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import aiohttp

from steptime.measurement.load_test.address import Address

_MAX_ERROR_BYTES = 2**16
_MAX_LINE_BYTES = 2**24
_TEXT_KEYS = ("content", "reasoning_content", "reasoning", "tool_calls", "refusal")
# TCP tries a connection again after a second, so a wait this long means that the server did not accept the first try.
_UNACCEPTED_S = 0.5


@dataclass(slots=True)
class TimedRequest:
    """One request and its answer. Times are those of `perf_counter`."""

    asked_tokens: int
    #: When the request was written to its socket, so that the client's own work is not put down to the server.
    sent_s: float = 0
    #: The first and last events that held text.
    first_text_s: float = 0
    last_text_s: float = 0
    text_events: int = 0
    #: The first and last events that held a choice, with text or without. Special tokens have no text.
    first_choice_s: float = 0
    last_choice_s: float = 0
    #: As the server counted them.
    prompt_tokens: int | None = None
    counted_tokens: int | None = None
    finish_reason: str | None = None
    is_done: bool = False
    http_status: int | None = None
    #: Why it failed.
    fault: str | None = None

    @property
    def known_tokens(self) -> int | None:
        """An event may hold several tokens, so only the server's count or a reached limit says how many came."""
        if self.counted_tokens is not None:
            return self.counted_tokens
        return self.asked_tokens if self.finish_reason == "length" else None

    @property
    def new_tokens(self) -> int:
        return self.text_events if self.known_tokens is None else self.known_tokens

    @property
    def first_token_s(self) -> float:
        return self.first_text_s or self.first_choice_s

    @property
    def last_token_s(self) -> float:
        """A closing event with no text counts only if some token has yet to be seen."""
        return self.last_text_s if self.text_events >= self.new_tokens else self.last_choice_s

    def take(self, line: bytes, now_s: float) -> None:
        """One line of the stream. Raises `ValueError` if it is no part of a good answer."""
        if not line.startswith((b"data:", b"error:")):
            return
        name, _, data = line.partition(b":")
        data = data.strip()
        if data == b"[DONE]":
            self.is_done = True
        if data in (b"[DONE]", b""):
            return
        event = json.loads(data.decode(errors="replace"))
        if name == b"error" or event.get("error") or event.get("object") == "error":
            raise ValueError(_error_text(event))
        if usage := event.get("usage"):
            self.prompt_tokens = _count(usage.get("prompt_tokens"))
            self.counted_tokens = _count(usage.get("completion_tokens"))
        if choices := event.get("choices"):
            self._take_choice(choices[0], now_s)

    def _take_choice(self, choice: dict[str, Any], now_s: float) -> None:
        self.first_choice_s, self.last_choice_s = self.first_choice_s or now_s, now_s
        if choice.get("text") or any(map((choice.get("delta") or {}).get, _TEXT_KEYS)):
            self.first_text_s, self.last_text_s = self.first_text_s or now_s, now_s
            self.text_events += 1
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        if self.finish_reason in ("abort", "error"):
            raise ValueError(f"the answer ended with finish_reason {self.finish_reason}")


def open_session(address: Address, timeout_s: float) -> aiohttp.ClientSession:
    """With no cap on connections, so that no request waits for another."""
    tracing = aiohttp.TraceConfig()
    tracing.on_request_chunk_sent.append(_note_sent)
    return aiohttp.ClientSession(
        # uvicorn closes an idle connection after 5 seconds, and a request written just then would be lost.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        # Compression would hold tokens back.
        headers=address.headers | {"Content-Type": "application/json", "Accept-Encoding": "identity"},
        timeout=aiohttp.ClientTimeout(total=timeout_s),
        trace_configs=[tracing],
    )


async def send(session: aiohttp.ClientSession, address: Address, route: str, body: dict[str, Any]) -> TimedRequest:
    """Never raises for what a server does: a failure is a request with a fault."""
    request = TimedRequest(asked_tokens=body.get("max_tokens") or body["max_completion_tokens"])
    data = json.dumps(body).encode()
    request.sent_s = perf_counter()
    try:
        # A redirect would carry the prompts, and perhaps the key, to a server that the user did not name.
        async with session.post(
            address.url(route), data=data, allow_redirects=False, trace_request_ctx=request
        ) as reply:
            request.http_status = reply.status
            await _receive(reply, request)
    except TimeoutError:
        request.fault = f"no whole answer within the timeout of {session.timeout.total:g} s"
    except (json.JSONDecodeError, AttributeError, LookupError, TypeError, RecursionError):
        request.fault = "the stream holds an event that is not an OpenAI completion"
    except (aiohttp.ClientError, OSError, ValueError) as error:
        request.fault = address.quoted(str(error) or type(error).__name__)
    return request


async def _note_sent(session: aiohttp.ClientSession, context: SimpleNamespace, sent: object) -> None:
    request, now_s = context.trace_request_ctx, perf_counter()
    if request and now_s - request.sent_s < _UNACCEPTED_S:
        request.sent_s = now_s


async def _receive(reply: aiohttp.ClientResponse, request: TimedRequest) -> None:
    if reply.status != 200:
        raise ValueError(f"HTTP {reply.status}: {await _refusal(reply)}")
    unfinished = b""
    while data := await reply.content.readany():
        now_s = perf_counter()
        *lines, unfinished = (unfinished + data).split(b"\n")
        for line in lines:
            request.take(line, now_s)
        if len(unfinished) > _MAX_LINE_BYTES:
            raise ValueError(f"the stream holds a line of over {_MAX_LINE_BYTES // 2**20} MiB")
    request.take(unfinished, perf_counter())
    if not (request.first_choice_s or request.is_done):
        raise ValueError(f"the answer is {reply.content_type} with no streamed tokens")
    if not (request.finish_reason or request.is_done):
        raise ValueError("the stream was cut off before its end")
    if not (request.first_choice_s and request.new_tokens):
        raise ValueError("the answer holds no token")


async def _refusal(reply: aiohttp.ClientResponse) -> str:
    if location := reply.headers.get("Location"):
        return f"redirected to {location}; give that as the url"
    text = (await reply.content.read(_MAX_ERROR_BYTES)).decode(errors="replace")
    try:
        return _error_text(json.loads(text))
    except ValueError:
        return text or reply.reason or ""


def _error_text(error: object) -> str:
    """The innermost message of {"error": {"message": ...}} and its likes."""
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message") or error.get("detail")):
        error = inner
    return str(error)


def _count(value: object) -> int | None:
    return value if isinstance(value, int) and 0 < value < 2**40 else None
