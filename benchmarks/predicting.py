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
from typing import NamedTuple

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


def importing_from(source: Path) -> dict[str, str]:
    return os.environ | {"PYTHONPATH": str(source)}


def command_seconds(command: Sequence[str], source: Path = SOURCE) -> float:
    environment = importing_from(source)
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


def trainings(count: int, seed: int) -> list[steptime.Train]:
    return [steptime.Train(**row) for row in random_rows(count, MODELS, seed)]


def generations(count: int, seed: int) -> list[steptime.Generate]:
    return [steptime.Generate(**row) for row in random_generations(count, seed)]


def half_of_each(count: int, seed: int) -> list[steptime.Train | steptime.Generate]:
    cases = [*trainings(count // 2, seed), *generations(count // 2, seed)]
    random.Random(seed).shuffle(cases)
    return cases


def new_set_ups(count: int, seed: int) -> list[steptime.Train]:
    """Each has a rank of its own, so no trace of a model serves twice."""
    # Ranks start again after 16 rounds, which is more than the trial has, so that they stay of a likely size.
    return [
        case.replace(method="lora", lora_rank=seed % 16 * count + index + 1)
        for index, case in enumerate(trainings(count, seed))
    ]


def list_ms(cases: list) -> float:
    return cpu_ms(lambda: steptime.predict_cases(cases)) / len(cases)


def lone_ms(cases: list) -> float:
    return statistics.median(cpu_ms(lambda case=case: steptime.predict(case)) for case in cases)


def in_process(folder: Path) -> None:
    print("layers  CPU ms a case: in a list  one call each")
    for layers in (4, 32, 1000):
        config = folder / f"{layers}.json"
        config.write_text(json.dumps(LLAMA | {"num_hidden_layers": layers}))
        cases = [steptime.Train(**row) for row in random_rows(2400, [str(config)])]
        steptime.predict_cases(cases[:100])
        print(f"{layers:6}  {list_ms(cases[100:2100]):24.2f}  {lone_ms(cases[2100:]):13.2f}")


class Trial(NamedTuple):
    draw: Callable[[int, int], list]
    ms_a_case: Callable[[list], float]
    cases: int
    rounds: int


TRIALS = {
    "training, in a list": Trial(trainings, list_ms, cases=3000, rounds=11),
    "generation, in a list": Trial(generations, list_ms, cases=3000, rounds=11),
    "half of each, in one list": Trial(half_of_each, list_ms, cases=3000, rounds=11),
    "training, one call each": Trial(trainings, lone_ms, cases=20, rounds=101),
    "generation, one call each": Trial(generations, lone_ms, cases=20, rounds=101),
    "training, a new set-up in every case of a list": Trial(new_set_ups, list_ms, cases=100, rounds=11),
}


def serve_rounds() -> None:
    """Times whichever steptime this process imported, on each trial that it reads. Every round has new cases."""
    # The cores of a shared machine run at different speeds, so both versions take the same one.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    for seed, name in enumerate(sys.stdin):
        trial = TRIALS[name.strip()]
        print(trial.ms_a_case(trial.draw(trial.cases, seed)), flush=True)


def start_worker(source: Path) -> subprocess.Popen:
    command, environment = [sys.executable, __file__, "--worker"], importing_from(source)
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)


def one_round(worker: subprocess.Popen, trial: str) -> float:
    print(trial, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def against(revision: str, folder: Path) -> None:
    """The versions take short turns, and a speed-up is the median of their ratios, since the machine's speed drifts."""
    root = Path(__file__).resolve().parents[1]
    archive = subprocess.run(["git", "-C", root, "archive", revision, "src"], check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    print(f"| ms a case | {revision} | now | speed-up |\n|---|--:|--:|--:|")
    with start_worker(folder / "src") as old, start_worker(SOURCE) as new:
        for name, trial in TRIALS.items():
            pairs = [(one_round(old, name), one_round(new, name)) for _ in range(trial.rounds)]
            then, now = map(statistics.median, zip(*pairs, strict=True))
            speed_up = statistics.median(old_ms / new_ms for old_ms, new_ms in pairs)
            print(f"| {name} | {then:.2f} | {now:.2f} | {speed_up:.2f}x |", flush=True)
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
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.worker:
            serve_rounds()
        elif args.against:
            against(args.against, Path(folder))
        else:
            for name in args.only.split(","):
                parts[name](Path(folder))


if __name__ == "__main__":
    main()
