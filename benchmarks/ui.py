"""How soon the calculator shows the answer to a change, timed inside Chromium.

With no argument it times `steptime ui`. Give a folder that `steptime ui --export` wrote to time that site instead.
Each time runs from the field's input event to the first frame drawn with the new figures, and then with the chart too.
No case is asked twice. Exits 1 if any row's median for the served page is over 100 ms.
"""

import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "ui"))

from calculator_page import DESKTOP, chromium, settle, static_host, steptime_ui

TARGET_MS = 100
LENGTHS = [str(length) for length in range(550, 2550, 100)]
DEVICES = ("l40s", "a100-sxm-80gb", "h200-sxm", "b200", "rtx-5090", "rtx-3090", "l4")
MODELS = ("qwen3-4b", "llama-3.2-1b", "qwen3-32b", "llama-3.1-70b", "qwen3-30b-a3b", "deepseek-v3", "llama-3.2-3b")
AT_A_RATE = "serve?model=qwen3-8b&device=h100-sxm&rate=5&new_tokens=200"
ROWS = [
    *(
        (tab, change, link, field, values)
        for tab, link, length in (
            ("Fine-tune", "train", "seq"),
            ("Serve", "serve", "prompt"),
            ("Run locally", "generate", "prompt"),
        )
        for change, field, values in (
            ("a length", length, LENGTHS),
            ("the device", "device", DEVICES),
            ("the model", "model", MODELS),
        )
    ),
    ("Serve", "a length, at 5 requests/s", AT_A_RATE, "prompt", LENGTHS),
]

# A task that is queued from an animation frame runs once that frame is drawn.
STOPWATCH = """() => {
    const drawn = () => new Promise(resolve => requestAnimationFrame(() => setTimeout(resolve)));
    const reach = (...states) => new Promise(resolve => {
        const observer = new MutationObserver(() => {
            if (!states.includes(document.body.dataset.state)) return;
            observer.disconnect();
            resolve();
        });
        observer.observe(document.body, { attributeFilter: ["data-state"] });
    });
    addEventListener("input", ({ timeStamp }) => {
        const until = (...states) => reach(...states).then(drawn).then(() => performance.now() - timeStamp);
        window.times = Promise.all([until("completing", "error"), until("done", "error")]);
    }, { capture: true });
}"""


def time_change(page, field, value):
    page.fill(f"#field-{field}", value)
    times_ms = page.evaluate("window.times")
    if page.get_attribute("body", "data-state") == "error":
        sys.exit(f"{field}={value} was refused: {page.text_content('#detail')}")
    return times_ms


def time_page(url):
    """Prints a table, and returns the largest of its medians."""
    with chromium() as browser:
        page, start = browser.new_page(**DESKTOP), time.perf_counter()
        page.goto(url)
        settle(page)
        print(f"The first answer and its chart took {time.perf_counter() - start:.1f} s.\n")
        page.evaluate(STOPWATCH)
        print("| tab | change | changes | figures, median | figures, slowest | with the chart, median |")
        print("|---|---|--:|--:|--:|--:|")
        medians = []
        for tab, change, link, field, values in ROWS:
            page.goto(f"{url}#{link}")
            settle(page)
            figures, whole = zip(*(time_change(page, field, value) for value in values), strict=True)
            medians.append(statistics.median(figures))
            cells = " | ".join(f"{ms:,.0f} ms" for ms in (medians[-1], max(figures), statistics.median(whole)))
            print(f"| {tab} | {change} | {len(values)} | {cells} |", flush=True)
    return max(medians)


if __name__ == "__main__":
    if sys.argv[1:]:
        with static_host(Path(sys.argv[1]).resolve()) as url:
            time_page(url)
    else:
        with steptime_ui() as (url, _):
            sys.exit(time_page(url) > TARGET_MS)
