"""Wall time of whole `plan` commands against one `predict` command, interleaved in one run.

python benchmarks/plan_speed.py [ROUNDS]
"""

import subprocess
import sys
import time
from statistics import median

JOB = "llama-3.1-8b --method lora --seq 4096 --tokens 500e6"
LARGE = "llama-3.1-405b --engine megatron --gpus 4096 --seq 8192 --global-batch 2048 --tokens 15e12"
LOAD = "--rate 20 --prompt 2000 --new-tokens 500"
EVERY_COUNT = ",".join(map(str, range(1, 65)))
# One price for all makes the search cover the whole catalogue.
COMMANDS = {
    "predict train, one case": f"predict train {JOB} --device h100-sxm",
    "plan train, every device, 1, 2, 4 ... 64 GPUs": f"plan train {JOB} --price 2",
    "plan train, every device, each count from 1 to 64": f"plan train {JOB} --price 2 --gpus {EVERY_COUNT}",
    "plan train, example prices": f"plan train {JOB}",
    "plan train, full 70B, every device": "plan train llama-3.1-70b --tokens 1e9 --price 2",
    "plan train, 405B with megatron on 4,096 H100s": f"plan train {LARGE} --device h100-sxm",
    "plan train, the same on every priced device": f"plan train {LARGE}",
    "plan generate, every device": "plan generate qwen3-32b --prompt 2000 --new-tokens 500 --rate 20 --price 2",
    "plan serve, example prices": f"plan serve qwen3-32b {LOAD} --max-ttft-p99 2s --max-tpot 40ms",
    "plan serve, every device": f"plan serve qwen3-32b {LOAD} --max-ttft-p99 2s --max-tpot 40ms --price 2",
    "plan serve, DeepSeek-V3": f"plan serve deepseek-v3 {LOAD} --max-ttft-p99 2s --max-tpot 40ms",
}


def seconds(command):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "steptime", *command.split()], check=True, capture_output=True)
    return time.perf_counter() - start


def main(rounds=5):
    times = zip(*([seconds(command) for command in COMMANDS.values()] for _ in range(rounds)), strict=True)
    medians = dict(zip(COMMANDS, map(median, times), strict=True))
    base = next(iter(medians.values()))
    print("| command | seconds | against predict |\n|---|--:|--:|")
    for name, value in medians.items():
        print(f"| {name} | {value:.2f} | {value / base:.1f}x |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
