import json
import os
import shlex
from base64 import b64encode

import pytest
from calculator_page import CHROMIUM, DESKTOP, chromium, settle, steptime_ui

from steptime.reporting.units import quantity
from steptime.ui.respond import respond


@pytest.fixture
def ask():
    def request(kind="train", ask="answer", *, file=None, tool=None, start=0, **fields):
        more = {"file_bytes": b64encode(file).decode(), "file_name": "job.yaml", "tool": tool} if file else {}
        return json.loads(respond(json.dumps({"ask": ask, "kind": kind, "fields": fields, "start": start} | more)))

    return request


@pytest.fixture
def run_command(cli):
    """The row that a command from the page prints."""

    def run(command):
        program, *words = shlex.split(command)
        outcome = cli("", *words, "--format", "json")
        assert (program, outcome.status) == ("steptime", 0), outcome.err
        (row,) = outcome.json
        return row

    return run


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with steptime_ui(env=os.environ | {"STEPTIME_HOME": str(tmp_path_factory.mktemp("home"))}) as (url, _):
        yield url


@pytest.fixture(scope="module")
def browser():
    pytest.importorskip("playwright.sync_api")
    if not CHROMIUM:
        pytest.skip("Chromium is not on PATH")
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens a page. A script error, or anything that the content policy blocks, fails the test."""
    pages, faults = [], []

    def open_page(url, screen=DESKTOP, *, wait=True, **options):
        pages.append(page := browser.new_page(**screen, **options))
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        if wait:
            page.goto(url)
            settle(page)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert faults == []


@pytest.fixture
def check_numbers(run_command):
    """Runs the command that a page shows, and compares every figure on the page with its output."""

    def check(page):
        settle(page)
        assert page.get_attribute("body", "data-state") == "done", page.text_content("#detail")
        row = run_command(page.text_content("#command"))
        figures = page.eval_on_selector_all(
            "[data-metric]",
            "all => all.map(one => [one.dataset.metric, ...[...one.lastChild.children].map(part => part.textContent)])",
        )
        assert len(figures) >= 3
        for metric, value, interval in figures:
            bounds = [quantity(metric, row[metric + end]) for end in ("_low", "_high") if metric + end in row]
            assert (value, interval) == (quantity(metric, row[metric]), " to ".join(bounds))
        assert page.text_content("#memory-total").startswith(
            quantity("reserved_memory_bytes", row["reserved_memory_bytes"])
        )
        assert (page.text_content("#headline") != "Does not fit") == row["fits"]
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
        return row

    return check
