"""The CPU time and memory of dry-running an 8B model, beside those of importing torch and transformers.

python benchmarks/dry_run/cost.py [ROUNDS]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from steptime.spec.models.load import load_config

SCRIPT = Path(__file__).with_name("train_causal_lm.py")


def usage(*args):
    """CPU seconds of the process and its children, and the resident GB of the largest of them."""
    process = subprocess.Popen([sys.executable, *args], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, used = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(args)} failed")
    return used.ru_utime + used.ru_stime, used.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def main():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(load_config("llama-3.1-8b")), encoding="utf-8")
        commands = {
            "import torch, transformers": ("-c", "import torch, transformers"),
            "the same, with the model's class": ("-c", "import torch; from transformers import LlamaForCausalLM"),
            "predict script": (
                "-m",
                "steptime",
                "predict",
                "script",
                str(SCRIPT),
                "--device",
                "h100-sxm",
                "--",
                folder,
            ),
        }
        rounds = [[usage(*args) for args in commands.values()] for _ in range(int(sys.argv[1] if sys.argv[1:] else 3))]
    for name, runs in zip(commands, zip(*rounds, strict=True), strict=True):
        seconds, gigabytes = (statistics.median(column) for column in zip(*runs, strict=True))
        print(f"{name:34} {seconds:5.1f} s {gigabytes:5.2f} GB")


if __name__ == "__main__":
    main()
