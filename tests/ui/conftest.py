import json
import os
import shlex
from base64 import b64encode
from pathlib import Path

import pytest
from calculator_page import CHROMIUM, DESKTOP, chromium, drop, settle, steptime_ui

from steptime.reporting.units import quantity
from steptime.ui.respond import respond

LLAMA = Path(__file__).parents[1] / "fixtures" / "models" / "llama.json"
AXOLOTL = "base_model: Qwen/Qwen3-8B\nadapter: qlora\nload_in_4bit: true\nsequence_len: 4096\nlora_r: 64\n"
TRL = {"model_name_or_path": "Qwen/Qwen3-4B", "use_peft": True, "max_length": 640, "packing": False}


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


@pytest.fixture
def check_configs(check_numbers, tmp_path, monkeypatch):
    """Gives a page a config in each way that it takes one."""
    monkeypatch.chdir(tmp_path)

    def row_once_read(page, name):
        page.wait_for_selector(f"#config-notes li:has-text('Read {name}')")
        return check_numbers(page)

    def check(page):
        drop(page, "dropped.yml", AXOLOTL)
        row = row_once_read(page, "dropped.yml")
        assert (row["method"], row["seq"], page.input_value("#field-lora_rank")) == ("qlora", 4096, "64")
        assert "lora_rank=64" in page.url

        page.click("#config summary")
        with page.expect_file_chooser() as chooser:
            page.click("#config-choose")
        saved_on_windows = json.dumps(TRL).encode("utf-16")
        chooser.value.set_files({"name": "chosen.json", "mimeType": "application/json", "buffer": saved_on_windows})
        assert row_once_read(page, "chosen.json").items() >= {"model": "qwen3-4b", "seq": 640}.items()

        page.fill("#config-text", "a: [")
        page.click("#config-read")
        page.wait_for_selector("#config-error:has-text('line 1')")
        page.fill("#config-text", json.dumps(TRL | {"max_length": 96}))
        page.click("#config-read")
        assert row_once_read(page, "the pasted config")["seq"] == 96

        page.focus("#field-model")
        page.keyboard.insert_text(LLAMA.read_text())
        with page.expect_download() as download:
            page.click("#save-model")
        download.value.save_as(tmp_path / download.value.suggested_filename)
        assert check_numbers(page)["model"] == "pasted-model.json"

    return check
