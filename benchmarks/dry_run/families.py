"""A plain transformers script's dry run beside `predict train`, for families that steptime models.

python benchmarks/dry_run/families.py [MODEL ...]
"""

import json
import sys
import tempfile
from pathlib import Path

# Imported here, so that each dry run's process starts with it.
import transformers.modeling_utils  # noqa: F401

import steptime
from steptime.reporting.tables import Format, write_rows
from steptime.spec.models.load import load_config

SCRIPT = Path(__file__).with_name("train_causal_lm.py")
MODELS = (
    *("llama-3.1-8b", "mistral-7b", "qwen2.5-7b", "qwen3-4b", "phi-4", "granite-3.3-8b", "gemma-3-1b"),
    *("mixtral-8x7b", "qwen3-30b-a3b", "deepseek-v2-lite"),
)
DEVICE = "h100-sxm"


def main():
    rows = []
    for model in sys.argv[1:] or MODELS:
        config = load_config(model)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config), encoding="utf-8")
            (dry,) = steptime.predict_script(SCRIPT, [folder], device=DEVICE, steps=1)
        graph = steptime.predict(steptime.Train(model=model, device=DEVICE, batch=2, seq=2048))
        memory, time = dry.peak_memory_bytes / graph.peak_memory_bytes, dry.step_ms / graph.step_ms
        rows.append({"family": config["model_type"], "memory": f"{memory - 1:+.1%}", "time": f"{time - 1:+.1%}"})
    write_rows(rows, Format.MARKDOWN)


if __name__ == "__main__":
    main()
