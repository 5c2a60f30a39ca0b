"""Generation: the time to lower a case, and the native engine's predicted rates beside gpt-fast's published ones.

python benchmarks/generation.py
"""

import time

import numpy as np

from steptime import Generate
from steptime.api.predict import predict
from steptime.graph.workloads.generate import lower_generate, replica_of
from steptime.spec.device import load_device
from steptime.spec.models.load import load_architecture

# pytorch-labs/gpt-fast's README: tokens/s on an A100 80 GB limited to 330 W, batch 1, a prompt of 5 tokens.
GPT_FAST = {
    ("llama-2-7b", "none"): 104.9,
    ("llama-2-7b", "int8"): 155.6,
    ("llama-2-7b", "int4"): 196.8,
    ("llama-3.1-8b", "none"): 93.9,
}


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
                    lower_generate(case, replica_of(case, architecture, device))
                rounds.append((time.perf_counter() - start) * 1e3 / len(cases))
            figures.append(f"{engine} {np.median(rounds):.2f}")
        print(f"  {model:16}", "  ".join(figures))


def gpt_fast():
    print("Tokens/s of the native engine, predicted, and of gpt-fast, which has the same design")
    for (model, quantization), published in GPT_FAST.items():
        fields = {"device": "a100-sxm-80gb", "engine": "native", "prompt": 5, "new_tokens": 200}
        result = predict(Generate(model=model, quantization=quantization, **fields))
        print(f"  {model:16} {quantization:5} {result.tokens_per_s:6.1f} {published:6.1f}")


if __name__ == "__main__":
    lowering()
    gpt_fast()
