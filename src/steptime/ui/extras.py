"""The parts of an answer that can take long, so that the page asks for them once it shows the figures."""

from typing import Any

from steptime.api.predict import Remedy, explain, remedies
from steptime.prediction.job import prepare
from steptime.reporting.figures import is_overloaded
from steptime.reporting.prediction import NO_REMEDY
from steptime.reporting.settings import as_typed, every_setting
from steptime.reporting.units import quantity, size
from steptime.ui.fields import PageCase
from steptime.ui.form import label_of


def describe_remedies(asked: PageCase) -> dict[str, Any]:
    found = [_remedy(remedy) for remedy in remedies(asked.case)]
    return {"title": "It would fit with" if found else NO_REMEDY, "remedies": found}


def describe_assumptions(asked: PageCase) -> dict[str, Any]:
    settings = every_setting(prepare(asked.case).case.effective())
    return {"assumptions": [*explain(asked.case).assumptions, settings]}


def _remedy(remedy: Remedy) -> dict[str, Any]:
    changes = {name: as_typed(value) for name, value in remedy.changes.items()}
    if "device" in changes:
        # A price that was typed is the old device's.
        changes["price"] = ""
    metrics = remedy.result.metrics
    memory, speed = (quantity(name, metrics[name]) for name in ("reserved_memory_bytes", "tokens_per_s"))
    if host_bytes := metrics.get("host_memory_bytes"):
        memory += f" and {size(host_bytes)} of RAM"
    return {
        "changes": changes,
        "label": ", ".join(f"{label_of(name)}: {text}" for name, text in changes.items() if text),
        "outcome": f"{memory}, {speed} tokens/s{', overloaded' if is_overloaded(remedy.result) else ''}",
    }
