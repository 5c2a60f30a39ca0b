"""Where a server is and how to log in to it. Secrets stay inside `Address`."""

import re
from base64 import b64encode
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import parse_qsl, unquote, urlsplit

from steptime.spec.errors import SteptimeError

Route = Literal["completions", "chat/completions"]
#: Plain completions come first, since no chat template or reasoning parser stands between them and the model.
ROUTES: tuple[Route, ...] = ("completions", "chat/completions")

_HEADER_SAFE = re.compile(r"[!-~]+")
# OpenAI and its imitators quote both ends of a wrong key, with stars between.
_MASKED_KEY = re.compile(r"\S*\*{3,}\S*")
_MAX_CHARACTERS = 200
# A shorter value in a query, such as a version's number, is no secret, and hiding it would garble messages.
_MIN_SECRET_CHARACTERS = 8


@dataclass(frozen=True)
class Address:
    #: Up to /v1, with no password or query, so it can be printed and stored.
    base: str
    #: Those to try, in order.
    routes: tuple[Route, ...]
    query: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)

    def url(self, route: str) -> str:
        return f"{self.base}/{route}?{self.query}" if self.query else f"{self.base}/{route}"

    def quoted(self, text: str) -> str:
        """A server's or a library's words as one short line, without the secrets that they may repeat."""
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(secret, "[hidden]")
        words = (word[:_MAX_CHARACTERS] for word in text.split()[:_MAX_CHARACTERS])
        return _MASKED_KEY.sub("[hidden]", " ".join(words))[:_MAX_CHARACTERS]


def parse_address(url: str, api_key: str | None) -> Address:
    """`url` is the server's root, its /v1, or one of `ROUTES` under that. No error repeats it."""
    url = url.strip()
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise SteptimeError("the url is not an HTTP address; write it as in http://localhost:8000")
    path, routes = parts.path.rstrip("/"), ROUTES
    if route := next((route for route in reversed(ROUTES) if path.endswith(f"/{route}")), None):
        path, routes = path.removesuffix(f"/{route}"), (route,)
    elif not re.search(r"/v\d\w*(/|$)", path):
        path += "/v1"

    secrets = [value for _, value in parse_qsl(parts.query) if len(value) >= _MIN_SECRET_CHARACTERS]
    headers = {}
    if key := (api_key or "").strip().removeprefix("Bearer "):
        if not _HEADER_SAFE.fullmatch(key):
            raise SteptimeError("the API key holds a space or a character that HTTP cannot send; copy it again")
        headers["Authorization"] = f"Bearer {key}"
        secrets.append(key)
    if parts.username or parts.password:
        user, password = unquote(parts.username or ""), unquote(parts.password or "")
        token = b64encode(f"{user}:{password}".encode()).decode()
        headers["Authorization"] = f"Basic {token}"
        secrets += [token, password or user]
    base = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
    return Address(base, routes, parts.query, headers, tuple(filter(None, (*secrets, parts.query))))
