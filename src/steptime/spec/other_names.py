"""What other tools call our axes of parallelism and our devices."""

import re
from contextlib import suppress
from functools import lru_cache

from steptime.spec.device import LOCAL, load_device
from steptime.spec.errors import SteptimeError

AXES = {
    "tensor_parallel": ("tp", "tensor"),
    "pipeline_parallel": ("pp", "pipeline", "pipe"),
    "context_parallel": ("cp", "context"),
    "expert_parallel": ("ep", "expert"),
    "data_parallel": ("dp", "data"),
}
_PARALLEL = r"_?(model_)?parallel(ism)?(_(size|degree))?"
_DEGREE = r"(_?(size|degree|stages|world_size))?"
# `context`, `data_size` and the like mean other things, so the long names need the word parallel.
_AXIS_NAMES = {
    axis: re.compile(rf"(num_|moe_|attention_|attn_)?({short}{_DEGREE}|({'|'.join((short, *long))}){_PARALLEL})")
    for axis, (short, *long) in AXES.items()
}
_PIPELINE_NAMES = re.compile(r"(num_)?pipeline_(size|degree|stages|depth)")


@lru_cache(maxsize=1024)
def parallel_axis(column: str) -> str | None:
    """The field that a column such as `tp_size` or `pipeline_model_parallel_size` stands for."""
    if _PIPELINE_NAMES.fullmatch(column):
        return "pipeline_parallel"
    return next((axis for axis, names in _AXIS_NAMES.items() if names.fullmatch(column)), None)


@lru_cache(maxsize=256)
def catalogue_name(device: str) -> str:
    """The catalogue's name for what a driver calls `device`. An unknown device keeps the name that it came with."""
    with suppress(SteptimeError):
        if device != LOCAL and not device.lower().endswith(".toml"):
            return load_device(device).name
    return device
