"""Fine-tuning with the trainers of 2025 and 2026."""

from steptime.calibration.suite import PublicSource, PublicSuite
from suites import cases

SUITE = PublicSuite(
    sources=[
        PublicSource("TRL", [cases("train/tuning.csv", "hf-p5")]),
        PublicSource("LLaMA-Factory", [cases("train/tuning.csv", "llmq-*")]),
        PublicSource("PEFT", [cases("train/tuning.csv", "peft-aws")]),
        PublicSource("transformers pull request", [cases("train/tuning.csv", "pr-*")]),
        PublicSource("Unsloth", [cases("train/unsloth.csv")], typical=True),
    ],
    engine=["unsloth_*", "zero3_*"],
)
