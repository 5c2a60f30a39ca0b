import json
import re
import shutil

import pytest

from steptime import Custom, Generate, Op, Result, SteptimeError, Train, predict, report
from steptime.spec.case import Kernel
from steptime.store import Store

pytest.importorskip("vl_convert")

MARKUP = '</script><img src=x onerror="window.ran=1"><!-- {{ 1 }}'
NO_BACKGROUND_CONNECTIONS = (
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
)


def measured(case, **metrics):
    return Result(case, "measured", metrics=metrics)


def training(name=None):
    cases = (
        Train(model="llama-3.2-1b", device="h100-sxm", name=name, batch=batch, seq=seq, gpus=gpus)
        for batch in (1, 2)
        for seq in (512, 1024)
        for gpus in (1, 2)
    )
    return [measured(case, tokens_per_s=2e4 * case.batch * case.gpus, peak_memory_bytes=2e10) for case in cases]


def gemm(m=4096, device="h100-sxm", time_us=200):
    return measured(Op(op="gemm", m=m, n=4096, k=4096, device=device), time_us=time_us)


def stepping(name):
    times = [100] * 5 + [150] * 5
    return [Result(Custom(name=name), "measured", metrics={"time_us": t}, commit=f"c{i}") for i, t in enumerate(times)]


class Page:
    def __init__(self, path):
        self.text = path.read_text()
        self.data = json.loads(re.search(r'id="data">(.*?)</script>', self.text)[1])
        self.headings = re.findall(r"<h2>(.*?)</h2>", self.text.split("</main>")[0])

    def view(self, heading):
        return self.data["figures"][self.headings.index(heading)][0]

    def points(self, heading):
        return self.view(heading)["spec"]["data"]["values"]


@pytest.fixture
def page(tmp_path):
    return lambda results: Page(report(results, output=tmp_path / "report.html"))


def test_only_sections_with_data_appear(page):
    assert page([measured(Custom(name="a"), time_us=1)]).headings == ["Benchmarks"]
    assert page(stepping("a")).headings == ["History", "Benchmarks"]
    assert page([gemm()]).headings == ["Predicted against measured", "Roofline", "Operators"]


def test_a_prediction_is_never_drawn_as_a_measurement(page):
    found = page([predict(result.case) for result in training()])
    assert "Predicted against measured" not in found.headings
    assert {point["y"] for point in found.points("Speed by batch")} == {None}
    assert "measured" not in found.data["tables"][0]["columns"]


def test_measurements_meet_their_predictions_at_the_latest_commit(page):
    old, new = gemm(time_us=900), gemm(time_us=200)
    old.commit, new.commit = "old", "new"
    (point,), expected = page([old, new]).points("Predicted against measured"), predict(new.case)
    drawn = [point[name] for name in ("x", "y", "low", "high")]
    assert drawn == pytest.approx([200, expected.time_us, *expected.interval("time_us")], rel=1e-3)


def test_the_roofline_places_operators_and_traced_launches(page):
    tags = {"kernel_family": "gemm", "shape": "m=4096 n=4096 k=4096", "dtype": "bf16"}
    launch = Result(Kernel(name="k", device="h100-sxm"), "imported", metrics={"time_us": 200}, tags=tags)
    for point in page([gemm(), launch]).points("Roofline"):
        assert (point["x"], point["y"]) == pytest.approx((4096 / 3, 2 * 4096**3 / 200e6), rel=1e-3)
        assert point["of the roofline"] == "69%"


def test_an_unknown_device_gets_no_roofline_and_a_note(page):
    found = page([gemm(device="abacus")])
    assert found.headings == ["Operators"]
    assert "abacus" in found.text.split("<footer>")[1].split("</footer>")[0]


def test_a_kernel_summary_counts_all_its_launches(page):
    def kernel(name, total):
        return Result(Kernel(name=name), "imported", metrics={"time_us": 10}, tags={"total_time_us": total})

    pieces = page([kernel("void at::add<4>(int)", 30), kernel("gemv", 10)]).points("Where the time goes")
    assert [(piece["part"], piece["end"]) for piece in pieces] == [("add", 75), ("gemv", 100)]


def test_memory_bars_end_at_the_predicted_need(page):
    result = training()[0]
    end = page([result]).points("Where the memory goes")[-1]["end"]
    assert end == pytest.approx(predict(result.case).reserved_memory_bytes / 2**30, rel=1e-3)


def test_a_page_stays_small_and_keeps_what_failed(page):
    many = [measured(Custom(name=f"{index}{'<' * 200}"), time_us=1) for index in range(12_000)]
    found = page([*many, Result(Custom(name="broken"), "measured", "failed")])
    assert len(found.text.encode()) < 4e6
    assert found.data["tables"][0]["rows"][0][0] == "broken"
    assert "of 12,001 cases" in found.data["tables"][0]["note"]


