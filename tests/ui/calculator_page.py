"""Starts the calculator and a browser as a user would. The benchmark and the manual's picture use these too."""

import re
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_NO_BACKGROUND_CONNECTIONS = (
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
)
DESKTOP = {"viewport": {"width": 1280, "height": 900}}
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=_NO_BACKGROUND_CONNECTIONS)
        yield browser
        browser.close()


@contextmanager
def steptime_ui(**options):
    """Yields the address that the command printed, and its process."""
    command = [sys.executable, "-m", "steptime", "ui", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield re.search(r"http://\S+", process.stdout.readline())[0], process
        finally:
            process.terminate()


class _QuietFiles(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def static_host(site):
    """Yields the address of the folder `site`, which is under a sub-path as on GitHub Pages."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_QuietFiles, directory=site.parent)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{site.name}/"
        server.shutdown()


def drop(page, name, text):
    files = page.evaluate_handle(
        "([name, text]) => { const data = new DataTransfer(); data.items.add(new File([text], name)); return data }",
        [name, text],
    )
    page.dispatch_event("body", "drop", {"dataTransfer": files})


def settle(page):
    """Waits for the answer and its chart, or for an error."""
    page.wait_for_selector("body[data-state=done], body[data-state=error]", timeout=180_000)
