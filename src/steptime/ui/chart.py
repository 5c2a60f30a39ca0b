"""The same case on other devices."""

import time
from typing import Any

from steptime.api.predict import predict
from steptime.planning.prices import load_prices
from steptime.prediction.job import prepare
from steptime.prediction.memory import verdict
from steptime.reporting.figures import fit_word, is_overloaded
from steptime.reporting.units import dollars, quantity, ranged
from steptime.spec.case import Serve
from steptime.spec.device import device_of
from steptime.spec.errors import SteptimeError
from steptime.ui.fields import OF_THE_DEVICE, PageCase, on_device

# Simulating every device can take seconds, and a chart that is no longer wanted should stop early.
_SLICE_S = 0.05
_DOUBTS = {"barely": "barely fits", "unsure": "fit undecided"}


def describe_chart(asked: PageCase, start: int) -> dict[str, Any]:
    """The bars from `start` on that a short time allows. `next` says where to go on, or is None after the last."""
    case = asked.case
    devices = list(dict.fromkeys((str(case.device), *asked.tab.compared_devices)))
    # Every server that keeps pace with a rate has the same throughput.
    by_latency = isinstance(case, Serve) and case.rate is not None
    metric = "total_ms" if by_latency else "tokens_per_s"
    deadline, bars = time.monotonic() + _SLICE_S, []
    for device in devices[start:]:
        bars.append(_bar(asked, device, metric))
        if time.monotonic() > deadline:
            break
    done = start + len(bars)
    return {
        "measure": "Time for a request (shorter is better)" if by_latency else "Tokens/s",
        "cost_measure": "cost of a million new tokens" if isinstance(case, Serve) else "cost of the job",
        "lower_is_better": by_latency,
        "note": _note(asked),
        "bars": bars,
        "next": done if done < len(devices) else None,
    }


def _bar(asked: PageCase, device: str, metric: str) -> dict[str, Any]:
    is_chosen = device == asked.case.device
    changes = {} if is_chosen else dict.fromkeys(OF_THE_DEVICE, "") | {"device": device}
    bar: dict[str, Any] = {"device": device, "is_chosen": is_chosen, "changes": changes}
    try:
        case = asked.case if is_chosen else on_device(asked, device).case
        bar["memory"] = f"{device_of(case).nominal_gb:g} GB"
        # Memory alone is much quicker to work out than time.
        if not asked.unmodelled.effects and not verdict(prepare(case)).fits:
            return bar | {"problem": "Does not fit"}
        result = asked.unmodelled.qualify(predict(case))
    except SteptimeError as error:
        return bar | {"problem": "Cannot run it", "detail": str(error)}
    if result.fits is False or is_overloaded(result):
        return bar | {"problem": "Does not fit" if result.fits is False else "Overloaded"}
    value = result.metrics[metric]
    low, high = result.interval(metric) or (value, value)
    bar |= {"value": value, "low": low, "high": high, "text": quantity(metric, value)}
    bar |= {"detail": f"90% interval: {ranged(metric, (low, high))}", "doubt": _DOUBTS.get(fit_word(result))}
    cost = "cost_per_million_tokens" if isinstance(case, Serve) else "cost"
    if cost in result.metrics and case.price is not None:
        bar |= {"cost": quantity(cost, result.metrics[cost]), "price": f"at {dollars(case.price)}/h"}
    return bar


def _note(asked: PageCase) -> str:
    prices = f" Other devices' prices are from {load_prices(None, None).origin}." if asked.tab.is_rented else ""
    return f"Lines are 90% intervals. Choose a row to switch to that device.{prices}"
