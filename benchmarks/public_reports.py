"""Predictions beside the runs in torchtune's README (pytorch/torchtune at bd2a0fc7c314), as a Markdown table.

python benchmarks/public_reports.py
"""

from steptime import Train, predict

GIB = 2**30
SHARED = {"engine": "torchtune", "device": "a100-sxm-80gb", "batch": 2, "packing": True}
SMALL = {"model": "llama-3.2-3b", "seq": 4096, "checkpointing": False, "loss": "plain"}
LARGE = {"model": "llama-3.1-70b", "seq": 2048, "gpus": 8, "compile": True, "method": "lora"}
# Each run keeps the fields of those above it in its series. After the fields come the stated tokens/s and GiB.
SERIES = [
    [
        ("Llama 3.2 3B, full, 4,096 tokens, A100", SMALL, 7075, 60.0),
        ("and compiled", {"compile": True}, 8998, 51.0),
        ("and the chunked loss", {"loss": "chunked"}, 9174, 42.9),
        ("and checkpointing", {"checkpointing": True}, 7210, 24.9),
        ("and the optimizer in backward", {"optimizer_in_backward": True}, 7309, 23.1),
        ("and offloaded activations", {"offload": "activations"}, 7301, 21.8),
        ("and 8-bit AdamW", {"optimizer": "adamw-8bit"}, 6960, 17.6),
        ("LoRA instead", {"method": "lora"}, 8210, 8.5),
        ("QLoRA instead", {"method": "qlora"}, 8035, 4.6),
    ],
    [
        ("Llama 3.1 70B, LoRA, 2,048 tokens, compiled, 8 A100", LARGE, 3497, 27.6),
        ("the same in full, offloaded", {"method": "full", "offload": "parameters"}, 1568, 13.9),
    ],
]

if __name__ == "__main__":
    print("| torchtune's README, batch 2, packed | tokens/s | predicted | GiB | predicted |")
    print("|---|--:|--:|--:|--:|")
    for series in SERIES:
        fields = dict(SHARED)
        for label, changes, tokens_per_s, gib in series:
            fields |= changes
            result = predict(Train(**fields))
            predicted_gib = result.peak_memory_bytes / GIB
            print(f"| {label} | {tokens_per_s:,} | {result.tokens_per_s:,.0f} | {gib:.1f} | {predicted_gib:.1f} |")
