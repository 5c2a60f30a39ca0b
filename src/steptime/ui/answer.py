"""One prediction, worded for the page."""

import shlex
from typing import Any

from steptime.api.predict import Remedy, predict, remedies
from steptime.prediction.job import Job, prepare
from steptime.prediction.memory import verdict
from steptime.reporting.units import count, dollars, quantity, size
from steptime.spec.case import Serve, Train
from steptime.spec.models.catalogue import has_name
from steptime.spec.result import Result, cell_text
from steptime.ui.fields import PASTED_MODEL, PageCase
from steptime.ui.form import label_of
from steptime.ui.tabs import ModelCase

_LARGE_FIGURES = 4
# Alone, "context" would be read as the prompt's.
_PARTS = {"context": "Driver and libraries"}


def describe_answer(asked: PageCase, unmodelled: str) -> dict[str, Any]:
    """`unmodelled` lists the settings of a dropped config that no field holds."""
    case = asked.case
    job, result = prepare(case), predict(case)
    figures = [
        _figure(result, metric, label) for metric, label in asked.tab.figures.items() if metric in result.metrics
    ]
    left_out = (
        [f"These numbers leave out part of the config, which can change them: {unmodelled}."] if unmodelled else []
    )
    return {
        "subject": _subject(case, result),
        "fits": result.fits,
        "verdict": _verdict(job, result, is_partial=bool(unmodelled)),
        "figures_title": ("Time and cost" if asked.tab.is_rented else "Speed") if result.fits else "If it fitted",
        "figures": figures[:_LARGE_FIGURES],
        "minor_figures": figures[_LARGE_FIGURES:],
        "figures_note": _price_note(asked),
        "evidence": result.basis,
        "memory": _memory(job, result),
        **_remedies(case, result),
        "warnings": [*left_out, *result.warnings],
        "assumptions": job.graph.assumptions,
        "command": equal_command(case),
        "model_file": None if has_name(case.model) else PASTED_MODEL,
        "defaults": {name: as_text(value) for name, value in result.case.effective().items()},
        "unused": _unused(case, result),
    }


def equal_command(case: ModelCase) -> str:
    words = ["steptime", "predict", case.kind, case.model]
    for name, value in case.given().items():
        if name not in ("kind", "model") and value is not None:
            flag, text = f"--{name.replace('_', '-')}", as_text(value)
            words += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    return shlex.join(words)


def as_text(value: object) -> str:
    """A value as it is typed into a field. Nothing stands for the default."""
    if value is None:
        return ""
    return cell_text(value).removesuffix(".0") if isinstance(value, float) else cell_text(value)


def interval_text(result: Result, metric: str) -> str:
    return " to ".join(quantity(metric, bound) for bound in result.interval(metric) or ())


def is_overloaded(result: Result) -> bool:
    rate = result.case.rate if isinstance(result.case, Serve) else None
    return rate is not None and rate > result.metrics.get("max_requests_per_s", rate)


def _subject(case: ModelCase, result: Result) -> str:
    model = case.model if has_name(case.model) else "Pasted model"
    gpus = case.total_gpus if isinstance(case, Serve) else case.gpus
    hardware = f"{gpus:,} x {case.device}" if gpus > 1 else case.device
    subject = f"{model} ({count(result.metrics['params'])} parameters) on {hardware}"
    return f"{case.name}: {subject}" if case.name else subject


def _verdict(job: Job, result: Result, *, is_partial: bool) -> dict[str, str]:
    if not result.fits:
        return {
            "tone": "bad",
            "headline": "Does not fit",
            "detail": f"{result.message[:1].upper()}{result.message[1:]}.",
        }
    used, capacity = size(result.metrics["reserved_memory_bytes"]), size(job.device.memory_bytes)
    detail = f"It takes {used} of {capacity} at its peak, {job.graph.memory.moment}."
    if is_overloaded(result):
        limit = quantity("max_requests_per_s", result.metrics["max_requests_per_s"])
        return {
            "tone": "bad",
            "headline": "Overloaded",
            "detail": f"It fits, but holds only {limit} requests a second.",
        }
    if is_partial:
        return {"tone": "warn", "headline": "Fits, as far as modelled", "detail": detail}
    if verdict(job).narrow:
        return {"tone": "warn", "headline": "Fits narrowly", "detail": detail}
    return {"tone": "good", "headline": "Fits", "detail": detail}


def _figure(result: Result, metric: str, label: str) -> dict[str, str]:
    value = quantity(metric, result.metrics[metric])
    return {"metric": metric, "label": label, "value": value, "interval": interval_text(result, metric)}


def _price_note(asked: PageCase) -> str:
    if isinstance(asked.case, Train) and not asked.case.job_tokens:
        return "Give the training tokens or samples to see the whole job's time and cost."
    if (price := asked.case.price) is None:
        return "Give a price to see the cost." if asked.tab.is_rented else ""
    origin = f", from {asked.price_origin}; enter your own under Price" if asked.price_origin else ""
    return f"Cost is at {dollars(price)} a GPU-hour{origin}."


def _memory(job: Job, result: Result) -> dict[str, Any]:
    """Shares are of the whole bar, which is as long as the device's memory or the need, whichever is more."""
    capacity, needed = job.device.memory_bytes, result.metrics["reserved_memory_bytes"]
    whole = max(capacity, needed)
    parts = {**job.graph.memory.parts, **verdict(job).overhead}
    return {
        "title": "Memory on each GPU" if job.case.gpus > 1 else "Memory",
        "total": f"{size(needed)} of {size(capacity)}",
        "capacity": {"share": capacity / whole, "label": f"{job.device.name}: {size(capacity)}"},
        "parts": [
            {"label": _PARTS.get(name) or label_of(name), "size": size(size_bytes), "share": size_bytes / whole}
            for name, size_bytes in parts.items()
            if size_bytes
        ],
    }


def _remedies(case: ModelCase, result: Result) -> dict[str, Any]:
    if result.fits:
        return {"remedies_title": "", "remedies": []}
    found = [_remedy(remedy) for remedy in remedies(case)]
    title = "Choose a change that makes it fit" if found else "No change that steptime tried makes it fit."
    return {"remedies_title": title, "remedies": found}


def _remedy(remedy: Remedy) -> dict[str, Any]:
    changes = {name: as_text(value) for name, value in remedy.changes.items()}
    memory, speed = (quantity(name, remedy.result.metrics[name]) for name in ("reserved_memory_bytes", "tokens_per_s"))
    return {
        "changes": changes,
        "label": ", ".join(f"{label_of(name)}: {text}" for name, text in changes.items() if text),
        "outcome": f"{memory}, {speed} tokens/s",
    }


def _unused(case: ModelCase, result: Result) -> list[str]:
    """Fields that were changed but do not apply, as a LoRA rank does not to full training."""
    declared, used = type(case).model_fields, result.case.effective()
    return [name for name, value in case.given().items() if name not in used and value != declared[name].default]
