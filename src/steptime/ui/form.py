"""The page's form, derived from the declarations of the cases as the flags are."""

from collections.abc import Iterable, Mapping
from typing import Any

from steptime.formats.configs.read import TOOLS
from steptime.formats.configs.settings import MAX_BYTES
from steptime.reporting.settings import as_typed
from steptime.spec.base_case import BaseCase
from steptime.spec.device import Device
from steptime.spec.models.catalogue import catalogue_names, hub_id_of_name
from steptime.spec.version import __version__
from steptime.ui.fields import page_fields
from steptime.ui.tabs import TABS, CalculatorTab

# Where a field's own name would not do as its label.
_LABELS = {
    "gpus": "GPUs",
    "seq": "Sequence length",
    "batch": "Batch size",
    "tokens": "Training tokens",
    "prompt": "Prompt tokens",
    "concurrency": "Concurrent users",
    "rate": "Request rate",
    "memory_gb": "Memory, GB",
}
_SPELLINGS = {"lora": "LoRA", "dora": "DoRA", "kv": "KV", "gpu": "GPU", "gpus": "GPUs", "cpu": "CPU", "ram": "RAM"}
# The declarations of these two offer files, which the page never opens.
_HELP = {
    "model": "Pick one, or paste the config.json of any other.",
    "device": "Pick one, or type its name as nvidia-smi gives it.",
}


def describe_form(devices: Iterable[Device]) -> dict[str, Any]:
    """All that the page needs to draw its form before it has asked anything."""
    return {
        "version": __version__,
        "tabs": {kind: _tab(tab) for kind, tab in TABS.items()},
        "suggestions": {
            "model": [{"value": name, "detail": hub_id_of_name(name) or ""} for name in catalogue_names()],
            "device": [{"value": device.name, "detail": _device_detail(device)} for device in devices],
        },
        "tools": list(TOOLS),
        "max_file_bytes": MAX_BYTES,
    }


def label_of(name: str) -> str:
    words = " ".join(_SPELLINGS.get(word, word) for word in name.split("_"))
    return _LABELS.get(name) or words[0].upper() + words[1:]


def _tab(tab: CalculatorTab) -> dict[str, Any]:
    declared = tab.case_type.model_json_schema()["properties"]
    rest = [name for name in page_fields(tab) if name not in tab.first_fields]
    # The workload's own settings are wanted more often than those of the network and the host.
    rest.sort(key=lambda name: name in BaseCase.model_fields)
    return {
        "title": tab.title,
        "example": tab.example,
        "first": [_field(name, declared[name]) for name in tab.first_fields],
        "rest": [_field(name, declared[name]) for name in rest],
    }


def _field(name: str, schema: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "name": name,
        "label": label_of(name),
        "help": _HELP.get(name, schema["description"]),
        "default": as_typed(schema.get("default")),
        "choices": _choices(schema),
    }


def _choices(schema: Mapping[str, Any]) -> list[str]:
    if schema.get("type") == "boolean":
        return ["true", "false"]
    if "const" in schema:
        return [schema["const"]]
    return [*schema.get("enum", ()), *(word for part in schema.get("anyOf", ()) for word in _choices(part))]


def _device_detail(device: Device) -> str:
    sizes = "/".join(f"{size:g}" for size in device.sizes_gb)
    return ", ".join((*device.driver_names[:1], f"{sizes} GB"))
