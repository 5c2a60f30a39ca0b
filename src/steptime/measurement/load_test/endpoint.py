"""Finds out what a server serves, which requests it accepts, and how it counts a prompt's tokens."""

import asyncio
import json
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import aiohttp

from steptime.measurement.load_test.address import Address, Route
from steptime.measurement.load_test.prompts import PromptWriter, Tokenizing
from steptime.measurement.load_test.stream import TimedRequest, open_session, send
from steptime.spec.errors import SteptimeError, either

_LISTING_TIMEOUT_S = 30
_PROBE_TOKENS = 2
_SHORT_WORDS, _LONG_WORDS = 16, 2048
_TRIES, _PAUSE_S = 3, 0.2
_USAGE = {"stream_options": {"include_usage": True}}


class Dialect(NamedTuple):
    """The fields of a request on which servers differ."""

    limit_field: str
    extras: dict[str, Any]


# A strict server refuses a field that it does not know, so each asks for less than the one before.
_DIALECTS = (
    Dialect("max_tokens", {**_USAGE, "ignore_eos": True}),
    Dialect("max_tokens", _USAGE),
    Dialect("max_completion_tokens", _USAGE),
    Dialect("max_tokens", {}),
)


class ServedModel(NamedTuple):
    #: What requests call it.
    name: str
    #: The checkpoint behind that name, and the server's software, where the server says.
    root: str | None = None
    owner: str | None = None


@dataclass(frozen=True)
class Endpoint:
    address: Address
    model: ServedModel
    route: Route
    dialect: Dialect
    #: None if the server does not count a prompt's tokens.
    tokenizing: Tokenizing | None = None

    async def complete(self, session: aiohttp.ClientSession, prompt: str, new_tokens: int) -> TimedRequest:
        text = (
            {"prompt": prompt} if self.route == "completions" else {"messages": [{"role": "user", "content": prompt}]}
        )
        body = {"model": self.model.name, **text, "stream": True, self.dialect.limit_field: new_tokens}
        return await send(session, self.address, self.route, body | self.dialect.extras)


async def connect(
    address: Address, model: str | None, served_name: str | None, prompt: int, timeout_s: float
) -> Endpoint:
    """Its few short requests also warm the server up. `prompt` is the length, in tokens, that matters most."""
    async with open_session(address, timeout_s) as session:
        served = _choose(await _listed(session, address, timeout_s), model, served_name)
        endpoint, short = await _first_accepted(session, address, served)
        if short.prompt_tokens is None:
            return endpoint
        # The short probe overstates the tokens of a word, so this one is no longer than the load's own prompts.
        words = min(max(prompt * _SHORT_WORDS // short.prompt_tokens, 2 * _SHORT_WORDS), _LONG_WORDS)
        long = await _probe(session, endpoint, words)
        if not long.prompt_tokens or long.prompt_tokens <= short.prompt_tokens:
            return endpoint
        tokens_per_word = (long.prompt_tokens - short.prompt_tokens) / (words - _SHORT_WORDS)
        added_tokens = short.prompt_tokens - tokens_per_word * _SHORT_WORDS
        return replace(endpoint, tokenizing=Tokenizing(added_tokens, tokens_per_word))


async def _listed(session: aiohttp.ClientSession, address: Address, timeout_s: float) -> list[ServedModel]:
    """Empty where the server lists nothing."""
    timeout = aiohttp.ClientTimeout(total=min(timeout_s, _LISTING_TIMEOUT_S))
    try:
        async with session.get(address.url("models"), allow_redirects=False, timeout=timeout) as reply:
            text = await reply.read()
    except TimeoutError:
        raise SteptimeError(f"{address.base} did not answer within {timeout.total:g} s; check the url") from None
    except aiohttp.ClientConnectorError as error:
        raise SteptimeError(
            f"cannot reach {address.base}; check the url, and that the server is up ({address.quoted(str(error))})"
        ) from None
    except (aiohttp.ClientError, OSError, ValueError):
        return []
    if reply.status == 401:
        raise _key_refused(address)
    try:
        return [ServedModel(str(one["id"]), one.get("root"), one.get("owned_by")) for one in json.loads(text)["data"]]
    except (ValueError, LookupError, TypeError):
        return []


def _choose(listed: list[ServedModel], model: str | None, served_name: str | None) -> ServedModel:
    wanted = served_name or model
    if match := next((one for one in listed if one.name == wanted), None):
        return match
    if len(listed) == 1 and not served_name:
        return listed[0]
    if wanted:
        return ServedModel(wanted)
    if listed:
        raise SteptimeError(
            f"the server lists {len(listed)} models; give one, such as {either(one.name for one in listed[:5])}"
        )
    raise SteptimeError("the server lists no model; check the url, or give the model as the first argument")


async def _first_accepted(
    session: aiohttp.ClientSession, address: Address, model: ServedModel
) -> tuple[Endpoint, TimedRequest]:
    refusals = []
    for route in address.routes:
        for dialect in _DIALECTS:
            endpoint = Endpoint(address, model, route, dialect)
            probe = await _probe(session, endpoint, _SHORT_WORDS)
            if not probe.fault:
                return endpoint, probe
            if probe.http_status in (401, 403):
                raise _key_refused(address)
            if probe.http_status not in (400, 422):
                break
        refusals.append((probe.http_status in (404, 405), f"{address.base}/{route} gave: {probe.fault}"))
    # A route that exists says more than one that does not.
    _, refusal = min(refusals, key=lambda refusal: refusal[0])
    raise SteptimeError(f"the server did not complete a short prompt for {model.name}; {refusal}")


async def _probe(session: aiohttp.ClientSession, endpoint: Endpoint, words: int) -> TimedRequest:
    """A server that is busy or unsteady gets a few tries."""
    for _ in range(_TRIES):
        probe = await endpoint.complete(session, PromptWriter(Tokenizing()).write(words), _PROBE_TOKENS)
        if not probe.fault or probe.http_status in (400, 401, 403, 404, 405, 422):
            break
        await asyncio.sleep(_PAUSE_S)
    return probe


def _key_refused(address: Address) -> SteptimeError:
    problem = "refused the API key" if address.headers else "asks for an API key"
    return SteptimeError(f"{address.base} {problem}; put its key in OPENAI_API_KEY")
