"""Measures the peak rates of a device that has no datasheet in the catalogue."""

import re
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional

from steptime.measurement.environment import Hardware, synchronize
from steptime.measurement.models import DTYPES
from steptime.measurement.timer import Rule, time_calls
from steptime.spec.device import Device
from steptime.spec.device_names import COMPUTE_CAPABILITIES

_RULE = Rule(min_warmup_s=0.05, max_warmup_s=0.1, min_time_s=0.15, max_time_s=0.3)
# A product that takes this long has left its start-up costs behind.
_LONG_ENOUGH_S = 0.04
_MAX_SIDE = 8192
# Where the system does not say. Calibration fits how much of the cache counts.
_USUAL_CACHE_MB = 16.0


def measure_device(hardware: Hardware) -> Device:
    """Each rate is the best sample, so that real work stays below it."""
    kind, cache_mb, generation = hardware.type, _cpu_cache_mb(), str(hardware.type)
    formats = ["fp32", "bf16", "fp16"]
    if kind == "cuda":
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        cache_mb, capability = gpu.L2_cache_size / 2**20, (gpu.major, gpu.minor)
        reached = [name for name, first in COMPUTE_CAPABILITIES.items() if capability >= first] or ["pascal"]
        generation = "rocm" if torch.version.hip else reached[-1]
        formats = [*formats, "tf32"] if capability >= (8, 0) else ["fp32", "fp16"]
    return Device.model_validate(
        {
            "name": hardware.name,
            "type": "gpu" if kind == "cuda" else kind,
            "generation": generation,
            **{f"{name}_tflops": float(f"{_matmul_flops(name, kind) / 1e12:.3g}") for name in formats},
            "memory_mib": hardware.memory_bytes // 2**20,
            "memory_gbps": round(_read_rate(hardware, cache_mb) / 1e9, 1),
            "sms": hardware.cores,
            "l2_mb": cache_mb,
        }
    )


def _matmul_flops(name: str, device: str) -> float:
    """Sizes grow from small, since a format that the processor emulates can be a hundred times slower."""
    if device == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = name == "tf32"
    best, side = 0.0, 256
    while True:
        left, right = torch.randn(2, side, side, device=device).to(DTYPES.get(name, torch.float32))
        seconds = min(time_calls(partial(functional.linear, left, right), _RULE, sync=synchronize).seconds)
        best = max(best, 2 * side**3 / seconds)
        if seconds * 2 >= _LONG_ENOUGH_S or side == _MAX_SIDE:
            return best
        side = min(_MAX_SIDE, side * (4 if seconds * 64 < _LONG_ENOUGH_S else 2))


def _read_rate(hardware: Hardware, cache_mb: float) -> float:
    # A GPU reads half a gigabyte in under 200 us, of which launching and waiting would be a tenth.
    least = 2**29 if hardware.type == "cpu" else 2**32
    size = int(min(max(least, 8 * cache_mb * 2**20), hardware.memory_bytes / 8))
    values = torch.rand(2**20, device=hardware.type).repeat(max(1, size // 2**22))
    return values.nbytes / min(time_calls(values.sum, _RULE, sync=synchronize).seconds)


def _cpu_cache_mb() -> float:
    sizes = []
    for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        with suppress(OSError):
            if match := re.fullmatch(r"(\d+)K\s*", path.read_text()):
                sizes.append(int(match[1]) / 1024)
    return max(sizes, default=0) or _USUAL_CACHE_MB
