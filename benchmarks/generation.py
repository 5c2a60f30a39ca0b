"""Generation: the time to lower a case, and default predictions against today's engines.

    python benchmarks/generation.py             lowering time, and gpt-fast's published rates
    python benchmarks/generation.py SAMPLE      also aiconfigurator's silicon_sample table (.csv.gz) of loaded servers

No profile is fitted to either, but the prior of graph_kernel_us was set from SAMPLE.
"""

import csv
import gzip
import sys
import time
from collections import defaultdict

import numpy as np

from steptime import Generate
from steptime.api.predict import predict, predict_cases
from steptime.graph.workloads.generate import lower_generate
from steptime.spec.device import load_device
from steptime.spec.models.load import load_architecture

# pytorch-labs/gpt-fast's README: tokens/s on an A100 80 GB limited to 330 W, batch 1, a prompt of 5 tokens.
GPT_FAST = {
    ("llama-2-7b", "none"): 104.9,
    ("llama-2-7b", "int8"): 155.6,
    ("llama-2-7b", "int4"): 196.8,
    ("llama-3.1-8b", "none"): 93.9,
}
MODELS = {
    "MiniMaxAI/MiniMax-M2.5": "minimax-m2.5",
    "Qwen/Qwen3-32B": "qwen3-32b",
    "Qwen/Qwen3-235B-A22B-FP8": "qwen3-235b-a22b",
    "deepseek-ai/DeepSeek-R1": "deepseek-r1",
    "deepseek-ai/DeepSeek-V3": "deepseek-v3",
    "meta-llama/Llama-3.1-70B": "llama-3.1-70b",
    "meta-llama/Llama-3.1-8B-Instruct": "llama-3.1-8b",
    "nvidia/Llama-3.1-8B-Instruct-FP8": "llama-3.1-8b",
    "openai/gpt-oss-120b": "gpt-oss-120b",
    "zhipuai/GLM-5": "glm-5",
}
DEVICES = {"h100_sxm": "h100-sxm", "h200_sxm": "h200-sxm", "b200_sxm": "b200", "b300_sxm": "b300"}
# A loaded server's TPOT holds an unknown part of other requests' prefill, so rows with much of it say little.
MOST_PREFILL_SHARE = 0.15


def lowering():
    print("Milliseconds to lower a case, on 8 GPUs")
    device = load_device("b200")
    for model in ("llama-3.1-8b", "llama-3.1-405b", "deepseek-v3.2"):
        architecture, figures = load_architecture(model), []
        for engine in ("vllm", "sglang", "native", "transformers"):
            rounds = []
            for prompt in range(3000, 3005):
                cases = [Generate(model=model, engine=engine, gpus=8, batch=n, prompt=prompt) for n in range(1, 101)]
                start = time.perf_counter()
                for case in cases:
                    lower_generate(case, architecture, device)
                rounds.append((time.perf_counter() - start) * 1e3 / len(cases))
            figures.append(f"{engine} {np.median(rounds):.2f}")
        print(f"  {model:16}", "  ".join(figures))


def gpt_fast():
    print("Tokens/s of the native engine, predicted, and of gpt-fast, which has the same design")
    for (model, quantization), published in GPT_FAST.items():
        fields = {"device": "a100-sxm-80gb", "engine": "native", "prompt": 5, "new_tokens": 200}
        result = predict(Generate(model=model, quantization=quantization, **fields))
        print(f"  {model:16} {quantization:5} {result.tokens_per_s:6.1f} {published:6.1f}")


def serving_case(row):
    """None unless the row is plain tensor parallelism, on an engine and in a format that are modelled."""
    model, device = MODELS.get(row["model_path"]), DEVICES.get(row["system"])
    plain = all(row[size] in ("", "1") for size in ("pp_size", "attention_dp_size", "moe_ep_size"))
    known_format = row["precision"] in ("", "fp8") or model == "gpt-oss-120b"
    if not (model and device and plain and known_format and row["backend"] in ("vllm", "sglang")):
        return None
    # The table has no column for the cache's format; an fp8 run is taken to have an fp8 cache.
    formats = {"quantization": "fp8", "kv_dtype": "fp8"} if row["precision"] == "fp8" else {}
    sizes = {"gpus": row["tp_size"], "batch": row["batch_size"], "prompt": row["isl"], "new_tokens": row["osl"]}
    return Generate(model=model, device=device, engine=row["backend"], **sizes, **formats)


def serving(path):
    with gzip.open(path, "rt") as file:
        rows = [(case, float(row["silicon_tpot_ms"])) for row in csv.DictReader(file) if (case := serving_case(row))]
    groups = defaultdict(list)
    for (case, measured), result in zip(rows, predict_cases(case for case, _ in rows), strict=True):
        if result.fits and result.ttft_ms < MOST_PREFILL_SHARE * result.total_ms:
            low, high = result.interval("total_ms")
            total_ms = measured * case.new_tokens
            for group in (f"{case.model} {case.engine}", "all"):
                groups[group].append((result.total_ms / total_ms, low <= total_ms <= high))
    print(f"Time for each token of a loaded server ({len(rows)} rows are modelled)")
    for group, pairs in sorted(groups.items()):
        ratios, inside = np.array(pairs).T
        print(
            f"  {group:24} {len(ratios):4} rows  mean error {np.mean(abs(ratios - 1)):4.0%}"
            f"  median ratio {np.median(ratios):.2f}  inside the interval {inside.mean():4.0%}"
        )


if __name__ == "__main__":
    lowering()
    gpt_fast()
    for sample in sys.argv[1:]:
        serving(sample)
