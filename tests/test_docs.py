"""Runs the manual. docs/contributing.md says what happens to each kind of block."""

import re
import shlex
import subprocess
import sys

import pytest
import typer
from update_docs import BLOCK, PAGES, ROOT, run_page, with_fresh_figures, with_fresh_output

import steptime
from steptime.cli.main import COMMANDS, app
from steptime.cli.options import fill_bare_flags
from steptime.spec.case import FIELD_NAMES
from steptime.spec.metrics import METRICS

DOCS = ROOT / "docs"
PAGES_WHOSE_PYTHON_RUNS = (ROOT / "README.md", DOCS / "api.md")
NUMBER = re.compile(r"(\d+(?:,\d{3})*(?:\.\d+)?)")
STALE = "is stale: run scripts/update_docs.py"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def commands(text):
    for line in text.replace("\\\n", " ").splitlines():
        if (command := line.removeprefix("$ ").strip()).startswith("steptime "):
            yield command


def parse(command):
    """Raises if a command or a flag does not exist. Nothing runs."""
    lexer = shlex.shlex(command, posix=True, punctuation_chars="|>&;")
    lexer.whitespace_split = True
    words = list(lexer)
    words = words[1 : next((place for place, word in enumerate(words) if set(word) <= set("|>&;")), None)]
    target = typer.main.get_command(app)
    context = typer.Context(target)
    while words and hasattr(target, "get_command") and not words[0].startswith("-"):
        target = target.get_command(context, words.pop(0))
    context = typer.Context(target, help_option_names=["--help"])
    target.make_parser(context).parse_args(fill_bare_flags(words))


def is_same_number(shown, printed):
    """Another CPU may round the last digit the other way. A lone digit is a count, such as of GPUs."""
    if len(shown) == len(printed) == 1:
        return shown == printed
    last_digit = 10 ** -len(shown.partition(".")[2])
    shown, printed = (float(number.replace(",", "")) for number in (shown, printed))
    return printed == pytest.approx(shown, abs=1.01 * last_digit, rel=1e-4)


def is_same_output(shown, printed):
    """Padding and the lengths of bars follow from the numbers, so only words and numbers are compared."""
    shown, printed = (NUMBER.split(re.sub(r"[\s━╸]+", " ", text).strip()) for text in (shown, printed))
    return shown[::2] == printed[::2] and all(map(is_same_number, shown[1::2], printed[1::2]))


@pytest.mark.parametrize(
    ("printed", "is_same"),
    [
        ("8 x l40s  $1,045.13 in 10.0 h ━━━╸", True),
        ("8 x l40s $1,045.12\nin 9.99 h", True),
        ("7 x l40s $1,045.12 in 9.99 h", False),
        ("8 x l40s $1,046.12 in 9.99 h", False),
        ("8 x l40s $1,045.12 in 9.97 h", False),
        ("8 x l40s $1,045.12 in 9.99 s", False),
        ("8 x l40s $1,045.12 in 9.99 h 5", False),
    ],
)
def test_only_rounding_passes_for_the_same_output(printed, is_same):
    assert is_same_output("8 x l40s $1,045.12 in 9.99 h ━━━", printed) == is_same


def test_updating_a_page_rewrites_only_its_output():
    page = '```txt title="a"\nnew\n```\n\n```sh\ncat a\n```\n\n```text\n{}```\n\nProse.\n\n```text\nkept\n```\n'
    assert with_fresh_output(page.format("old\n")) == page.format("new\n")
    with pytest.raises(RuntimeError, match="exit status 1"):
        with_fresh_output("```sh\nfalse\ntrue\n```\n")


@each_page
def test_examples_run_and_print_what_is_shown(page, tmp_path):
    text = page.read_text(encoding="utf-8")
    for block, printed in run_page(text, tmp_path):
        assert printed
        assert block["varies"] or is_same_output(block["text"], printed), f"{page.name} {STALE}\n{printed}"
    python = []
    for block in BLOCK.finditer(text):
        if block["language"] == "console":
            for command in commands(block["text"]):
                parse(command)
        elif block["language"] == "python" and page in PAGES_WHOSE_PYTHON_RUNS:
            python.append(block["text"])
    if python:
        subprocess.run([sys.executable, "-c", "\n".join(python)], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("name", "figure"),
    [("README.md", r"\d+-\d+(?=% \|)"), ("docs/reference/concepts.md", r"\d+(?= constants)")],
    ids=["scoreboard", "constants"],
)
def test_derived_figures_are_current(name, figure):
    page = (ROOT / name).read_text(encoding="utf-8")
    blanked = re.sub(figure, "0", page)
    assert blanked != page
    assert with_fresh_figures(blanked) == page, f"{name} {STALE}"


def test_the_index_lists_every_page():
    index = (DOCS / "README.md").read_text(encoding="utf-8")
    pages = [page.relative_to(DOCS).as_posix() for page in PAGES if page.name != "README.md"]
    assert [page for page in pages if f"]({page})" not in index] == []


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text(encoding="utf-8"))
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def every_command():
    root = typer.main.get_command(app)
    for name in COMMANDS:
        command = root.get_command(typer.Context(root), name)
        yield name
        yield from (f"{name} {inner}" for inner in getattr(command, "commands", ()))


@pytest.mark.parametrize("name", list(every_command()))
def test_help_fits_80_columns_and_has_examples_that_parse(cli, name):
    outcome = cli(f"{name} --help")
    assert outcome.status == 0
    assert max(map(len, outcome.out.splitlines())) <= 80
    examples = re.split(r"\n\s*\n", outcome.out.partition("Examples:")[2].strip())
    assert examples[0].startswith("steptime ")
    for example in examples:
        parse(" ".join(example.split()))


def test_the_reference_names_every_field_metric_command_and_function():
    reference = (DOCS / "commands.md").read_text(encoding="utf-8")
    assert [name for name in (*FIELD_NAMES, *METRICS) if f"`{name}`" not in reference] == []
    assert [name for name in COMMANDS if f"`{name}" not in reference] == []
    api = (DOCS / "api.md").read_text(encoding="utf-8")
    assert [name for name in steptime.__all__ if f"`{name}" not in api] == []
    assert all(getattr(steptime, name).__name__ == name for name in steptime.__all__)
