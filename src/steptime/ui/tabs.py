"""The calculator's tabs: which fields each shows first, which figures it leads with, and which devices it compares."""

from collections.abc import Mapping
from typing import NamedTuple

from steptime.spec.case import Generate, Serve, Train
from steptime.spec.engines import GGUF_ENGINE

ModelCase = Train | Generate | Serve


class CalculatorTab(NamedTuple):
    title: str
    case_type: type[ModelCase]
    #: The other fields of the case are folded away.
    first_fields: tuple[str, ...]
    #: What the tab opens with.
    example: Mapping[str, str]
    #: The metrics that are shown large.
    leading_figures: tuple[str, ...]
    compared_devices: tuple[str, ...]
    #: Its devices are rented by the hour, so a listed price stands in for a missing one.
    is_rented: bool = True


_RENTED_GPUS = ("l4", "rtx-4090", "l40s", "a100-sxm-80gb", "h100-sxm", "h200-sxm", "b200", "mi300x")
_HOME_MACHINES = (
    *("rtx-3060", "rtx-4090", "rtx-5090", "rx-7900-xtx"),
    *("m4-10c", "m4-max-40c", "ryzen-ai-max-395", "dgx-spark"),
)

TABS = {
    "train": CalculatorTab(
        title="Fine-tune",
        case_type=Train,
        first_fields=(
            *("model", "device", "gpus", "engine", "method", "checkpointing"),
            *("batch", "seq", "tokens", "price"),
        ),
        example={"model": "llama-3.1-8b", "device": "h100-sxm", "engine": "axolotl", "method": "lora", "batch": "4"}
        | {"seq": "2048", "tokens": "1e8"},
        leading_figures=("hours", "cost", "step_ms", "tokens_per_s"),
        compared_devices=_RENTED_GPUS,
    ),
    "serve": CalculatorTab(
        title="Serve",
        case_type=Serve,
        first_fields=(
            *("model", "device", "gpus", "engine", "concurrency", "rate"),
            *("prompt", "new_tokens", "quantization", "price"),
        ),
        example={"model": "qwen3-8b", "device": "h100-sxm", "concurrency": "32", "prompt": "1000", "new_tokens": "200"},
        leading_figures=("ttft_ms", "tpot_ms", "tokens_per_s", "cost_per_million_tokens"),
        compared_devices=_RENTED_GPUS,
    ),
    "generate": CalculatorTab(
        title="Run locally",
        case_type=Generate,
        first_fields=("model", "device", "gpus", "memory_gb", "engine", "quantization", "prompt", "new_tokens"),
        example={"model": "qwen3-14b", "device": "rtx-4090", "engine": GGUF_ENGINE, "prompt": "2000"}
        | {"new_tokens": "500"},
        leading_figures=("tokens_per_s", "ttft_ms", "tpot_ms", "total_ms"),
        compared_devices=_HOME_MACHINES,
        is_rented=False,
    ),
}
