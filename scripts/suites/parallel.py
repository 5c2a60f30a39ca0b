"""Training with tensor, pipeline, context and expert parallelism."""

from steptime.calibration.suite import PublicSource, PublicSuite
from suites import cases

SUITE = PublicSuite(
    sources=[
        PublicSource("nanotron", [cases("train/nanotron.csv")]),
        PublicSource("Megatron Bridge", [cases("train/megatron.csv")]),
        PublicSource("SimuMax", [cases("train/megatron-memory.csv")]),
        PublicSource("torchtitan", [cases("train/torchtitan.csv", "meta-*"), cases("train/torchtitan.csv", "trainy")]),
        PublicSource("fms-fsdp", [cases("train/torchtitan.csv", "ibm-fms", stand_in=True)]),
        PublicSource("TRL", [cases("train/context.csv")]),
        PublicSource("NeMo RL", [cases("train/grpo.csv")]),
    ],
)