def test_the_command_reads_the_store_and_refuses_to_overwrite_data(cli, tmp_path):
    assert "no results" in cli("report --output", tmp_path / "r.html").err
    Store().add(stepping("a"))
    assert cli("report --output", tmp_path / "r.html").status == 0
    assert "+50.0% worse at c5" in Page(tmp_path / "r.html").view("History")["caption"]
    assert "should end in .html" in cli("report --output", Store().path).err


def history(values, name="decode"):
    case = Custom(name=name)
    return [Result(case, "measured", metrics={"tokens_per_s": v}, commit=f"c{i}") for i, v in enumerate(values)]


def test_thinned_charts_keep_their_extremes(page):
    results = [gemm(m, time_us=predict(gemm(m).case).time_us) for m in range(1, 1001)]
    # An even sample of 800 or 600 passes over these places.
    results[4].metrics["time_us"] *= 50
    results[9].metrics["time_us"] /= 50
    found = page(results)
    errors = {point["error"] for point in found.points("Predicted against measured")}
    assert {"-98.0%", "+4900.0%"} <= errors
    drawn = [point["kernel"].split()[1] for point in found.points("Roofline")]
    assert len(drawn) == 600
    assert {"m=5", "m=10"} <= set(drawn)


def test_a_thinned_history_keeps_its_spikes(page):
    values = [100.0] * 1000
    values[1], values[501] = 20.0, 300.0
    assert {20, 300} <= {point["y"] for point in page(history(values)).points("History")}


def test_a_thinned_table_keeps_its_extremes(page):
    many = [measured(Custom(name=f"case {index}"), time_us=10) for index in range(25_000)]
    many[1].metrics["time_us"], many[24_998].metrics["time_us"] = 1, 900
    assert {"case 1", "case 24998"} <= {row[0] for row in page(many).data["tables"][0]["rows"]}


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ([100, 50], "The newest point, c1, is 50% lower (100 -> 50), and not yet confirmed."),
        ([100, 50, 50], "is 50% lower"),
        ([100, 100.3] * 10 + [150], "is 50% higher"),
        ([100, 101], "No step of more than 3%."),
        ([100, 100, 100, 40, 100, 100, 100], "No lasting step, though single points range from 40 to 100."),
        ([value for value in (100, 50, 70, 90, 110, 130) for _ in range(8)], "Worst of 5 steps: -50.0% worse at c8"),
        ([100, 100, 100, 0], "The run at c3 gave no figure to draw"),
    ],
)
def test_a_historys_caption_tells_the_worst_of_it(page, values, words):
    assert words in page(history(values)).view("History")["caption"]


def test_a_line_is_drawn_only_where_there_is_a_prediction(page):
    cases = [Train(model="llama-3.2-1b", device=device, batch=n) for device in ("l40s", "abacus") for n in (1, 2)]
    found = page([measured(case, tokens_per_s=1000 * case.batch) for case in cases])
    curves = [point["curve"] for point in found.points("Speed by batch")]
    assert curves == [*(pytest.approx(predict(case).tokens_per_s, rel=1e-3) for case in cases[:2]), None, None]
    assert "no prediction for abacus" in found.view("Speed by batch")["caption"]
    unknown = page([measured(case, tokens_per_s=1000) for case in cases[2:]])
    assert "Lines are predicted" not in unknown.view("Speed by batch")["caption"]


@pytest.mark.parametrize(
    ("shape", "time_us", "words", "absent"),
    [
        # 2 x 8192^3 FLOPs in 100 us is 10,995 TFLOP/s, against 989.
        ((8192, 8192, 8192), 100, "11.1 times the compute peak", "cache"),
        # 2 GiB of weights is 40 times the cache, and takes 641 us to read.
        ((1, 32768, 32768), 100, "6.4 times the memory bandwidth", "cache"),
        # 32 MiB of weights stays in a cache of 50, and would take 10 us to read from memory.
        ((1, 4096, 4096), 6, "in cache", "impossible"),
    ],
)
def test_only_a_possible_timing_is_put_down_to_the_cache(page, shape, time_us, words, absent):
    case = Op(op="gemm", device="h100-sxm", **dict(zip("mnk", shape, strict=True)))
    caption = page([measured(case, time_us=time_us)]).view("Roofline")["caption"]
    assert words in caption
    assert absent not in caption


def test_a_column_holds_one_quantity_and_a_zero_is_not_a_blank(page):
    case = Train(model="llama-3.2-1b", device="l40s")
    results = [measured(case.replace(batch=n), tokens_per_s=rate) for n, rate in ((1, 9000), (2, 9500), (3, 0))]
    rates, steps = page([*results, measured(case.replace(batch=4), step_ms=108)]).data["tables"]
    assert (rates["title"], steps["title"]) == ("Training: tokens/s", "Training: step")
    assert (len(rates["rows"]), steps["rows"][0][2]) == (3, [108, "108 ms"])
    assert rates["rows"][0][-1] == "zero or not finite"


