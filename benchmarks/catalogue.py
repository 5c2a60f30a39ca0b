"""The CPU time that a fresh process takes to find one model, in today's catalogue and in one 20 times as large."""

import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from steptime.spec.models.catalogue import FOLDER

TIMES, RUNS = 20, 5
LOOK_UP = """
import sys, time
from pathlib import Path
from steptime.spec.models import catalogue
from steptime.spec.models.load import load_architecture
catalogue.FOLDER = Path(sys.argv[1])
start = time.process_time()
load_architecture(sys.argv[2])
print(time.process_time() - start)
"""


def enlarge(folder: Path) -> None:
    """The copies' Hub ids come first, so that a search passes them all."""
    shutil.copytree(FOLDER, folder, dirs_exist_ok=True)
    lines = (FOLDER / "hub_ids.txt").read_text(encoding="utf-8").splitlines()
    copies = [f"copy{copy}-{line}-{copy}" for copy in range(1, TIMES) for line in lines]
    (folder / "hub_ids.txt").write_text("\n".join([*copies, *lines, ""]), encoding="utf-8")
    for entry in FOLDER.glob("*.toml"):
        for copy in range(1, TIMES):
            shutil.copy(entry, folder / f"copy{copy}-{entry.name}")


def look_up_ms(folder: Path, model: str) -> float:
    command = [sys.executable, "-c", LOOK_UP, str(folder), model]
    return 1e3 * statistics.median(float(subprocess.check_output(command)) for _ in range(RUNS))


def main() -> None:
    with tempfile.TemporaryDirectory() as large:
        enlarge(Path(large))
        for folder in (FOLDER, Path(large)):
            by_name, by_id = look_up_ms(folder, "qwen3-8b"), look_up_ms(folder, "Qwen/Qwen3-8B")
            print(f"{len(list(folder.glob('*.toml'))):5} models: {by_name:.2f} ms by name, {by_id:.2f} ms by Hub id")


if __name__ == "__main__":
    main()
