"""Measuring llama.cpp, by running the user's own llama-bench. It needs no torch."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from steptime.formats.tools.llama_bench_case import BACKENDS
from steptime.graph.engines.llama_cpp.commands import bench_flags
from steptime.graph.engines.llama_cpp.settings import USUAL_UBATCH
from steptime.measurement.engines.runner import GenerationRunner
from steptime.spec.architecture import Architecture
from steptime.spec.case import Generate
from steptime.spec.errors import SteptimeError, either
from steptime.spec.gguf_types import names_gguf_file
from steptime.spec.paths import user_path
from steptime.spec.result import Result
from steptime.spec.samples import summarise
from steptime.spec.text import last_line

if TYPE_CHECKING:
    from steptime.measurement.timer import Rule

PROGRAM_VARIABLE = "STEPTIME_LLAMA_BENCH"
# llama-bench's own number of repetitions, which a short --max-time lowers.
_REPETITIONS, _SHORT_TIME_S = 5, 5
_DEVICE_LINE = re.compile(r"^\s*(([A-Za-z]+)\d*): (.+) \((\d+) MiB, \d+ MiB free\)", re.MULTILINE)
_OUT_OF_MEMORY = re.compile(r"out of memory|failed to allocate|unable to allocate|OutOfDeviceMemory", re.IGNORECASE)
_START_TIMEOUT_S = 120


class BenchGpu(NamedTuple):
    #: As -dev takes it, such as CUDA0.
    label: str
    backend: str
    driver_name: str
    memory_mib: int


def program() -> str:
    if found := shutil.which(os.environ.get(PROGRAM_VARIABLE) or "llama-bench"):
        return found
    raise SteptimeError(f"llama-bench was not found; install llama.cpp, or set {PROGRAM_VARIABLE} to the program")


def listed_gpus() -> list[BenchGpu]:
    return [
        BenchGpu(label, BACKENDS[kind.lower()], name, int(mib))
        for label, kind, name, mib in _DEVICE_LINE.findall(_output_of(program(), "--list-devices"))
        if kind.lower() in BACKENDS
    ]


def default_threads() -> int:
    found = re.search(r"--threads.*\(default: (\d+)\)", _output_of(program(), "--help"))
    return int(found[1]) if found else os.cpu_count() or 1


@cache
def _output_of(path: str, flag: str) -> str:
    done = _run([path, flag], _START_TIMEOUT_S)
    if done.returncode:
        raise SteptimeError(f"`llama-bench {flag}` failed, so it is broken or older than late 2025: {_cause(done)}")
    return done.stdout


def _run(command: list[str], timeout_s: float | None) -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", timeout=timeout_s)
    except subprocess.TimeoutExpired:
        raise SteptimeError(f"llama-bench was stopped after {timeout_s:g} s; raise --timeout") from None
    except OSError as error:
        raise SteptimeError(f"cannot run {command[0]}: {error.strerror}") from None


def _cause(done: "subprocess.CompletedProcess[str]") -> str:
    return last_line(done.stderr) or f"exit status {done.returncode}"


def settled(case: Generate) -> Generate:
    """With what will run in place of each blank. llama-bench's own default for -fa differs from llama-server's."""
    from steptime.spec.models.gguf.load import load_gguf

    backend = next((gpu.backend for gpu in listed_gpus()), "cpu")
    file_type = load_gguf(case.model).file_type if names_gguf_file(case.model) else None
    usual = {"backend": backend, "quantization": file_type, "attention": "flash", "ubatch": USUAL_UBATCH}
    return case.replace(**{name: getattr(case, name) or value for name, value in usual.items()})


def measure(case: Generate, rule: "Rule", real_weights: bool = True, timeout_s: float | None = None) -> Result:
    """One test reads the prompt, and another decodes after it. The weights are always the file's."""
    from steptime.spec.models.gguf.load import load_gguf

    depth = load_gguf(case.model).architecture.depth
    repetitions = _REPETITIONS if rule.max_time_s >= _SHORT_TIME_S else rule.min_samples
    command = [program(), *bench_flags(case.replace(model=str(user_path(case.model))), depth)]
    command += ["-dev", "/".join(gpu.label for gpu in _chosen_gpus(case)) or "none", "-r", str(repetitions)]
    cached, decoded = min(case.prefix_tokens, case.prompt - 1), case.new_tokens - 1
    try:
        record = _test(command, timeout_s, "-p", case.prompt - cached, "-n", 0, "-d", cached)
        later = _test(command, timeout_s, "-p", 0, "-n", decoded, "-d", case.prompt) if decoded else None
    except MemoryError as error:
        return Result(case, "measured", "oom", fits=False, message=str(error))
    first_ms = [time_ns / 1e6 for time_ns in record["samples_ns"]]
    later_ms = [time_ns / 1e6 for time_ns in later["samples_ns"]] if later else [0] * len(first_ms)
    times = {"ttft_ms": first_ms, "total_ms": [sum(pair) for pair in zip(first_ms, later_ms, strict=True)]}
    metrics = {"params": record["model_n_params"]}
    if decoded:
        times["tpot_ms"] = [time_ms / decoded for time_ms in later_ms]
        metrics |= summarise("tokens_per_s", [1e3 / time_ms for time_ms in times["tpot_ms"]])
    for metric, values in times.items():
        metrics |= summarise(metric, values)
    ran = case.replace(engine_version=f"b{record['build_number']}")
    tags = {"threads": record["n_threads"], "llama_cpp_commit": record["build_commit"]}
    return Result(ran, "measured", metrics=metrics, fits=True, samples=times, tags=tags)


def _chosen_gpus(case: Generate) -> list[BenchGpu]:
    return [gpu for gpu in listed_gpus() if gpu.backend == case.backend][: case.gpus]


def _test(command: list[str], timeout_s: float | None, *test: object) -> dict[str, Any]:
    # Without -v it does not say why a load failed.
    done = _run([*command, *map(str, test), "-o", "json", "-v"], timeout_s)
    if done.returncode and (found := _OUT_OF_MEMORY.search(done.stderr)):
        raise MemoryError(f"llama-bench: {found[0]}")
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line.lower()]
        raise SteptimeError(f"llama-bench failed: {errors[0] if errors else _cause(done)}")
    try:
        record: dict[str, Any] = json.loads(done.stdout)[0]
    except (ValueError, LookupError):
        raise SteptimeError("llama-bench printed no result") from None
    return record


def _refusals(case: Generate, architecture: Architecture) -> Iterator[str]:
    if not names_gguf_file(case.model):
        yield f"llama-bench needs the weights, so give a .gguf file in place of {case.model}"
    if case.batch > 1:
        yield "llama-bench runs one sequence; use batch 1"
    backends = list(dict.fromkeys([*(gpu.backend for gpu in listed_gpus()), "cpu"]))
    if case.backend not in backends:
        yield f"this llama-bench has the backend {either(backends)}, not {case.backend}"
    if case.gpus > max(len(_chosen_gpus(case)), 1):
        yield f"gpus is {case.gpus}, but llama-bench lists {len(_chosen_gpus(case))}"
    if case.backend == "cpu" and (case.gpu_layers or case.cpu_experts):
        yield "the cpu backend uses no GPU; remove gpu_layers and cpu_experts"


def _cannot_trace(case: Generate, layers: int | None) -> NoReturn:
    raise SteptimeError("llama.cpp runs outside torch, whose profiler cannot see it; use `steptime measure generate`")


RUNNER = GenerationRunner(measure, _cannot_trace, _refusals, settled=settled)