def test_a_failed_write_leaves_the_old_page(tmp_path):
    resource = pytest.importorskip("resource")
    (path := tmp_path / "report.html").write_text("the old page")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(SteptimeError, match=r"report\.html"):
            report([measured(Custom(name="a"), time_us=1)], output=path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_text() == "the old page"


# Every piece of text in a chart that is cut short, leaves the screen or overprints another.
MISPLACED_TEXT = """() => [...document.querySelectorAll("figure svg")].flatMap((svg) => {
  const lines = svg.querySelectorAll("text:not([opacity='0'], :has(tspan)), tspan");
  const texts = [...lines].filter((text) => text.textContent);
  const boxes = texts.map((text) => text.getBoundingClientRect());
  const overlap = (a, b) =>
    a.left < b.right - 1 && b.left < a.right - 1 && a.top < b.bottom - 2 && b.top < a.bottom - 2;
  return texts.filter((text, i) => text.textContent.includes("…") || boxes[i].left < 0 || boxes[i].right > innerWidth
    || boxes.some((other, j) => i != j && overlap(boxes[i], other))).map((text) => text.textContent);
})"""
CLIPPED_ELEMENTS = """() => [...document.querySelectorAll(".legend li, .choice span, h2, th, td, .shared, input")]
  .filter((element) => element.getBoundingClientRect().right > 390 || element.scrollWidth > element.clientWidth + 1)
  .map((element) => element.textContent)"""


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=NO_BACKGROUND_CONNECTIONS)
        yield browser
        browser.close()


@pytest.fixture
def browser_tab(browser):
    tab = browser.new_page(offline=True)
    tab.set_default_timeout(120_000)
    yield tab
    tab.close()


@pytest.fixture
def phone_tab(browser):
    tab = browser.new_page(offline=True, viewport={"width": 390, "height": 844}, has_touch=True, is_mobile=True)
    tab.set_default_timeout(120_000)
    yield tab
    tab.close()


def visit(tab, results, folder):
    tab.goto(report(results, output=folder / "report.html").as_uri())
    tab.wait_for_selector("body[data-ready]")


def test_a_phone_shows_everything_whole_and_a_tap_opens_the_tooltip(phone_tab, tmp_path):
    name = "nightly-regression-suite/llama-with-a-very-long-label-and-no-space-to-break-at"
    devices = ("a100-sxm-80gb", "a100-sxm-40gb", "a100-pcie-80gb", "h100-sxm", "h100-pcie", "h200-sxm", "l40s")
    case = Train(model="llama-3.2-1b", name=name)
    runs = [measured(case.replace(device=device, batch=n), tokens_per_s=1e4 * n) for device in devices for n in (1, 2)]
    steps = [value for value in (100, 50, 70, 90, 110, 130, 160, 200) for _ in range(8)]
    tab = phone_tab
    visit(tab, [*runs, *history([*steps, 20], name)], tmp_path)

    assert tab.evaluate("document.documentElement.scrollWidth") == 390
    assert (tab.evaluate(MISPLACED_TEXT), tab.evaluate(CLIPPED_ELEMENTS)) == ([], [])
    assert tab.locator("#accuracy .legend li").all_inner_texts() == [f"{device} full" for device in devices]
    assert name in tab.locator("#breakdown svg").text_content()

    point, tooltip = tab.locator("#accuracy .mark-symbol path").last, tab.locator("#vg-tooltip-element")
    point.scroll_into_view_if_needed()
    box = point.bounding_box()
    # A finger lands beside a point more often than on it.
    tab.touchscreen.tap(box["x"] - 6, box["y"] + box["height"] + 6)
    tooltip.wait_for(state="visible")
    assert name in tooltip.inner_text()
    box = tooltip.bounding_box()
    assert 0 <= box["x"] <= 390 - box["width"]
    tab.locator("#accuracy figcaption").tap()
    tooltip.wait_for(state="hidden")


def test_the_page_says_what_was_measured_where_nothing_varies(browser_tab, tmp_path):
    small = Train(model="llama-3.2-1b", device="h100-sxm", batch=2, seq=1024)
    visit(browser_tab, [measured(small, tokens_per_s=4e4)], tmp_path)
    table = browser_tab.locator(".cases").inner_text()
    assert all(words in table for words in ("model=llama-3.2-1b", "device=h100-sxm", "batch=2", "seq=1024"))
    assert browser_tab.locator("#accuracy figcaption").inner_text().startswith("1 case, ")

    big = small.replace(name="big", model="llama-3.1-8b", device="h200-sxm")
    visit(browser_tab, [measured(case, tokens_per_s=1e4) for case in (small.replace(name="base"), big)], tmp_path)
    names = browser_tab.locator(".cases td:first-child").all_inner_texts()
    assert names == ["base llama-3.2-1b h100-sxm", "big llama-3.1-8b h200-sxm"]


