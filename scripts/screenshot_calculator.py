"""Photographs the calculator with the Chromium on PATH: screenshot_calculator.py docs/images/calculator.png

The page is set in Inter where that is installed (fonts-inter on Debian).
"""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "ui"))

from calculator_page import DESKTOP, chromium, settle, steptime_ui


def photograph(picture: Path) -> None:
    # An empty home keeps one's own calibration and prices out of the picture.
    with (
        TemporaryDirectory() as home,
        steptime_ui(env=os.environ | {"STEPTIME_HOME": home}) as (url, _),
        chromium() as browser,
    ):
        page = browser.new_page(**DESKTOP, device_scale_factor=1.25)
        page.goto(url)
        settle(page)
        chart = page.locator("#chart").bounding_box()
        clip = {"x": 0, "y": 0, "width": DESKTOP["viewport"]["width"], "height": chart["y"] + chart["height"] + 10}
        page.screenshot(path=picture, full_page=True, clip=clip)


if __name__ == "__main__":
    photograph(Path(sys.argv[1]))
