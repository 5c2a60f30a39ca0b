"""The caller's handle on a server. Importing this loads no torch."""

import os
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection, Pipe
from typing import Self

from steptime.measurement.environment import Hardware
from steptime.measurement.processes.messages import Request, Response
from steptime.measurement.processes.torchrun import torchrun_place
from steptime.spec.errors import SteptimeError
from steptime.spec.text import last_line

# Most to least. An import that starts CUDA spoils every fork, and macOS cannot fork once Metal is loaded.
_PRELOADS = (
    (
        *("torch", "steptime.measurement.runner", "peft", "torch.distributed.fsdp"),
        *("steptime.measurement.trainers.loop_run", "steptime.measurement.generate", "steptime.measurement.native"),
        *("transformers.models.auto.modeling_auto", "transformers.models.llama.modeling_llama"),
    ),
    ("torch",),
    (),
)
_SERVER = "steptime.measurement.processes.server"
_PROBE = Request("steptime.measurement.processes.child:probe", timeout_s=600)


class Worker:
    """Runs requests one at a time, each in fresh processes. All of them end when this process does, however it ends."""

    def __init__(self) -> None:
        if not hasattr(os, "fork"):
            raise SteptimeError("measuring needs Linux or macOS; on Windows, run it under WSL")
        self._server: subprocess.Popen[bytes] | None = None
        for preload in _PRELOADS[-1:] if sys.platform == "darwin" else _PRELOADS:
            self._preload = preload
            reply = self.call(_PROBE)
            if reply.status == "ok":
                self.hardware: Hardware = reply.value
                break
            self.close()
        else:
            raise SteptimeError(f"torch cannot use this machine: {reply.value}")
        if place := torchrun_place():
            self.hardware = self.hardware._replace(devices=place.world_size)

    def call(self, request: Request | str) -> Response:
        """A word in place of a request is a command of the server's own."""
        try:
            if self._server is None:
                self._start()
            self._connection.send(request)
            reply: Response = self._connection.recv()
        except (EOFError, ConnectionError):
            self._log.seek(0)
            said = last_line(self._log.read().decode(errors="replace"))
            self.close()
            return Response("error", f"the measuring process died: {said or 'it was killed'}")
        except BaseException:
            # After Ctrl-C the reply would otherwise answer the next request.
            self.close()
            raise
        sys.stderr.write(reply.log)
        return reply

    def _start(self) -> None:
        ours, theirs = Pipe()
        self._connection: Connection = ours
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the server
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
            # Libraries ask torch.cuda.is_available() as they load, and the usual check would start the driver.
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        }
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-m", _SERVER, str(theirs.fileno()), *self._preload],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=environment,
                # Ctrl-C then reaches the caller alone, which ends the rest in order.
                start_new_session=True,
            )

    def close(self) -> None:
        if server := self._server:
            self._server = None
            self._connection.close()
            self._log.close()
            try:
                server.wait(2)
            except subprocess.TimeoutExpired:
                server.kill()
                server.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