def test_tables_sort_by_true_value_and_filter_on_whole_values(browser_tab, tmp_path):
    close = [measured(Custom(name=name), tokens_per_s=38000 + n) for name, n in (("a", 0.4), ("b", 0.1), ("c", 0.3))]
    visit(browser_tab, [*close, *(gemm(m, device="abacus") for m in (1, 16, 128))], tmp_path)
    benchmarks, operators = (browser_tab.locator(".cases", has_text=title) for title in ("Benchmarks", "Operators"))
    benchmarks.get_by_role("button", name="measured").click()
    assert benchmarks.locator("td:first-child").all_inner_texts() == ["b", "c", "a"]
    counts = {
        "m=1": 1,
        "M = 16": 1,
        "m=12": 0,
        "m=": 3,
        "device=abacus": 3,
        "abacus m=1": 1,
        "k=409": 0,
        "status=ok": 3,
    }
    for typed, count in counts.items():
        operators.get_by_role("searchbox").fill(typed)
        assert operators.locator("tbody tr").count() == count, typed


def test_controls_and_content_agree_after_back(browser_tab, tmp_path):
    tab = browser_tab
    visit(tab, [gemm(1), gemm(16), gemm(1, device="l40s")], tmp_path)
    tab.locator("#roofline select").select_option(index=1)
    tab.get_by_role("searchbox").fill("m=16")
    (tmp_path / "elsewhere.html").write_text("<p>Elsewhere</p>")
    tab.goto((tmp_path / "elsewhere.html").as_uri())
    tab.go_back()
    tab.wait_for_selector("body[data-ready]")
    chosen = tab.locator("#roofline select").input_value()
    assert tab.locator("#roofline .choice span").inner_text() == chosen
    assert tab.locator("#roofline figcaption").inner_text().startswith("1 kernel;" if "l40s" in chosen else "2 kernels")
    assert tab.locator("tbody tr").count() == (1 if tab.get_by_role("searchbox").input_value() else 3)


def tooltip_of(tab, selector):
    """Scrolling hides a tooltip, so the mark is hovered only once the page has settled."""
    mark = tab.locator(selector).first
    for _ in range(20):
        mark.scroll_into_view_if_needed()
        tab.mouse.move(0, 0)
        tab.wait_for_timeout(100)
        mark.hover(force=True)
        if text := tab.locator("#vg-tooltip-element").inner_text():
            return text
    return ""


def test_the_page_works_offline_in_a_browser_and_names_stay_text(browser_tab, tmp_path):
    generation = measured(Generate(model="llama-3.2-1b", device="l40s"), ttft_ms=20, tpot_ms=5)
    launch = Result(Kernel(name="constructor"), "imported", metrics={"time_us": 5}, run=MARKUP)
    gemms = [gemm(m, time_us=time) for m, time in ((1, 90), (2, 1500), (3, 200))]
    results = [*training(MARKUP), generation, launch, *gemms, *stepping(MARKUP), *stepping("__proto__")]
    path = report(results, output=tmp_path / "report.html", title=MARKUP)
    tab, problems, requests = browser_tab, [], []
    tab.on("console", lambda message: problems.append(message.text))
    tab.on("pageerror", lambda error: problems.append(str(error)))
    tab.on("request", lambda request: requests.append(request.url))
    tab.goto(path.as_uri())
    tab.wait_for_selector("body[data-ready]")

    assert tab.locator("figure").count() == 9
    for card in tab.locator("figure").all():
        for choice in range(1, card.locator("option").count()):
            card.locator("select").select_option(index=choice)
            card.and_(tab.locator(f"[data-drawn='{choice}']")).wait_for()
        assert card.locator("svg .role-mark > path").count() > 0
    assert "c0" in tooltip_of(tab, "#history .mark-symbol path")
    assert MARKUP in tooltip_of(tab, "#throughput .mark-symbol.role-mark path")

    operators = tab.locator(".cases", has_text="Operators")
    for order in (["90 us", "200 us", "1.50 ms"], ["1.50 ms", "200 us", "90 us"]):
        operators.get_by_role("button", name="measured").click()
        assert operators.locator("td:nth-child(3)").all_inner_texts() == order
    operators.get_by_role("searchbox").fill("m=3")
    assert operators.locator("tbody tr").count() == 1

    assert tab.locator("h1").inner_text() == MARKUP
    assert (tab.locator("img").count(), tab.evaluate("window.ran")) == (0, None)
    assert (problems, requests) == ([], [path.as_uri()])
