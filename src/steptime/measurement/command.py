"""Times any command, and takes the metrics that it prints as JSON."""

import json
import math
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from steptime.spec.case import Custom
from steptime.spec.errors import SteptimeError
from steptime.spec.metrics import METRICS
from steptime.spec.result import NOT_FINITE_TAG, Result, Status
from steptime.spec.samples import summarise
from steptime.spec.text import last_line

WALL_TIME = "total_ms"
MAX_OUTPUT_BYTES = 64 * 2**20
_STDERR_TAIL_BYTES = 4096
_GRACE_S = 3.0
_MAX_WARNINGS = 3
_LOOKS_LIKE_JSON = re.compile(r"""\[?\s*{\s*["']""")


class Finished(NamedTuple):
    seconds: float
    #: Why it did not succeed, or ''.
    fault: str
    stdout: str


def run_process(
    command: Sequence[str],
    *,
    folder: Path | None = None,
    environment: Mapping[str, str] | None = None,
    timeout_s: float | None = None,
) -> Finished:
    """Run `command` with no shell. Whatever it started has ended when this returns or raises."""
    # Files, since a full pipe would stall the command and a process left behind would hold one open.
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        start = time.perf_counter()
        try:
            process = subprocess.Popen(
                command,
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        except OSError as error:
            hint = " For a shell line, use: sh -c '...'" if " " in command[0] else ""
            raise SteptimeError(f"cannot run {command[0]!r}: {error.strerror}.{hint}") from None
        # Popen.wait with a timeout polls, and would add up to 50 ms to the time.
        alarm = threading.Timer(timeout_s or 0, _kill, (process,))
        try:
            if timeout_s:
                alarm.start()
            status = process.wait()
            seconds = time.perf_counter() - start
        finally:
            alarm.cancel()
            _stop(process)
        fault = ""
        if status and timeout_s and seconds >= timeout_s:
            fault = f"stopped after {timeout_s:g} s; raise --timeout"
        elif status:
            ending = f"exit status {status}" if status > 0 else f"killed by signal {-status}"
            said = last_line(_tail(stderr, _STDERR_TAIL_BYTES))
            fault = f"{ending}: {said}"[:300] if said else ending
        return Finished(seconds, fault, _tail(stdout, MAX_OUTPUT_BYTES))


def command_results(name: str, finished: Finished) -> list[Result]:
    """One result for the command, and one for each other `name` in what it printed."""
    if finished.fault:
        status: Status = "oom" if "out of memory" in finished.fault.lower() else "error"
        return [Result(Custom(name=name), "measured", status, message=finished.fault)]
    printed: dict[str, dict[str, list[float]]] = {name: defaultdict(list)}
    not_finite: dict[str, set[str]] = defaultdict(set)
    warnings: list[str] = []
    for record in _records(finished.stdout, warnings):
        own_name = record.pop("name", None)
        case = own_name if own_name and isinstance(own_name, str) else name
        for key, value in record.items():
            if _is_number(value):
                printed.setdefault(case, defaultdict(list))[key].append(float(value))
                continue
            if key in METRICS or type(value) is float:
                warnings.append(f"{key} is not a finite number.")
            # JavaScript and pandas print NaN as null.
            if key in METRICS or value is None or type(value) is float:
                printed.setdefault(case, defaultdict(list))
                not_finite[case].add(key)
    printed[name].setdefault(WALL_TIME, [finished.seconds * 1e3])
    results = [_result(case, samples, not_finite[case]) for case, samples in printed.items()]
    results[0].warnings = tuple(dict.fromkeys(warnings))[:_MAX_WARNINGS]
    return results


def _result(name: str, samples: Mapping[str, list[float]], not_finite: set[str]) -> Result:
    result = Result(Custom(name=name), "measured")
    if not_finite:
        result.tags[NOT_FINITE_TAG] = ",".join(sorted(not_finite))
    for metric, values in samples.items():
        if metric in ("checks", "checks_passed") or len(values) == 1:
            result.metrics[metric] = sum(values)
        else:
            result.metrics |= summarise(metric, values)
            result.samples[metric] = values
    passed, checks = result.metrics.get("checks_passed", math.inf), result.metrics.get("checks", 0)
    if passed < checks:
        metrics = {"checks_passed": passed, "checks": checks}
        return Result(result.case, "measured", "failed", metrics, message=f"{passed:g} of {checks:g} checks passed")
    return result


def _records(output: str, warnings: list[str]) -> Iterator[dict[str, Any]]:
    """JSON objects, alone or in lists, that start a line. Any other output is passed over."""
    lines = output.splitlines()
    index = 0
    while index < len(lines):
        text, index = lines[index].strip(), index + 1
        if not text.startswith(("{", "[")):
            continue
        if text in ("{", "[") or text.endswith(","):
            end = _end_of_document(lines, index)
            text, index = "\n".join([text, *lines[index:end]]), end
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            if _LOOKS_LIKE_JSON.match(text):
                warnings.append("Some output looks like JSON but is not; print it with json.dumps.")
            continue
        yield from (item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict))


def _end_of_document(lines: Sequence[str], index: int) -> int:
    """Indented JSON runs on over its indented lines, to the closing bracket."""
    while index < len(lines) and lines[index].startswith((" ", "\t")):
        index += 1
    is_closed = index < len(lines) and lines[index].strip() in ("}", "]")
    return index + 1 if is_closed else index


def _is_number(value: Any) -> bool:
    # The bound also turns away NaN, and integers too large for a float.
    return type(value) in (int, float) and abs(value) < 1e150


def _tail(file: IO[bytes], limit: int) -> str:
    file.seek(max(file.seek(0, os.SEEK_END) - limit, 0))
    # Output may mix text with anything, so a stray byte costs only itself.
    return file.read().decode("utf-8-sig", errors="replace")


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """Interrupt first, so that a launcher can end the workers that it put in sessions of their own."""
    try:
        if process.poll() is None and os.name == "posix":
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGINT)
                process.wait(_GRACE_S)
    finally:
        _kill(process)
        process.wait()


def _kill(process: "subprocess.Popen[bytes]") -> None:
    with suppress(ProcessLookupError, PermissionError):
        if os.name == "posix":
            os.killpg(process.pid, signal.SIGKILL)
        else:
            process.kill()
