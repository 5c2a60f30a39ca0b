import inspect
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
import torch

from steptime import Generate, Result, SteptimeError, Train
from steptime.measurement import environment, peaks, provenance
from steptime.measurement.environment import Hardware
from steptime.measurement.memory import MemoryWatch
from steptime.measurement.nvml import GpuWatch
from steptime.measurement.processes.child import explain
from steptime.measurement.processes.host_memory import available_bytes
from steptime.measurement.processes.worker import _PRELOADS
from steptime.measurement.support import check_supported, settle
from steptime.spec.device import CATALOGUE

CPU = Hardware("cpu", "chip-2t", "Chip", 2, 2**34, 2, "box", {})
H100 = Hardware("cuda", "h100-sxm", "NVIDIA H100 80GB HBM3", 2, 80 * 2**30, 132, "box", {})
T4 = H100._replace(name="t4")
LLAMA = "llama-3.2-1b"


def test_the_case_records_what_applied():
    case = settle(Generate(model=LLAMA), CPU)
    assert (case.device, case.host, case.precision, case.engine) == ("chip-2t", "box", "fp32", "transformers")
    case = settle(Train(model="gemma-2-2b", host="mine"), H100)
    assert (case.host, case.precision, case.attention) == ("mine", "bf16", "eager")


def test_the_case_records_which_size_of_a_card_is_at_hand():
    small = H100._replace(name="rtx-4060-ti", memory_bytes=7800 * 2**20)
    assert settle(Train(model=LLAMA), small).memory_gb == 8
    assert settle(Train(model=LLAMA), H100).memory_gb is None
    with pytest.raises(SteptimeError, match="has 8 GB, not 16"):
        settle(Train(model=LLAMA, memory_gb=16), small)


@pytest.mark.parametrize("name", ["local", "cuda", "H100-SXM", "NVIDIA H100 80GB HBM3"])
def test_names_of_the_device_at_hand(name):
    assert settle(Train(model=LLAMA, device=name), H100).device == "h100-sxm"


@pytest.mark.parametrize("name", ["h100-pcie", "cpu", "nonsense", str(CATALOGUE / "l40s.toml")])
def test_another_device_is_an_error(name):
    with pytest.raises(SteptimeError, match="the device at hand is h100-sxm"):
        settle(Train(model=LLAMA, device=name), H100)


@pytest.mark.parametrize(
    ("case", "hardware", "named"),
    [
        (Train(model=LLAMA, precision="fp8"), H100, "fp8"),
        (Train(model=LLAMA, precision="tf32"), CPU, "tf32"),
        (Train(model=LLAMA), T4, "no bf16"),
        (Train(model=LLAMA, gpus=4), H100, "gpus is 4"),
        (Train(model=LLAMA, seq=1), H100, "one token"),
        (Train(model=LLAMA, offload="activations"), CPU, "offload activations"),
        (Train(model=LLAMA, optimizer="paged-adamw-8bit"), CPU, "paged-adamw-8bit"),
        (Train(model=LLAMA, gpus=2, method="qlora"), H100, "qlora"),
        (Train(model=LLAMA, gpus=2, optimizer="adamw-8bit"), H100, "adamw-8bit"),
        (Train(model=LLAMA, gpus=2, sharding="ddp", offload="parameters"), H100, "offload parameters"),
        (Train(model=LLAMA, attention="flash", precision="fp32"), H100, "16-bit"),
        (Train(model=LLAMA, attention="flash", precision="fp16"), T4, "Ampere"),
        (Train(model="gemma-3-1b", attention="flash"), H100, "sliding window"),
        (Train(model="gemma-2-2b", attention="sdpa"), H100, "gemma2"),
        (Train(model="gpt2"), H100, "1024 learned positions"),
        (Generate(model=LLAMA, engine="vllm"), H100, "vllm"),
        (Generate(model=LLAMA, gpus=2), H100, "tensor parallelism"),
        (Generate(model=LLAMA, kv_dtype="fp8"), H100, "kv_dtype"),
        (Generate(model=LLAMA, quantization="fp8"), H100, "quantization fp8"),
        (Generate(model="qwen3-32b-fp8"), H100, "fp8 weights"),
    ],
)
def test_what_cannot_be_measured_is_refused_by_name(case, hardware, named):
    with pytest.raises(SteptimeError, match=named):
        check_supported(settle(case, hardware), hardware)


def test_a_new_field_of_generation_cannot_be_ignored_unnoticed():
    """In training, a field that an engine does not list is refused."""
    source = Path(environment.__file__).parents[1]
    folders = ("measurement", "measurement/engines", "sweep")
    text = "".join(path.read_text() for folder in folders for path in (source / folder).glob("*.py"))
    text += (source / "graph/engines/llama_cpp/commands.py").read_text()
    for name, member in vars(Generate).items():
        if isinstance(member, property) and f"case.{name}" in text:
            text += inspect.getsource(member.fget).replace("self.", "case.")
    unread = {name for name in Generate.model_fields if f"case.{name}" not in text}
    # These describe the machine or the file, or are a setting of the servers, which are refused.
    described = {"name", "host", "network_gbit", "nvlink_domain", "ram_gb", "ram_gbps", "weights_bytes"}
    assert unread <= described | {"memory_utilization"}


def test_the_commit_and_whether_it_is_dirty(tmp_path):
    def git(*words):
        subprocess.run(
            ["git", "-C", tmp_path, "-c", "user.name=t", "-c", "user.email=t@example.org", *words], check=True
        )

    git("init", "-q")
    assert provenance.git_commit(tmp_path) is None
    (tmp_path / "file").write_text("a")
    git("add", "file")
    git("commit", "-qm", "first")
    assert (len(provenance.git_commit(tmp_path)), provenance.git_is_dirty(tmp_path)) == (40, False)
    (tmp_path / "file").write_text("changed")
    assert provenance.git_is_dirty(tmp_path)


