"""The page that `steptime ui` serves, in Chromium."""

from urllib.parse import urlencode

import pytest
from calculator_page import DESKTOP, PHONE, drop, settle


def tab_to(page, selector):
    for _ in range(40):
        page.keyboard.press("Tab")
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return
    pytest.fail(f"Tab never reaches {selector}")


@pytest.mark.parametrize(("screen", "scheme"), [(DESKTOP, "light"), (PHONE, "dark")], ids=["desktop", "phone"])
def test_each_tab_gives_the_command_lines_numbers(visit, served, check_numbers, screen, scheme):
    page = visit(served, screen, color_scheme=scheme)
    for kind, field in (("train", "seq"), ("serve", "prompt"), ("generate", "prompt")):
        page.press(f"[data-kind={kind}]", "Enter")
        tab_to(page, f"#field-{field}")
        page.keyboard.type("777")
        row = check_numbers(page)
        assert (row["kind"], row[field]) == (kind, 777)
        assert page.locator("#bars button").count() >= 8
    red = page.evaluate("parseInt(getComputedStyle(document.documentElement).backgroundColor.slice(4))")
    assert (red < 128) == (scheme == "dark")


def test_a_case_is_made_to_fit_and_copied_by_keyboard_alone(visit, served, check_numbers):
    page = visit(served, permissions=["clipboard-read", "clipboard-write"])
    tab_to(page, "#field-model")
    page.keyboard.type("llama 3.1 70")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    assert check_numbers(page)["model"] == "llama-3.1-70b"
    tab_to(page, "#remedies button")
    page.keyboard.press("Enter")
    assert check_numbers(page)["fits"]
    tab_to(page, "[data-device=b200]")
    page.keyboard.press("Enter")
    assert check_numbers(page)["device"] == page.evaluate("document.activeElement.dataset.device") == "b200"
    tab_to(page, "#copy-command")
    page.keyboard.press("Enter")
    page.wait_for_selector("#copied:has-text('Copied')")
    assert page.evaluate("navigator.clipboard.readText()") == page.text_content("#command")
    tab_to(page, "#assumed summary")
    page.keyboard.press("Enter")
    page.wait_for_selector("#assumptions:has-text('--device b200')")


def test_the_link_holds_the_case_and_back_undoes_a_step(visit, served):
    page = visit(served)
    page.click("#fold")
    page.fill("#find", "adapters' rank")
    page.fill("#field-lora_rank", "256")
    settle(page)
    shared = visit(page.url)
    assert shared.is_visible("#field-lora_rank")
    assert shared.text_content("#answer") == page.text_content("#answer")
    page.click("#reset")
    assert page.input_value("#field-lora_rank") == ""
    page.go_back()
    assert page.input_value("#field-lora_rank") == "256"


def test_bad_input_shows_beside_its_field_and_hides_the_old_numbers(visit, served, check_numbers):
    page = visit(served)
    page.fill("#field-batch", "many")
    settle(page)
    assert "batch cannot be 'many'" in page.inner_text("#field-batch-error")
    assert page.get_attribute("#field-batch", "aria-invalid") == "true"
    assert page.eval_on_selector("#time", "card => card.inert && getComputedStyle(card).filter.includes('blur')")
    page.fill("#field-batch", "2")
    assert check_numbers(page)["batch"] == 2
    assert not page.is_visible("#field-batch-error")

    page.fill("#field-device", "t4")
    page.select_option("#field-engine", "transformers")
    settle(page)
    assert page.is_visible("#field-precision-error")


def test_names_stay_text(visit, served, check_numbers):
    name = "<img src=x onerror=alert(1)></script>&amp;'\"#?%" + "w" * 80
    page = visit(f"{served}#train?{urlencode({'model': 'gpt2', 'device': 'l4', 'seq': 64, 'name': name})}", PHONE)
    assert check_numbers(page)["name"] == name
    assert page.text_content("#case-name").startswith(name)
    page.fill("#field-model", "<b>gpt2<b>")
    settle(page)
    assert "<b>gpt2<b>" in page.text_content("#field-model-error")
    assert page.locator("main img, .error b").count() == 0


def test_a_late_answer_is_never_shown(visit, served, check_numbers):
    page, held = visit(served), []
    page.route("**/answer", lambda route: held.append(route))
    before = page.text_content("#command")

    def wait_for_requests(count):
        while len(held) < count:
            page.wait_for_timeout(10)

    page.fill("#field-batch", "7")
    wait_for_requests(1)
    page.fill("#field-batch", "3")
    held[0].continue_()
    wait_for_requests(2)
    assert (page.text_content("#command"), page.get_attribute("body", "data-state")) == (before, "asking")
    page.unroute("**/answer")
    assert check_numbers(page)["batch"] == 3


def test_a_server_that_has_stopped_is_reported(visit, served):
    page = visit(served)
    page.route("**/answer", lambda route: route.abort())
    page.fill("#field-batch", "2")
    settle(page)
    assert "Run `steptime ui` again" in page.text_content("#detail")


def test_configs_fill_the_form(visit, served, check_configs):
    page = visit(f"{served}#serve")
    check_configs(page)

    drop(page, "a.yml", "base_model: Qwen/Qwen3-8B\nadapter: lora\nsequence_len: 4096\ndeepspeed: zero3.json\n")
    page.wait_for_selector("#headline:has-text('Fit undecided')")
    page.reload()
    page.wait_for_selector("#warnings:has-text('zero3.json')")
    page.click("#forget-config")
    page.wait_for_selector("#headline:text-is('Fits')")
