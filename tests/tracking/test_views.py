import pytest

from steptime import Comparison
from steptime.reporting.comparison import comparison_markdown
from steptime.tracking.comparison import Change

AWKWARD = "=a|b <img src=x> [red]@team[/] \x1b[2J"


def change(name, verdict, ratio=1.0, **more):
    figures = {"base": 1, "new": ratio, "ratio": ratio, "ratio_low": ratio * 0.9, "ratio_high": ratio * 1.1}
    return Change(name=name, metric="time_us", verdict=verdict, **figures, **more)


@pytest.fixture
def files(table):
    return [
        table(f"{side}.csv", "name,time_us,torch_version", [(AWKWARD, time + i, torch) for i in range(5)])
        for side, time, torch in (("base", 100, "2.11.0"), ("new", 200, "2.13.0"))
    ]


def test_markdown_leads_with_the_verdict_and_folds_the_rest():
    changes = (change("calm", "same"), change("quick", "faster", 0.5), change("slow", "slower", 2))
    failed = Change(name="wrong", metric="status", verdict="failed", note="fails its check")
    text = comparison_markdown(Comparison("main", "HEAD", (*changes, failed), differences=("torch: 1 -> 2",)))
    assert text.splitlines()[0] == "### 🔴 Regression: 1 failed, 1 slower, 1 faster"
    places = [text.index(word) for word in ("torch: 1", "| wrong", "| slow ", "| quick", "<details>", "| calm")]
    assert places == sorted(places)


def test_markdown_fits_a_comment_and_keeps_the_worst():
    many = [change(f"{'<界' * 200}{i}", verdict, 1.5) for i in range(700) for verdict in ("failed", "slower", "same")]
    text = comparison_markdown(Comparison("main", "HEAD", (*many, change("worst", "slower", 9))))
    assert len(text.encode()) <= 65_000
    assert "| worst |" in text
    assert "more do not fit here" in text
    assert text.endswith("</details>\n")


def test_only_settled_cases_earn_a_green_light():
    for verdict, icon in (("same", "🟢"), ("inconclusive", "⚪")):
        assert icon in comparison_markdown(Comparison("a", "b", (change("x", "same"), change("y", verdict))))


def test_the_terminal_states_differences_beside_the_verdict_and_fits_80_columns(cli, files, monkeypatch):
    # A path is never broken across lines, and a temporary folder's can be of any length.
    monkeypatch.chdir(files[0].parent)
    lines = cli("compare base.csv new.csv").out.splitlines()
    assert lines[:2] == ["Regression: 1 slower", "The sides differ in torch: 2.11.0 -> 2.13.0"]
    assert max(map(len, lines)) <= 80


def test_names_stay_text(cli, files):
    terminal, markdown = cli("compare", *files).out, cli("compare --format markdown", *files).out
    assert "[red]@team[/]" in terminal
    assert "\x1b" not in terminal + markdown
    assert r"=a\|b &lt;img src=x&gt; \[red\]@&#8203;team" in markdown
    assert cli("compare --format csv", *files).csv[0]["name"].startswith("'=a|b")


def test_json_has_the_promised_columns(cli, files):
    done = cli("compare --format json", *files)
    assert list(done.json[0])[:8] == ["name", "metric", "base", "new", "ratio", "ratio_low", "ratio_high", "verdict"]
    assert "torch: 2.11.0 -> 2.13.0" in done.err
