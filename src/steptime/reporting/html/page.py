"""Puts the figures and tables on one page that needs no network."""

import json
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import jinja2
import vl_convert

from steptime.planning.plan import Plan
from steptime.prediction.explain import Explanation
from steptime.reporting.html import accuracy
from steptime.reporting.html.breakdown import breakdown_figures
from steptime.reporting.html.figure import PALETTE, View, label
from steptime.reporting.html.history import history_figures, unconfirmed_change
from steptime.reporting.html.load import load_figures
from steptime.reporting.html.plans import plan_cards
from steptime.reporting.html.roofline import roofline_figures
from steptime.reporting.html.summaries import Summary
from steptime.reporting.html.tables import case_tables
from steptime.reporting.html.throughput import throughput_figures
from steptime.spec.result import Result
from steptime.spec.version import __version__
from steptime.tracking.cases import short_model
from steptime.tracking.history import Series

_MAX_NAMED = 8
_GLOBALS = "window.vegaEmbed = vegaEmbed;"


class Contents(NamedTuple):
    title: str
    plans: Sequence[Plan]
    results: Sequence[Result]
    summaries: Sequence[Summary]
    explained: Sequence[tuple[Summary, Explanation]]
    history: Sequence[Series]
    notes: Sequence[str]


def render_page(contents: Contents) -> str:
    matches = accuracy.matches(contents.summaries)
    figures = [
        *accuracy.accuracy_figures(matches),
        *roofline_figures(contents.summaries),
        *breakdown_figures(contents.explained, contents.results),
        *load_figures(contents.summaries),
        *throughput_figures(contents.summaries),
        *history_figures(contents.history, contents.summaries),
    ]
    tables = case_tables(contents.summaries)
    data = {
        "figures": [[_view_data(view) for view in figure.views] for figure in figures],
        "tables": [table._asdict() for table in tables],
    }
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(_asset("page.html")).render(
        title=contents.title,
        notes=contents.notes,
        version=__version__,
        subject=_subject(contents.summaries),
        tiles=_tiles(contents, matches),
        plans=plan_cards(contents.plans, contents.results),
        figures=figures,
        tables=tables,
        # With no < in it, the data can neither close its script element nor open a comment.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        style=_asset("page.css"),
        script="\n".join(map(_asset, ("charts.js", "tables.js", "page.js"))),
        charting=_charting_library() if figures else "",
    )


def _view_data(view: View) -> dict[str, object]:
    return view._asdict() | {"legend": list(zip(view.legend, PALETTE, strict=False))}


def _subject(summaries: Sequence[Summary]) -> str:
    """The models and operators, and the devices that they ran on."""
    cases = [dict(summary.key) for summary in summaries]
    subjects = [short_model(str(case["model"])) if "model" in case else case.get("op") for case in cases]
    lists = (_first_few(names) for names in (subjects, [case.get("device") for case in cases]))
    return " · ".join(filter(None, lists))


def _first_few(names: Iterable[object]) -> str:
    distinct = [label(name, 80) for name in dict.fromkeys(filter(None, names))]
    rest = f" and {len(distinct) - _MAX_NAMED:,} more" if len(distinct) > _MAX_NAMED else ""
    return ", ".join(distinct[:_MAX_NAMED]) + rest


def _tiles(contents: Contents, matches: Sequence[accuracy.Match]) -> list[tuple[str, str]]:
    counts = {
        "results": len(contents.results),
        "cases": len(contents.summaries),
        "devices": len({summary.case.device for summary in contents.summaries} - {None}),
    }
    tiles = [(f"{count:,}", what if count > 1 else what[:-1]) for what, count in counts.items() if count]
    if timed := [match for match in matches if match.metric == match.summary.headline]:
        tiles.append((f"{accuracy.median_error(timed):.1%}", "median error, fitted cases included"))
        if (inside := accuracy.coverage(timed)) is not None:
            tiles.append((f"{inside:.0%}", "inside the 90% interval"))
    if any(len(series.points) > 1 for series in contents.history):
        steps = [step for series in contents.history for step in series.steps]
        noun, worse = "step" if len(steps) == 1 else "steps", [step for step in steps if step.worse]
        tiles.append((f"{len(steps):,}", f"{noun} in history, {len(worse):,} for the worse"))
        if pending := [step for step in map(unconfirmed_change, contents.history) if step and step.worse]:
            tiles.append((f"{len(pending):,}", "newly worse, not yet confirmed"))
    if failed := sum(summary.is_faulty for summary in contents.summaries):
        tiles.append((f"{failed:,}", "failing"))
    return tiles


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


@cache
def _charting_library() -> str:
    """Vega, Vega-Lite and Vega-Embed, as vl-convert ships them."""
    return str(vl_convert.javascript_bundle(_GLOBALS))
