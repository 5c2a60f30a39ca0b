"""The scoreboard: python benchmarks/accuracy.py FOLDER [SUITE ...] [--write]

Each public source is predicted with no host, by a fit that never saw it. FOLDER and SUITE are as for
scripts/refit_profiles.py. --held-out prints the table of errors after calibrating instead.
"""

import argparse
import re
import sys
from dataclasses import replace
from pathlib import Path

from steptime import evaluate
from steptime.calibration.scoreboard import Scoreboard, score_suite
from steptime.prediction.fit_record import Fit
from steptime.prediction.layers import BASE, Layers, shipped_layers
from steptime.prediction.profile_file import read_fit, write_fit
from steptime.reporting.accuracy import scoreboard_table
from steptime.spec.whole_file import write_whole

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "scripts"))
from suites import NAMES, layer_path, load_suite  # noqa: E402

PAGE = ROOT / "docs" / "accuracy.md"
HELD_OUT = [
    ("finetune", "model"), ("finetune", "gpus"), ("steps", "model"), ("generate-vllm", "model"), ("gemm", "n"),
    ("gemm", "device"), ("attention", "heads"), ("collectives", "bytes"),
]  # fmt: skip


def layers_without(source: str) -> Layers:
    saw_it = {layer_path(name) for name in NAMES if source in (own.name for own in load_suite(name).sources)}
    return tuple(path for path in shipped_layers() if path not in saw_it)


def score(name: str, folder: Path) -> Scoreboard:
    suite = load_suite(name)
    layers = {source.name: layers_without(source.name) for source in suite.sources}
    return score_suite(suite, folder, layers, is_base=layer_path(name) == BASE)


def publish(name: str, scoreboard: Scoreboard) -> None:
    """Put the blind errors in the suite's layer, and the table between the suite's marks in docs/accuracy.md."""
    layer = layer_path(name)
    if layer.exists() or scoreboard.blind:
        write_fit(replace(read_fit(layer) if layer.exists() else Fit(), blind=scoreboard.blind), layer, explain=False)
    start, end = f"<!-- scoreboard: {name} -->\n", "<!-- end -->"
    block = f"{start}{scoreboard_table(scoreboard.lines)}{end}"
    page, found = re.subn(f"{start}.*?{end}", lambda _: block, PAGE.read_text(encoding="utf-8"), flags=re.DOTALL)
    if not found:
        sys.exit(f"{PAGE} has no place for the table; add these two lines:\n{start}{end}")
    write_whole(PAGE, page)


def print_held_out(folder: Path) -> None:
    print(
        f"| measurements | unseen | rows | mean | median | p90 | covered | interval | roofline |\n|---|---{'|--:' * 7}|"
    )
    for table, field in HELD_OUT:
        found = evaluate(folder / "cases" / f"{table}.csv", hold_out=field).overall
        errors = f"{found.mean_error:.1%} | {found.median_error:.1%} | {found.p90_error:.1%}"
        intervals = f"{found.coverage:.0%} | ±{found.width:.0%}"
        print(
            f"| {table} | `{field}` | {found.rows:,} | {errors} | {intervals} | {found.roofline_error:.0%} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(NAMES)}; by default all")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--write", action="store_true", help="update the profile's intervals and docs/accuracy.md")
    how.add_argument("--held-out", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(NAMES):
        parser.error(f"there is no suite {unknown.pop()}; choose from {', '.join(NAMES)}")
    if args.held_out:
        print_held_out(args.folder)
        return
    for name in args.suites or NAMES:
        scoreboard = score(name, args.folder)
        print(f"{name}\n\n{scoreboard_table(scoreboard.lines)}", flush=True)
        if args.write:
            publish(name, scoreboard)


if __name__ == "__main__":
    main()
