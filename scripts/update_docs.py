"""Rewrites what the manual takes from the code: the guides' output, the README's scoreboard, the count of constants.

python scripts/update_docs.py [PAGE.md ...]
"""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from steptime.prediction.constants import DECLARED

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(
    r'^```(?P<language>\w*)(?: title="(?P<title>[^"]+)"|(?P<varies> varies))?\n(?P<text>.*?)^```$',
    re.MULTILINE | re.DOTALL,
)
COLUMNS = 100

#: Each row of the README's scoreboard, with its suite in accuracy.md and the metrics that it covers.
SCOREBOARD = {
    "Fine-tuning, step time": ("tuning", {"step_ms"}),
    "Parallel training, step time": ("parallel", {"step_ms"}),
    "A loaded server, time per token": ("serving", {"tpot_ms"}),
    "A loaded server, time to the first token": ("serving", {"ttft_ms"}),
    "llama.cpp, tokens/s": ("local", {"tokens_per_s"}),
    "Older trainers and servers": ("base", {"step_ms", "tokens_per_s", "total_ms", "ttft_ms", "tpot_ms"}),
}
SCOREBOARD_HEADER = "| median error, by source |"
FEWEST_RUNS = 3


class Output(NamedTuple):
    #: The `text` block that shows it.
    block: re.Match[str]
    printed: str


def run_page(page: str, folder: Path) -> Iterator[Output]:
    """Follow a page as a new user would: save each block that has a title, and run each `sh` block."""
    blocks = list(BLOCK.finditer(page))
    for block, following in zip(blocks, [*blocks[1:], None], strict=False):
        if block["title"]:
            (folder / block["title"]).parent.mkdir(parents=True, exist_ok=True)
            (folder / block["title"]).write_text(block["text"], encoding="utf-8")
        elif block["language"] == "sh":
            is_shown = following and following["language"] == "text" and page[block.end() : following.start()].isspace()
            # A command that takes measurements reports its progress on stderr, which is not worth showing.
            printed = _run(block["text"], folder, with_stderr=not (is_shown and following["varies"]))
            if is_shown:
                yield Output(following, printed)


def _run(commands: str, folder: Path, with_stderr: bool) -> str:
    ignored = ("STEPTIME_", "GIT_", "FORCE_COLOR")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ignored)} | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "STEPTIME_HOME": str(folder / ".steptime"),
        "GIT_CONFIG_GLOBAL": os.devnull,
        "COLUMNS": str(COLUMNS),
        "PYTHONUTF8": "1",
        "PYTHONUNBUFFERED": "1",
    }
    done = subprocess.run(
        ["bash", "-e", "-c", commands],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT if with_stderr else subprocess.PIPE,
        encoding="utf-8",
    )
    everything = done.stdout + (done.stderr or "")
    if done.returncode or "Traceback" in everything:
        raise RuntimeError(f"exit status {done.returncode} from:\n{commands}\n{everything}")
    return "".join(f"{line.rstrip()}\n" for line in done.stdout.strip("\n").splitlines())


def with_fresh_output(page: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        outputs = list(run_page(page, Path(folder)))
    for block, printed in reversed(outputs):
        page = page[: block.start("text")] + printed + page[block.end("text") :]
    return page


def with_fresh_figures(page: str) -> str:
    if SCOREBOARD_HEADER in page:
        page = _with_fresh_scoreboard(page)
    return re.sub(r"formulas use \d+ constants", f"formulas use {len(DECLARED)} constants", page)


def _with_fresh_scoreboard(readme: str) -> str:
    accuracy = (ROOT / "docs" / "accuracy.md").read_text(encoding="utf-8")
    for label, (suite, metrics) in SCOREBOARD.items():
        table = accuracy.split(f"<!-- scoreboard: {suite} -->")[1].split("<!-- end -->")[0]
        header, _, *rows = ([cell.strip(" `") for cell in line.split("|")] for line in table.strip().splitlines())
        medians = [
            float(row["median"].rstrip("%"))
            for row in (dict(zip(header, cells, strict=True)) for cells in rows)
            if row["metric"] in metrics and int(row["answered"].split()[0].replace(",", "")) >= FEWEST_RUNS
        ]
        line = f"| {label} | {min(medians):.0f}-{max(medians):.0f}% |"
        readme, found = re.subn(rf"^\| {re.escape(label)} \|.*", line, readme, flags=re.MULTILINE)
        if not found:
            raise ValueError(f"the README has no row for {label!r}")
    return readme


def main() -> None:
    for path in [Path(name) for name in sys.argv[1:]] or PAGES:
        page = with_fresh_figures(path.read_text(encoding="utf-8"))
        shows_output = "```\n\n```text" in page
        path.write_text(with_fresh_output(page) if shows_output else page, encoding="utf-8")
    print("Now read the changes: the prose around the output must still hold.")


if __name__ == "__main__":
    main()
