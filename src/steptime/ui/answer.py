"""One prediction, in the terminal's words, laid out for the page."""

import shlex
from collections.abc import Iterator
from typing import Any

from steptime.api.predict import predict
from steptime.prediction.explain import Explanation
from steptime.prediction.job import Job, prepare
from steptime.prediction.memory import verdict
from steptime.reporting.prediction import FIGURE_LABELS, prediction_view
from steptime.reporting.settings import as_typed
from steptime.reporting.units import dollars, quantity, ranged, size
from steptime.reporting.view import Headline
from steptime.spec.case import Train
from steptime.spec.errors import flag
from steptime.spec.fields import unused_fields
from steptime.spec.models.catalogue import has_name
from steptime.spec.result import Result
from steptime.ui.fields import PASTED_MODEL, PageCase
from steptime.ui.form import label_of
from steptime.ui.tabs import ModelCase

# Alone, "context" would be read as the prompt's.
_PARTS = {"context": "Driver and libraries"}


def describe_answer(asked: PageCase) -> dict[str, Any]:
    case = asked.case
    result, explanation = asked.unmodelled.qualify(predict(case)), _memory_only(prepare(case))
    figures = {metric: _figure(result, metric, label) for metric, label in _labels() if metric in result.metrics}
    leading = [figures.pop(metric) for metric in asked.tab.leading_figures if metric in figures]
    title = "Time and cost" if asked.tab.is_rented else "Speed"
    return {
        "name": case.name or "",
        "fits": result.fits,
        "verdict": _verdict(result, explanation),
        "figures_title": "If it fitted" if result.fits is False else title,
        "figures": leading,
        "minor_figures": list(figures.values()),
        "figures_note": _price_note(asked),
        "evidence": result.basis,
        "memory": _memory(result, explanation),
        "warnings": result.warnings,
        "command": equal_command(case),
        "model_file": None if has_name(case.model) else PASTED_MODEL,
        "defaults": {name: as_typed(value) for name, value in result.case.effective().items()},
        "unused": unused_fields(case, result.case),
    }


def equal_command(case: ModelCase) -> str:
    words = ["steptime", "predict", case.kind, case.model]
    for name, value in case.given().items():
        if name not in ("kind", "model") and value is not None:
            text = as_typed(value)
            words += [f"{flag(name)}={text}"] if text.startswith("-") else [flag(name), text]
    return shlex.join(words)


def _memory_only(job: Job) -> Explanation:
    """To explain a server's time as well would simulate it a second time."""
    memory = job.graph.memory
    return Explanation((), dict(memory.parts), verdict(job).overhead, memory.moment, job.device.memory_bytes, ())


def _verdict(result: Result, explanation: Explanation) -> dict[str, str]:
    headline = prediction_view(result, explanation)[0]
    assert isinstance(headline, Headline)
    opening, _, figures = headline.text.partition(": ")
    word, _, reason = opening.partition(", as ")
    detail = f"{reason}. {figures}" if reason else figures
    return {
        "tone": headline.tone,
        "headline": word,
        "detail": detail[:1].upper() + detail[1:],
        "remarks": "\n".join(headline.remarks),
    }


def _labels() -> Iterator[tuple[str, str]]:
    """The page sets some figures apart, so each label must stand alone."""
    above = ""
    for metric, label in FIGURE_LABELS.items():
        if label.startswith(" "):
            yield metric, f"{above}, {label.strip()}".replace("99th percentile", "p99")
        else:
            yield metric, (above := label)


def _figure(result: Result, metric: str, label: str) -> dict[str, str]:
    interval = ranged(metric, bounds) if (bounds := result.interval(metric)) else ""
    return {"metric": metric, "label": label, "value": quantity(metric, result.metrics[metric]), "interval": interval}


def _price_note(asked: PageCase) -> str:
    if isinstance(asked.case, Train) and not asked.case.job_tokens:
        return "Give the training tokens or samples to see the whole job's time and cost."
    if (price := asked.case.price) is None:
        return "Give a price to see the cost." if asked.tab.is_rented else ""
    origin = f", from {asked.price_origin}; enter your own under Price" if asked.price_origin else ""
    return f"Cost is at {dollars(price)} a GPU-hour{origin}."


def _memory(result: Result, explanation: Explanation) -> dict[str, Any]:
    """Shares are of the whole bar, which is as long as the device's memory or the need, whichever is more."""
    capacity, needed = explanation.capacity_bytes, result.metrics["reserved_memory_bytes"]
    whole = max(capacity, needed)
    return {
        "title": "Memory on each GPU" if result.case.gpus > 1 else "Memory",
        "total": f"{size(needed)} of {size(capacity)}",
        "capacity": {"share": capacity / whole, "label": f"{result.case.device}: {size(capacity)}"},
        "parts": [
            {"label": _PARTS.get(name) or label_of(name), "size": size(size_bytes), "share": size_bytes / whole}
            for name, size_bytes in (explanation.memory | explanation.overhead).items()
            if size_bytes
        ],
    }
