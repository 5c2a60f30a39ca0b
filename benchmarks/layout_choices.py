"""How good the layout that steptime ranks first is: python benchmarks/layout_choices.py FOLDER

FOLDER/cases/train/nanotron.csv has many layouts of each model on each count of GPUs. Each model is predicted by a fresh
fit on the others. A choice scores its measured tokens/s over the best measured one, and 0 if it ran out of memory.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import mean, median

import steptime
from steptime.calibration.fit import fit_profile
from steptime.formats.read import read_results
from steptime.prediction.memory import is_narrow_fit
from steptime.spec.result import Result

Pair = tuple[Result, Result]


def predicted_fastest(pairs: list[Pair]) -> Result:
    """Where some may not fit, as `plan` ranks them: one that barely fits comes after all that have room."""
    if all(run.tokens_per_s for run, _ in pairs):
        return max(pairs, key=lambda pair: pair[1].tokens_per_s)[0]
    return max(pairs, key=lambda pair: (pair[1].fits, not is_narrow_fit(pair[1]), pair[1].tokens_per_s))[0]


def least_model_parallel(pairs: list[Pair]) -> Result:
    """Among equals, the largest micro-batch and then the least pipelining."""
    cases = ((run, run.case) for run, _ in pairs)
    return min(cases, key=lambda item: (-item[1].data_parallel, -item[1].batch, item[1].pipeline_parallel))[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    runs = read_results(parser.parse_args().folder / "cases" / "train" / "nanotron.csv").results
    groups: dict[tuple[str, int], list[Pair]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for model in sorted({run.case.model for run in runs if run.tokens_per_s}):
            profile = Path(folder) / "profile.toml"
            fit_profile([run for run in runs if run.case.model != model], fresh=True).profile.save(profile)
            own = [run for run in runs if run.case.model == model]
            for pair in zip(own, steptime.predict_cases([run.case for run in own], profile), strict=True):
                groups[model, pair[0].case.gpus].append(pair)
    contested = [pairs for pairs in groups.values() if sum(bool(run.tokens_per_s) for run, _ in pairs) > 1]
    print(f"{len(contested)} pairs of a model and a GPU count have two or more layouts that ran.\n")
    print("| rule | chooses among | mean share of the best throughput | median | worst |\n|---|---|--:|--:|--:|")
    finished = [[pair for pair in pairs if pair[0].tokens_per_s] for pairs in contested]
    for name, rule, among, options in (
        ("steptime's first", predicted_fastest, "runs that finished", finished),
        ("least model parallelism that fits", least_model_parallel, "runs that finished", finished),
        ("steptime's first", predicted_fastest, "all runs", contested),
    ):
        shares = [(rule(pairs).tokens_per_s or 0) / max(run.tokens_per_s or 0 for run, _ in pairs) for pairs in options]
        print(f"| {name} | {among} | {mean(shares):.1%} | {median(shares):.0%} | {min(shares):.0%} |")


if __name__ == "__main__":
    main()