def test_the_caller_of_a_sweep_never_loads_torch():
    code = "import sys, steptime.api.measure, steptime.api.measure_local; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_what_the_server_imports_does_not_start_cuda():
    code = (
        "import os, sys, torch\n"
        "torch.cuda.is_available, torch.cuda._lazy_init = lambda: True, lambda: os._exit(1)\n"
        "for module in sys.argv[1:]: __import__(module)"
    )
    subprocess.run([sys.executable, "-c", code, *_PRELOADS[0]], check=True)


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."), "oom"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), "oom"),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), "oom"),
        (RuntimeError("ncclUnhandledCudaError: Call to CUDA function failed.\nFailed to CUDA calloc 64 bytes"), "oom"),
        (RuntimeError("CUDA driver error: CUDA_ERROR_OUT_OF_MEMORY"), "oom"),
        (RuntimeError("out of resource: shared memory, Required: 262144, Hardware limit: 232448"), "error"),
        (RuntimeError("MPS backend out of memory"), "oom"),
        (MemoryError(), "oom"),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "error"),
    ],
)
def test_out_of_memory_is_told_from_other_faults(error, status):
    wrapper = RuntimeError("backend='inductor' raised")
    wrapper.__cause__ = error
    assert explain(error).status == explain(wrapper).status == status


def test_a_containers_limit_counts_and_its_cache_does_not(tmp_path):
    files = {"memory.max": "1000\n", "memory.current": "700\n", "memory.stat": "anon 500\ninactive_file 150\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert available_bytes(tmp_path) == 450
    (tmp_path / "memory.max").write_text("max\n")
    assert available_bytes(tmp_path) > 2**20


# What follows stands in for a GPU. Patching fails for a name that the real library lacks.


@pytest.fixture
def gpu(monkeypatch):
    state = SimpleNamespace(now=0.0, reasons=0x1, processes=1)
    answers = {
        "nvmlInit": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "580.65",
        "nvmlDeviceGetHandleByUUID": {"GPU-abc": "handle"}.__getitem__,
        "nvmlDeviceGetTotalEnergyConsumption": lambda _: int(5e6 + 400e3 * state.now),
        "nvmlDeviceGetClockInfo": lambda _, clock: {pynvml.NVML_CLOCK_SM: 1755}[clock],
        "nvmlDeviceGetCurrentClocksEventReasons": lambda _: state.reasons,
        "nvmlDeviceGetComputeRunningProcesses": lambda _: [object()] * state.processes,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    properties = SimpleNamespace(name=H100.driver_name, uuid="abc", total_memory=1000, multi_processor_count=132)
    cuda = {"is_available": True, "current_device": 0, "device_count": 8, "get_device_properties": properties}
    cuda |= {
        "mem_get_info": (300, 1000),
        "memory_reserved": 600,
        "max_memory_reserved": 650,
        "max_memory_allocated": 500,
    }
    for name, value in cuda.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    return state


def watched(gpu, seconds):
    watch, result = GpuWatch("GPU-abc", lambda: gpu.now), Result(Train(model=LLAMA), "measured")
    while gpu.now <= seconds:
        watch()
        gpu.now += 0.25
    watch.annotate(result, 0.25)
    return result


def test_a_gpu_takes_its_catalogue_name(gpu):
    hardware = environment.hardware_at_hand()
    assert (hardware.type, hardware.name, hardware.devices) == ("cuda", "h100-sxm", 8)
    assert (hardware.versions["driver"], hardware.versions["cuda"]) == ("580.65", "13.0")
    assert GpuWatch.at_hand().active


def test_reserved_memory_includes_the_context(gpu):
    assert MemoryWatch().metrics() == {"peak_memory_bytes": 500, "reserved_memory_bytes": 750}


def test_energy_of_one_step(gpu):
    result = watched(gpu, 2)
    assert result.metrics == {"energy_j": pytest.approx(100)}
    assert (result.tags, result.warnings) == ({"sm_clock_mhz": 1755, "throttled": "no"}, ())


def test_too_short_a_window_gives_no_energy(gpu):
    assert watched(gpu, 0.5).metrics == {}


def test_throttling_and_other_users_are_noted(gpu):
    gpu.reasons = pynvml.nvmlClocksEventReasonSwPowerCap | pynvml.nvmlClocksThrottleReasonHwThermalSlowdown
    gpu.processes = 3
    result = watched(gpu, 1)
    assert (result.tags["throttled"], result.tags["other_gpu_processes"]) == ("power-cap+hardware-thermal", 2)
    assert len(result.warnings) == 2


def test_an_older_library_tells_of_throttling_under_the_older_name(gpu, monkeypatch):
    monkeypatch.delattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons")
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksThrottleReasons", lambda _: 0x4, raising=False)
    assert watched(gpu, 1).tags["throttled"] == "power-cap"


def test_a_counter_that_the_gpu_lacks_is_left_out(gpu, monkeypatch):
    def unsupported(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", unsupported)
    result = watched(gpu, 2)
    assert (result.metrics, result.tags["sm_clock_mhz"]) == ({}, 1755)


def test_a_gpus_bandwidth_is_read_over_enough_bytes_to_hide_the_launch(monkeypatch):
    def time_calls(read, *_, **__):
        return SimpleNamespace(seconds=[read.__self__.nbytes / 3e12 + 20e-6])

    monkeypatch.setattr(peaks, "time_calls", time_calls)
    assert peaks._read_rate(H100._replace(type="meta"), 50) == pytest.approx(3e12, rel=0.02)
