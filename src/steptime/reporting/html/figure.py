"""What every chart shares. Charts are Vega-Lite specifications, and users' text appears in their data only."""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import ceil, floor, log10
from typing import Any, Literal, NamedTuple

from steptime.reporting.text import printable

Spec = dict[str, Any]

MAX_VIEWS = 12
PALETTE = ("#3b6fe0", "#f08c2e", "#17a589", "#d6457b", "#8a63d2", "#d4b106", "#3aaed8", "#8a94a6")
INK, BETTER, WORSE = "#7c8799", "#17a589", "#e0483b"
_TITLES = {
    "time_us": "time (µs)",
    "step_ms": "step (ms)",
    "tokens_per_s": "tokens/s",
    "ttft_ms": "time to first token (ms)",
    "tpot_ms": "time per token (ms)",
    "total_ms": "total time (ms)",
    "peak_memory_bytes": "peak memory (bytes)",
}
# 12k and 0.05, where a format of d3's would write 50m.
_TICK = "datum.value >= 1000 ? format(datum.value, '~s') : format(datum.value, '~g')"


class View(NamedTuple):
    """One choice in a figure's menu."""

    label: str
    caption: str
    spec: Spec
    #: The names of the colours, in the order of `PALETTE`.
    legend: Sequence[str] = ()


class Figure(NamedTuple):
    #: The anchor of the section that it belongs to.
    section: str
    title: str
    views: Sequence[View]
    size: Literal["half", "third"] = "half"


def chart(layers: Sequence[Spec], values: Sequence[Spec], height: int, **encoding: Spec) -> Spec:
    return {"width": "container", "height": height, "data": {"values": values}, "encoding": encoding, "layer": layers}


def layer(mark: str, encoding: Spec, values: Sequence[Spec] | None = None, **style: object) -> Spec:
    own_data = {} if values is None else {"data": {"values": values}}
    return {"mark": {"type": mark, **style}, "encoding": encoding, **own_data}


def linear_axis(field: str, title: str | None, **scale: object) -> Spec:
    axis = {"labelExpr": _TICK, "tickCount": 5}
    return {"field": field, "type": "quantitative", "title": title, "scale": scale, "axis": axis}


def log_axis(field: str, title: str, low: float, high: float, ticks: Sequence[float] | None = None) -> Spec:
    leading = (1,) if high / low > 2000 else (1, 2, 5) if high / low > 5 else (1, 1.5, 2, 3, 4, 5, 6, 8)
    round_values = (lead * 10.0**power for power in range(floor(log10(low)), ceil(log10(high))) for lead in leading)
    shown = ticks or [value for value in round_values if low <= value <= high]
    axis = {"labelExpr": "format(datum.value, ',')" if ticks else _TICK, "values": shown}
    return linear_axis(field, title, type="log", domain=[low, high], nice=False) | {"axis": axis}


def colours(field: str, domain: Sequence[str]) -> Spec:
    """The page draws the legend, from `View.legend`."""
    scale = {"domain": domain, "range": PALETTE[: len(domain)]}
    return {"field": field, "type": "nominal", "scale": scale, "legend": None}


def commonest(names: Iterable[str]) -> list[str]:
    """As many as there are colours, with 'other' last if that is not all."""
    ranked = [name for name, _ in Counter(names).most_common()]
    return ranked if len(ranked) <= len(PALETTE) else [*ranked[: len(PALETTE) - 1], "other"]


def tooltip(*fields: str) -> list[Spec]:
    return [{"field": field, "type": "nominal"} for field in fields]


def label(text: object, limit: int = 160) -> str:
    line = printable(str(text))
    return line if len(line) <= limit else f"{line[: limit - 1]}…"


def metric_title(metric: str) -> str:
    return _TITLES.get(metric, label(metric, 40))


def rounded(value: float) -> float:
    return float(f"{value:.5g}")
