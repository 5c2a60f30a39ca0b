"""Serves the page on loopback, to this machine's browser and to no other site."""

import errno
import os
import re
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from socketserver import TCPServer
from typing import Any

from steptime.api.devices import devices
from steptime.spec.errors import SteptimeError
from steptime.ui.respond import error_reply
from steptime.ui.site import page_files
from steptime.ui.worker import AnswerProcess

# Room for the largest config that the readers take, in base64.
MAX_REQUEST_BYTES = 2 * 2**20
# Any port, since a tunnel may change it. A site that points its own name at 127.0.0.1 still sends that name.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d{1,5})?")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self';"
        " base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class CalculatorServer(ThreadingHTTPServer):
    """Port 0 takes any free port. Use it in a `with` block, and call `serve_forever`."""

    # On Windows this would let two servers share a port.
    allow_reuse_address = os.name != "nt"
    request_queue_size = 64

    def __init__(self, port: int) -> None:
        self.files = page_files("served", devices())
        # By path. With a process of its own, the answer to a keystroke never waits for the last one's chart.
        self.processes = {"/answer": AnswerProcess(), "/extras": AnswerProcess()}
        try:
            super().__init__(("127.0.0.1", port), _PageHandler)
        except OSError as error:
            problem = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be used ({error.strerror})"
            raise SteptimeError(f"port {port} {problem}; give another with --port, or 0 for any free one") from None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_address[1]}/"

    def server_bind(self) -> None:
        # HTTPServer would also ask the DNS for this machine's name.
        TCPServer.server_bind(self)

    def server_close(self) -> None:
        super().server_close()
        for process in self.processes.values():
            process.close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A tab that closes in mid-request is no error."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _PageHandler(BaseHTTPRequestHandler):
    server: CalculatorServer
    protocol_version = "HTTP/1.1"
    timeout = 60
    # Otherwise each reply's body waits 40 ms for its headers to be acknowledged.
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        name = self.path.partition("?")[0].removeprefix("/") or "index.html"
        if not self._is_from_the_page():
            self._refuse(HTTPStatus.FORBIDDEN, f"open the calculator at {self.server.url}")
        elif name not in self.server.files:
            self._refuse(HTTPStatus.NOT_FOUND, "there is no such page")
        else:
            self._send(self.server.files[name], _TYPES.get(PurePosixPath(name).suffix, "application/json"))

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not self._is_from_the_page():
            self._refuse(HTTPStatus.FORBIDDEN, "only the calculator's own page may ask")
        elif self.path not in self.server.processes:
            self._refuse(HTTPStatus.NOT_FOUND, "there is no such page")
        elif self.headers.get_content_type() != "application/json":
            self._refuse(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "a request is JSON")
        elif not re.fullmatch(r"[0-9]{1,18}", length):
            self._refuse(HTTPStatus.LENGTH_REQUIRED, "a request states its length")
        elif int(length) > MAX_REQUEST_BYTES:
            self._refuse(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"this is over {MAX_REQUEST_BYTES // 2**20} MiB of text")
        else:
            self._send(self.server.processes[self.path].ask(self.rfile.read(int(length))), "application/json")

    def log_message(self, format: str, *args: Any) -> None:
        """Every keystroke is a request, so none is logged."""

    def _is_from_the_page(self) -> bool:
        host = self.headers.get("Host", "")
        return bool(_LOOPBACK_HOST.fullmatch(host)) and self.headers.get("Origin") in (None, f"http://{host}")

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        self._send(error_reply(message).encode(), "application/json", status)

    def _send(self, body: bytes, content_type: str, status: HTTPStatus = HTTPStatus.OK) -> None:
        self.send_response(status)
        headers = _HEADERS | {"Content-Type": f"{content_type}; charset=utf-8", "Content-Length": str(len(body))}
        if status != HTTPStatus.OK:
            # A body that was not read must not be taken for the next request.
            headers["Connection"] = "close"
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
