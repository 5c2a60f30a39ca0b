"""Reprs, HTML views and DataFrames, and a plan's card in the report."""

import copy
import io
import math
import pickle
import subprocess
import sys

import pandas as pd
import pytest
from bs4 import BeautifulSoup

import steptime
from steptime import Custom, Generate, Op, Result, Results, Serve, SteptimeError, Train

MARKUP = '<img src=x onerror="alert(1)"> & </td>'
JOB = Train(model="llama-3.2-1b", method="lora", tokens=10**8)
SEARCH = {"device": ["l4", "l40s"], "gpus": [1, 2]}
PLAN = "plan train llama-3.2-1b --method lora --tokens 1e8 --device l4,l40s --gpus 1,2 --deadline 10h --budget 50"


def runs(name, *times):
    return [Result(Custom(name=name), "measured", metrics={"load_ms": time}) for time in times]


def sweep(**fields):
    return steptime.predict_cases(steptime.expand(kind="train", model="gpt2", device="l4", seq=512, **fields))


def page(answer):
    return BeautifulSoup(answer._repr_html_(), "html.parser")


def diagnosis(tmp_path):
    (tmp_path / "slow.yaml").write_text("base_model: meta-llama/Llama-3.2-1B\nadapter: lora\nsequence_len: 512\n")
    return steptime.diagnose(tmp_path / "slow.yaml", device="h100-sxm", step_ms=1500)


ANSWERS = {
    "fits": (lambda _: steptime.predict(JOB.replace(device="l4", price=1)), "in all, fits", "Fits: "),
    "too large": (lambda _: sweep(batch=4096)[0], "does not fit", "Does not fit: "),
    "overloaded": (
        lambda _: steptime.predict(Serve(model="llama-3.2-1b", device="l4", rate=500, requests=200)),
        "overloaded",
        "Warning: Overloaded",
    ),
    "operator": (lambda _: steptime.predict(Op(op="gemm", device="l4", m=8, n=8, k=8)), "a call", "GFLOP/s"),
    "error": (lambda _: steptime.predict_cases([Train(model="gpt2", device="nope")])[0], "error", "nope"),
    "bare": (lambda _: Result(JOB, "predicted"), "no metrics", "llama-3.2-1b"),
    "not a number": (lambda _: runs("bench", math.nan)[0], "load nan", "nan"),
    "measured": (
        lambda _: Result(JOB, "measured", metrics={"step_ms": 200.0}, tags={"predicted_step_ms": 220.0}),
        "measured llama-3.2-1b: 200 ms a step",
        "+10%",
    ),
    "sweep": (lambda _: sweep(batch=[1, 4096]), "2 cases, 1 out of memory. Most throughput: batch 1", "hypothetical"),
    "empty": (lambda _: Results(), "0 results", "0 results"),
    "plan": (lambda _: steptime.plan(JOB, deadline="10h", **SEARCH), "Cheapest: ", "the deadline of 10 h"),
    "no winner": (lambda _: steptime.plan(JOB, deadline="1s", **SEARCH), "Nothing meets", "Nothing meets"),
    "a plan's fleet": (
        lambda _: steptime.plan(Generate(model="llama-3.2-1b"), device="l4", gpus=1, rate=1, price=3).best,
        "fits",
        "GPUs in all: 1, for $3.00 an hour",
    ),
    "local plan": (
        lambda _: steptime.plan(Generate(model="llama-3.2-1b", engine="llama.cpp", device="rtx-4090")),
        "Run q8_0",
        "llama-server",
    ),
    "comparison": (
        lambda _: steptime.compare(runs("a", 10, 10.1, 9.9), runs("a", 20, 20.2, 19.8)),
        "Regression: 1 slower",
        "2.00x",
    ),
    "diagnosis": (diagnosis, "1.50 s", "Each step"),
}


@pytest.mark.parametrize(("make", "in_repr", "in_html"), ANSWERS.values(), ids=ANSWERS)
def test_every_answer_has_a_short_repr_a_view_and_a_frame(make, in_repr, in_html, tmp_path):
    answer = make(tmp_path)
    line = repr(answer)
    assert line.startswith(f"<{type(answer).__name__}: ")
    assert (in_repr in line, "\n" in line, len(line) < 260) == (True, False, True)
    assert in_html in page(answer).text
    assert len(answer.to_pandas()) == len(answer.rows())


