"""How fast steptime predicts: in-process, as a command beside its own imports, and over long tables.

python benchmarks/predicting.py [--only case,command,table] [--against REVISION]

With --against, the first two are taken beside those of that git revision, in alternating rounds.
"""

import argparse
import compileall
import csv
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import steptime

SOURCE = Path(steptime.__file__).parents[1]
STEPTIME = [sys.executable, "-m", "steptime"]
IMPORTS = [sys.executable, "-c", "import typer, rich.table, pydantic, numpy"]
PREDICT = "predict train llama-3.1-8b --device h100-sxm --method lora --batch 4 --seq 2048 --tokens 2e9 --price 2.50"
COMMANDS = {
    "predict train": f"{PREDICT} --checkpointing",
    "predict train that does not fit, with its remedies": PREDICT,
    "predict generate": "predict generate llama-3.1-8b --device h100-sxm --batch 16 --prompt 2000",
}
MODELS = ["llama-3.1-8b", "qwen3-8b", "mixtral-8x7b", "gpt2"]
LLAMA = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def command_seconds(command: Sequence[str], source: Path = SOURCE) -> float:
    environment = os.environ | {"PYTHONPATH": str(source)}
    return seconds(lambda: subprocess.run(command, check=True, capture_output=True, env=environment))


def random_rows(count: int, models: Sequence[str], seed: int = 0) -> list[dict[str, object]]:
    """Shapes hardly ever repeat, so no cache helps."""
    pick = random.Random(seed)
    return [
        {
            "kind": "train",
            "model": pick.choice(models),
            "device": pick.choice(["h100-sxm", "a100-sxm-80gb", "l40s"]),
            "method": pick.choice(["full", "lora"]),
            "gpus": pick.choice([1, 8]),
            "checkpointing": pick.choice([False, True]),
            "batch": pick.randint(1, 16),
            "seq": pick.randint(128, 8192),
        }
        for _ in range(count)
    ]


def in_process(folder: Path) -> None:
    print("layers  ms a case: in a list  one call each")
    for layers in (4, 32, 1000):
        config = folder / f"{layers}.json"
        config.write_text(json.dumps(LLAMA | {"num_hidden_layers": layers}))
        cases = [steptime.Train(**row) for row in random_rows(2400, [str(config)])]
        steptime.predict_cases(cases[:100])
        together = seconds(lambda cases=cases: steptime.predict_cases(cases[100:2100])) / 2000
        alone = statistics.median(seconds(lambda case=case: steptime.predict(case)) for case in cases[2100:])
        print(f"{layers:6}  {1e3 * together:20.2f}  {1e3 * alone:13.2f}")


def cpu_ms(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return 1e3 * (time.process_time() - start)


def random_generations(count: int, seed: int = 0) -> list[dict[str, object]]:
    pick = random.Random(seed)
    return [
        {
            "model": pick.choice(MODELS[:3]),
            "device": pick.choice(["h100-sxm", "l40s"]),
            "engine": pick.choice(["vllm", "sglang", "transformers", "native"]),
            "gpus": pick.choice([1, 4]),
            "batch": pick.randint(1, 64),
            "prompt": pick.randint(128, 8192),
            "new_tokens": pick.randint(2, 1024),
        }
        for _ in range(count)
    ]


def one_round() -> None:
    """Prints milliseconds of CPU time a case, for whichever steptime this process imported."""
    kinds = {
        "training": [steptime.Train(**row) for row in random_rows(3400, MODELS)],
        "generation": [steptime.Generate(**row) for row in random_generations(3400)],
    }
    figures = {}
    for kind, cases in kinds.items():
        steptime.predict_cases(cases[:100])
        figures[f"{kind}, in a list"] = cpu_ms(lambda cases=cases: steptime.predict_cases(cases[100:3100])) / 3000
        alone = [cpu_ms(lambda case=case: steptime.predict(case)) for case in cases[3100:]]
        figures[f"{kind}, one call each"] = statistics.median(alone)
    # Other seeds, so that nothing is remembered from the lists above.
    both = [steptime.Train(**row) for row in random_rows(1500, MODELS, seed=1)]
    both += [steptime.Generate(**row) for row in random_generations(1500, seed=1)]
    random.Random(0).shuffle(both)
    figures["half of each, in one list"] = cpu_ms(lambda: steptime.predict_cases(both)) / len(both)
    print(json.dumps(figures))


def against(revision: str, folder: Path, rounds: int = 5) -> None:
    root = Path(__file__).resolve().parents[1]
    archive = subprocess.run(["git", "-C", root, "archive", revision, "src"], check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)

    def round_of(source: Path) -> dict[str, float]:
        command, environment = [sys.executable, __file__, "--round"], os.environ | {"PYTHONPATH": str(source)}
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment).stdout)

    pairs = [(round_of(folder / "src"), round_of(root / "src")) for _ in range(rounds)]
    print(f"| ms a case | {revision} | now | speed-up |\n|---|--:|--:|--:|")
    for name in pairs[0][0]:
        then, now = (statistics.median(pair[side][name] for pair in pairs) for side in (0, 1))
        print(f"| {name} | {then:.2f} | {now:.2f} | {then / now:.2f}x |")
    whole_commands({revision: folder / "src", "now": SOURCE})


def whole_commands(sources: dict[str, Path], rounds: int = 31) -> None:
    """Each figure is the median of the rounds' ratios, since the machine's speed drifts between rounds."""
    for source in sources.values():
        # pip compiles what it installs, but a checkout may have no bytecode yet.
        compileall.compile_dir(source / "steptime", quiet=1)
    print(f"| times the imports | {' | '.join(sources)} |\n|---{'|--:' * len(sources)}|")
    for name, line in COMMANDS.items():
        ratios = []
        for _ in range(rounds):
            imports = command_seconds(IMPORTS)
            ratios.append(
                [command_seconds([*STEPTIME, *line.split()], source) / imports for source in sources.values()]
            )
        print(f"| {name} |", *(f"{statistics.median(column):.2f} |" for column in zip(*ratios, strict=True)))


def long_tables(folder: Path) -> None:
    for count in (10_000, 100_000):
        rows, table = random_rows(count, MODELS), folder / "cases.csv"
        with table.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        taken = command_seconds([*STEPTIME, "predict", "cases", str(table), "--format", "csv"])
        print(f"predict cases, {count:,} rows: {taken:.1f} s, {1e3 * taken / count:.2f} ms a row")


def main() -> None:
    parts = {"case": in_process, "command": lambda _: whole_commands({"now": SOURCE}), "table": long_tables}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(parts))
    parser.add_argument("--against", metavar="REVISION")
    parser.add_argument("--round", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.round:
            one_round()
        elif args.against:
            against(args.against, Path(folder))
        else:
            for name in args.only.split(","):
                parts[name](Path(folder))


if __name__ == "__main__":
    main()
