import numpy as np
import pytest

from steptime import Custom, Result, history
from steptime.reporting.history import sparkline
from steptime.store import Store
from steptime.tracking.steps import find_steps


def noisy(levels, deviation=0.004):
    return np.array(levels) * np.exp(np.random.default_rng(0).normal(0, deviation, len(levels)))


def result(value, **provenance):
    return Result(Custom(name="a"), provenance.pop("source", "measured"), metrics={"time_us": value}, **provenance)


@pytest.mark.parametrize(
    ("levels", "steps"),
    [
        ([1] * 20, []),
        ([1] * 10 + [1.05] * 10, [10]),
        ([1] * 10 + [2] + [1] * 10, []),
        ([2] + [1] * 10 + [2], []),
        ([1] * 10 + [2] * 2, [10]),
        ([1] * 6 + [0.8, 1] + [2] * 4 + [2.08] * 12, [8, 12]),
        ([1] * 400 + [1.1] * 3 + [1] * 400, [400, 403]),
        ([1] * 10 + [1.02] * 10, []),
        ([1, 1, 2, 2], [2]),
    ],
)
def test_steps_are_levels_that_last(levels, steps):
    assert find_steps(noisy(levels), 0.03) == steps


@pytest.mark.parametrize("kind", ["normal", "heavy", "two-level"])
def test_noise_alone_seldom_makes_a_step(kind):
    rng = np.random.default_rng(0)
    noise = {
        "normal": rng.normal(0, 0.1, (100, 40)),
        "heavy": 0.1 * rng.standard_t(3, (100, 40)),
        "two-level": 0.125 * (rng.random((100, 40)) < 0.5) + rng.normal(0, 0.002, (100, 40)),
    }[kind]
    assert sum(bool(find_steps(np.exp(row), 0.03)) for row in noise) <= 5


def test_commits_follow_git_and_not_the_time_of_measuring(repository):
    commits = [repository.commit({}) for _ in range(3)]
    Store().add(result(i, commit=commits[-i], timestamp=f"2026-01-0{i}T00:00:00") for i in (1, 2, 3))
    assert [point.commit for point in history()[0].points] == commits


def test_elsewhere_commits_follow_time_across_offsets():
    late, early = "2026-01-01T10:00:00+00:00", "2026-01-01T12:00:00+09:00"
    (series,) = history([result(1, commit="late", timestamp=late), result(2, commit="early", timestamp=early)])
    assert [point.commit for point in series.points] == ["early", "late"]


def test_a_point_is_the_median_of_a_commits_own_measurements():
    others = [result(50, commit="c", source="predicted"), result(70, commit="c", run="r", tags={"dirty": True})]
    (series,) = history([result(value, commit="c") for value in (1, 2, 9)] + others)
    assert [(point.commit, point.value, point.runs) for point in series.points] == [("c", 2, 3), ("r", 70, 1)]


def test_the_terminal_marks_a_step_under_its_sparkline(cli, table):
    rows = [("[b]a", f"c{i}", value) for i, value in enumerate([100] * 4 + [50] * 3)]
    path = table("h.csv", "name,commit,tokens_per_s", rows)
    assert cli("history", path).out.splitlines() == [
        "1 step for the worse and 0 for the better, in 1 case.",
        "",
        "[b]a",
        "  tokens/s  ████▁▁▁  50 at c6",
        "                ^",
        "            -50.0% worse at c4: 100 -> 50",
    ]
    assert [row["verdict"] for row in cli("history --format json", path).json] == [None] * 4 + ["slower", None, None]
    assert "████▁▁▁" in cli("history --format markdown", path).out


def test_a_long_history_is_squeezed_and_a_steady_one_is_flat():
    assert len(sparkline(range(1, 1000), 60)) <= 60
    assert len(set(sparkline([100, 100.1, 99.9], 60))) <= 2


def test_nothing_to_show_says_why(cli, table):
    assert "no measurement has a commit" in cli("history").err
    done = cli("history --match z", table("h.csv", "name,commit,time_us", [("a", "c", 1)]))
    assert (done.status, "one is called 'a'" in done.err) == (2, True)


def test_irons_two_steps_and_not_its_dip(shared):
    (series,) = history(shared / "formats/iron/examples_all_excerpt.csv", metrics=["tokens_per_s"])
    assert [(step.position, round(step.ratio, 2), step.worse) for step in series.steps] == [
        (8, 1.78, False),
        (12, 1.05, False),
    ]
