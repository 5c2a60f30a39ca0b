"""What a diagnosis needs to know about a watched run beyond its times: its tool, its loader and its device."""

import sys
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch

from steptime.spec.result import Cell

# By the package that each imports, the outermost tool first.
_TOOLS = {"axolotl": "Axolotl", "llamafactory": "LLaMA-Factory", "swift": "ms-swift"}
_PROBE_WIDTH = 384
_PROBE_ELEMENTS = 2**23
_PROBE_TRIES = 4


def surroundings(args: Any) -> dict[str, Cell]:
    own = "TRL" if type(args).__module__.startswith("trl.") else "Trainer"
    tool = next((name for package, name in _TOOLS.items() if package in sys.modules), own)
    tags: dict[str, Cell] = {"tool": tool, "loader_workers": args.dataloader_num_workers}
    return tags | _probe_cpu() if args.device.type == "cpu" else tags


def _probe_cpu() -> dict[str, Cell]:
    """No catalogue lists CPUs. Some tens of milliseconds give the two rates that a rough prediction needs."""
    square, long = torch.ones(_PROBE_WIDTH, _PROBE_WIDTH), torch.ones(_PROBE_ELEMENTS)
    return {
        "probe_tflops": 2 * _PROBE_WIDTH**3 / _fastest(lambda: square @ square) / 1e12,
        "probe_gbps": long.nbytes / _fastest(long.sum) / 1e9,
        "probe_memory_mib": psutil.virtual_memory().total // 2**20,
    }


def _fastest(work: Callable[[], object]) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(seconds() for _ in range(_PROBE_TRIES))