def test_users_text_stays_text():
    results = Results(sweep(name=[MARKUP, "plain"]))
    failed = Result(Custom(name=MARKUP), "measured", "failed", {MARKUP: 1.0}, message=MARKUP, warnings=(MARKUP,))
    comparison = steptime.compare(runs(MARKUP, 1, 2, 3), runs(MARKUP, 1, 2, 3))
    for answer in (results, results[0], failed, comparison, steptime.plan(JOB, name=[MARKUP], device="l4", gpus=1)):
        assert MARKUP in page(answer).text
        assert page(answer).find("img") is None
    assert "\x1b" not in repr(runs("\x1b[2J" + "long " * 100, 1)[0])


def test_prices_are_not_typeset_as_maths():
    assert "mathjax_ignore" in page(sweep(price=1, tokens=10**8)[0]).div["class"]


def test_a_long_sweep_shows_its_first_rows_and_the_winner_of_all():
    results = sweep(batch=list(range(1, 46)), checkpointing=True, precision="bf16", loss="fused")
    winner = max((result for result in results if result.fits), key=lambda result: result.tokens_per_s)
    assert f"batch {winner.case.batch}," in page(results).p.text
    assert len(page(results).tbody.find_all("tr")) == 40
    assert "first 40 of 45 rows" in page(results).text


@pytest.mark.parametrize(
    ("command", "call"),
    [
        ("predict train gpt2 --device l4 --seq 512 --batch 1,4096", lambda: sweep(batch=[1, 4096])),
        (PLAN, lambda: steptime.plan(JOB, deadline="10h", budget=50, **SEARCH)),
    ],
)
def test_a_frame_is_the_commands_csv(cli, command, call):
    expected = pd.read_csv(io.StringIO(cli(f"{command} --format csv").out))
    pd.testing.assert_frame_equal(call().to_pandas(), expected, check_dtype=False)


def test_without_pandas_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(SteptimeError, match="pip install pandas"):
        Results().to_pandas()


def test_showing_an_answer_loads_no_optional_library():
    code = (
        "import sys, steptime\n"
        "result = steptime.predict(steptime.Train(model='gpt2', device='l4'))\n"
        "assert 'steptime.reporting' not in sys.modules\n"
        "repr(result), result._repr_html_()\n"
        "assert not {'pandas', 'torch', 'jinja2', 'vl_convert'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_results_are_still_a_list():
    results = sweep(batch=[1, 2, 4])
    plain = list(results)
    assert isinstance(results, list)
    assert results == plain == pickle.loads(pickle.dumps(results)) == copy.deepcopy(results)
    assert (results[-1], results[1:], results + plain) == (plain[-1], plain[1:], plain + plain)
    assert list(results[1:].to_pandas()["batch"]) == [2, 4]
    assert isinstance(steptime.export(), Results)


def cards(*sources, folder):
    html = steptime.report(*sources, output=folder / "plan.html").read_text(encoding="utf-8")
    return [card.text for card in BeautifulSoup(html, "html.parser").select("section.plan")]


def test_a_report_of_a_plan_keeps_its_winner_and_limits(cli, tmp_path):
    plan = steptime.plan(JOB, deadline="10h", budget=50, **SEARCH)
    assert [choice.tags["plan_winner"] for choice in plan.choices] == [True] + [False] * (len(plan.choices) - 1)
    (tmp_path / "plan.csv").write_text(cli(f"{PLAN} --format csv").out)
    for source in (plan, plan.choices, tmp_path / "plan.csv"):
        (card,) = cards(source, folder=tmp_path)
        assert f"{plan.best.case.gpus} x {plan.best.case.device}" in card[:40]
        assert f"${plan.best.cost:.2f}" in card
        assert "the deadline of 10 h and the budget of $50.00" in card


def test_a_report_of_a_plan_with_no_winner_says_why(tmp_path):
    (card,) = cards(steptime.plan(JOB, name=[MARKUP], deadline="1s", **SEARCH), folder=tmp_path)
    assert "Nothing meets the deadline of 1 s" in card
    assert MARKUP in card


def test_an_explanation_has_a_short_repr_with_its_totals():
    case = JOB.replace(device="l4")
    text = repr(steptime.explain(case))
    assert len(text) < 120
    assert f"{steptime.predict(case).step_ms:,.3f} ms" in text
