"""Answers the page's requests in a child process, which can be ended when one takes too long."""

import gc
import json
import subprocess
import sys
from contextlib import suppress
from threading import Lock, Timer

from steptime.ui.respond import error_reply, respond
from steptime.ui.tabs import TABS

TIME_LIMIT_S = 15.0
_READY = b"ready\n"


class AnswerProcess:
    """Takes one request at a time. Each request and each reply is one line of JSON."""

    def __init__(self, time_limit_s: float = TIME_LIMIT_S) -> None:
        self._time_limit_s, self._lock, self._is_closed = time_limit_s, Lock(), False
        self._is_ready = False
        self._start()

    def ask(self, request: bytes) -> bytes:
        with self._lock:
            child = self._child
            assert child.stdin
            assert child.stdout
            self._is_ready = self._is_ready or child.stdout.readline() == _READY
            timer, reply = Timer(self._time_limit_s, child.kill), b""
            timer.daemon = True
            timer.start()
            with suppress(OSError):
                # In JSON, a line break can only be white space.
                child.stdin.write(request.replace(b"\n", b" ") + b"\n")
                child.stdin.flush()
                reply = child.stdout.readline()
            timer.cancel()
            if reply.endswith(b"\n"):
                return reply
            self._stop()
            if not self._is_closed:
                self._start()
        return error_reply(
            f"this case takes over {self._time_limit_s:g} seconds or too much memory; make it smaller, or use"
            " `steptime predict`"
        ).encode()

    def close(self) -> None:
        self._is_closed = True
        self._child.kill()
        with self._lock:
            self._stop()

    def _start(self) -> None:
        # -P keeps the working directory's modules out, and a session of its own keeps Ctrl-C for the parent.
        command = [sys.executable, "-P", "-m", __name__]
        self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        self._is_ready = False

    def _stop(self) -> None:
        with suppress(OSError), self._child:
            self._child.kill()


def _answer_lines() -> None:
    """Ends when the parent does, since that closes the pipe."""
    for kind, tab in TABS.items():
        # This loads the modules and the constants before anyone waits for them.
        respond(json.dumps({"ask": "answer", "kind": kind, "fields": tab.example}))
    gc.freeze()
    output = sys.stdout.buffer
    output.write(_READY)
    output.flush()
    for line in sys.stdin.buffer:
        output.write(respond(line.decode(errors="replace")).encode() + b"\n")
        output.flush()


if __name__ == "__main__":
    _answer_lines()
