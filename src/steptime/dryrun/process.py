"""Runs a dry run in a forked child, which can see a notebook's objects and cannot change them."""

import os
import pickle
import runpy
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from steptime.dryrun.recording import Recording, Target
from steptime.spec.errors import SteptimeError, require_extra
from steptime.spec.text import last_line

_POLL_S = 0.01
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE")


class UserCode(NamedTuple):
    name: str
    work: Callable[[], object]
    #: `work` is one step, to be called until there are enough.
    repeat: bool = False
    #: Follows the message of a failure.
    hint: str = "--show-output gives the traceback"
    timeout_hint: str = "raise --timeout"


class RunLimits(NamedTuple):
    #: Recorded after the first.
    steps: int = 2
    timeout_s: float = 600
    gpus: int = 1
    #: Pass on what the code prints, to stderr.
    show_output: bool = False


def script_code(path: Path, args: Sequence[str]) -> UserCode:
    def work() -> None:
        sys.argv = [str(path), *args]
        sys.path.insert(0, str(path.resolve().parent))
        try:
            runpy.run_path(str(path), run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise

    return UserCode(path.name, work)


def dry_run(code: UserCode, target: Target, limits: RunLimits) -> Recording:
    require_extra("measure", "torch")
    if not hasattr(os, "fork"):
        raise SteptimeError("a dry run needs Linux or macOS; on Windows, use WSL")
    with tempfile.TemporaryDirectory(prefix="steptime-") as folder:
        scratch = Path(folder)
        sys.stdout.flush()
        sys.stderr.flush()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if not child:
            _run_child(code, target, limits, scratch)
        status = _wait(child, code, limits.timeout_s)
        if not (scratch / "answer").is_file():
            raise SteptimeError(
                f"{code.name} ended with status {status} before its dry run did{_last_printed(scratch)}"
            )
        # Written by the child above, in a folder that only this user can enter.
        answer: Recording | str = pickle.loads((scratch / "answer").read_bytes())
        if isinstance(answer, str):
            raise SteptimeError(answer)
        return answer


def _wait(child: int, code: UserCode, timeout_s: float) -> int:
    deadline = time.monotonic() + timeout_s
    try:
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            if time.monotonic() > deadline:
                raise SteptimeError(f"{code.name} had not taken its steps after {timeout_s:g} s; {code.timeout_hint}")
            time.sleep(_POLL_S)
    except BaseException:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        raise
    finally:
        # The child leads a group of its own, which holds whatever it started.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(ended[1])


def _last_printed(scratch: Path) -> str:
    log = scratch / "output"
    line = last_line(log.read_text(encoding="utf-8", errors="replace")) if log.is_file() else ""
    return f". It last printed: {line[:300]}" if line else ""


def _run_child(code: UserCode, target: Target, limits: RunLimits, scratch: Path) -> NoReturn:
    def answer(value: Recording | str) -> NoReturn:
        """Leaves at once, so that no `finally` or exit handler of the script gets to save anything."""
        _flush_output()
        (scratch / "answer").write_bytes(pickle.dumps(value))
        os._exit(0)

    try:
        os.setsid()
        _redirect(scratch, limits.show_output)
        from steptime.dryrun.recorder import StepRecorder
        from steptime.dryrun.session import record

        recorder = StepRecorder(target, limits.steps, answer)
        record(code.work, recorder, repeat=code.repeat, gpus=limits.gpus, scratch=scratch)
    except BaseException as error:
        if limits.show_output:
            traceback.print_exc()
        answer(_explain(code, error, scratch))
    finally:
        os._exit(1)


def _flush_output() -> None:
    # The script may have closed it.
    with suppress(OSError, ValueError):
        sys.stdout.flush()


def _redirect(scratch: Path, show_output: bool) -> None:
    """stdout is kept for the answer, and a prompt must not wait for input that nobody knows to give."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if not show_output:
        os.dup2(os.open(scratch / "output", os.O_WRONLY | os.O_CREAT), 2)
    os.dup2(2, 1)
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout = sys.stderr = os.fdopen(2, "w", buffering=1, errors="replace", closefd=False)


def _explain(code: UserCode, error: BaseException, scratch: Path) -> str:
    """In one line."""
    name = code.name
    if isinstance(error, SystemExit):
        _flush_output()
        return f"{name} exited with {error.code!r}{_last_printed(scratch)}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not _is_library(frame.filename)]
    place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    if isinstance(error, SteptimeError):
        return f"{name} stopped{place}: {error}"
    cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    if isinstance(error, KeyError) and error.args[:1] in [(variable,) for variable in _RANK_VARIABLES]:
        return f"{name} expects torchrun{place} ({cause}); give --gpus 2 or more"
    return f"{name} failed{place} with {cause}. {code.hint}"


def _is_library(file: str) -> bool:
    ours, standard = str(Path(__file__).parent), str(Path(os.__file__).parent)
    return "-packages/" in file or file.startswith(("<frozen", ours, standard))
