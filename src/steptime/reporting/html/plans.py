"""The plans that open a report, each with its winner and limits."""

from collections.abc import Sequence

from steptime.planning.plan import LIMITS_TAG, WINNER_TAG, Plan
from steptime.reporting.html.blocks import as_html
from steptime.reporting.plan import plan_view, plan_warnings
from steptime.reporting.plan_verdict import setup_of
from steptime.reporting.prediction import prediction_view
from steptime.reporting.units import counted
from steptime.reporting.view import Headline, Sentences, View
from steptime.spec.result import Result

_MOST_WINNERS = 12


def plan_cards(plans: Sequence[Plan], results: Sequence[Result]) -> list[str]:
    """A `Plan` is shown whole. Of one that came as rows, such as its CSV, the tags give the winner and the limits."""
    views: list[View] = [[*plan_view(plan), Sentences(plan_warnings(plan), "doubtful")] for plan in plans]
    shown = {id(choice) for plan in plans for choice in plan.choices}
    predicted = (result for result in results if result.source == "predicted" and id(result) not in shown)
    winners = [result for result in predicted if result.tags.get(WINNER_TAG) is True]
    views += map(_winner_view, winners[:_MOST_WINNERS])
    if len(winners) > _MOST_WINNERS:
        views.append([Sentences([f"There is no room for {counted(len(winners) - _MOST_WINNERS, 'more winner')}."])])
    return [as_html(view) for view in views]


def _winner_view(winner: Result) -> View:
    verdict, *rest = prediction_view(winner)
    assert isinstance(verdict, Headline)
    limits = f"It was chosen within {winner.tags[LIMITS_TAG]}." if LIMITS_TAG in winner.tags else "It had no limits."
    remarks = [limits, verdict.text, *verdict.remarks]
    headline = Headline(f"The plan's winner: {setup_of(winner)}.", verdict.tone, remarks)
    return [headline, *rest, Sentences(winner.warnings, "doubtful")]
