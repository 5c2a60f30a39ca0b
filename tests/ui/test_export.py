"""The exported site, served as plain files under a sub-path and run in Chromium."""

import shutil

import pytest
from calculator_page import DESKTOP, PHONE, settle, static_host

from steptime.ui.export import RegistryError, export_site


@pytest.fixture(scope="module")
def site(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages") / "repository"
    try:
        export_site(folder, print)
    except RegistryError as error:
        pytest.skip(f"npm or PyPI cannot be reached: {error}")
    return folder


def test_the_site_shows_progress_then_gives_the_command_lines_numbers(site, visit, check_numbers, check_configs):
    """One test, since each start of Python in the browser takes many seconds."""
    with static_host(site) as url:
        page, fetched = visit(url, wait=False), []
        page.context.on("request", lambda request: fetched.append(request.url))
        page.goto(url)
        page.wait_for_selector("#progress")
        # What is typed while it loads is not lost.
        page.fill("#field-batch", "3")
        assert check_numbers(page)["batch"] == 3
        assert not page.is_visible("#progress")
    assert f"{url}pyodide.asm.wasm" in fetched
    assert [address for address in fetched if not address.startswith(url)] == []

    for kind, screen, scheme in (("serve", PHONE, "dark"), ("generate", DESKTOP, "light")):
        page.set_viewport_size(screen["viewport"])
        page.emulate_media(color_scheme=scheme)
        page.press(f"[data-kind={kind}]", "Enter")
        assert check_numbers(page)["kind"] == kind

    page.fill("#field-model", "qwne3-8b")
    settle(page)
    assert "Did you mean qwen3-8b" in page.inner_text("#field-model-error")

    page.fill("#field-model", "llama-3.1-70b")
    page.fill("#field-device", "l4")
    page.click("#remedies:not(.is-behind) button")
    assert check_numbers(page)["fits"]
    check_configs(page)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("packages.zip", None, "packages.zip could not be downloaded (HTTP 404)"),
        ("pyodide.asm.wasm", b"not WebAssembly", "WebAssembly"),
        ("pyodide.mjs", None, "scripts did not load"),
    ],
)
def test_a_broken_site_says_what_is_wrong(site, visit, tmp_path, name, content, cause):
    broken = shutil.copytree(site, tmp_path / "broken")
    (broken / name).unlink()
    if content:
        (broken / name).write_bytes(content)
    with static_host(broken) as url:
        page = visit(url)
    assert cause in page.text_content("#detail")
    assert not page.is_visible("#progress")


def test_a_folder_that_is_not_empty_is_left_alone(cli, tmp_path):
    (tmp_path / "index.html").write_text("mine")
    for target in (tmp_path, tmp_path / "index.html"):
        outcome = cli("ui --export", target)
        assert (outcome.status, "not an empty folder" in outcome.err) == (2, True)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("index.html", "mine")]


def test_a_missing_or_failing_npm_is_named_and_nothing_is_written(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "install Node.js" in cli("ui --export", tmp_path / "site").err
    (tmp_path / "npm").write_text("#!/bin/sh\necho registry is down >&2\nexit 1\n")
    (tmp_path / "npm").chmod(0o755)
    outcome = cli("ui --export", tmp_path / "site")
    assert (outcome.status, "registry is down" in outcome.err, (tmp_path / "site").exists()) == (2, True, False)
