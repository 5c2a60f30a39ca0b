"""Refit one layer of the shipped profile: python scripts/refit_profiles.py FOLDER SUITE

FOLDER holds cases/, with tables in steptime's columns, and data/, with other projects' tables in their own.
SUITE names a module in scripts/suites/.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from suites import NAMES, layer_path, load_suite

from steptime.calibration.suite import fit_suite, rows_to_fit
from steptime.prediction.layers import BASE, shipped_layers
from steptime.prediction.profile_file import read_fit, write_fit
from steptime.reporting.accuracy import write_calibration
from steptime.reporting.tables import Format


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("suite", choices=NAMES, nargs="?", default="base")
    parser.add_argument("--output", type=Path, help="write here, and leave the shipped layer as it is")
    args = parser.parse_args()
    suite, layer = load_suite(args.suite), layer_path(args.suite)
    rows = {source.name: rows_to_fit(source, args.folder, suite.most_rows) for source in suite.sources}
    for source in suite.sources:
        runs = [run for table in source.tables if table.fitted for run in table.read(args.folder)]
        expressed = sum(run.case is not None for run in runs)
        print(f"{source.name}: {expressed:,} of {len(runs):,} runs are valid cases, {len(rows[source.name]):,} fitted")
    others = () if layer == BASE else tuple(path for path in shipped_layers() if path != layer)
    calibration = fit_suite(suite, rows, others)
    # The blind errors are the scoreboard's, and stay until it is run again.
    blind = read_fit(layer).blind if layer.exists() else ()
    write_fit(replace(calibration.profile.own, blind=blind), args.output or layer, explain=False)
    write_calibration(replace(calibration, unidentified={}), Format.TABLE)
    for name, value in sorted(calibration.profile.own.engine.items()):
        print(f"{name} = {value:g}")


if __name__ == "__main__":
    main()
