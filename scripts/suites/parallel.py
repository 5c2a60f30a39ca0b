"""Training with tensor, pipeline, context and expert parallelism."""

from steptime.calibration.suite import PublicSource, PublicSuite
from suites import cases

SUITE = PublicSuite(
    sources=[
        PublicSource("nanotron", [cases("train/nanotron.csv")]),
        PublicSource("Megatron Bridge", [cases("train/megatron.csv")], typical=True),
        PublicSource("SimuMax", [cases("train/megatron-memory.csv")], typical=True),
        PublicSource("torchtitan", [cases("train/torchtitan.csv", "meta-*"), cases("train/torchtitan.csv", "trainy")]),
        PublicSource("fms-fsdp", [cases("train/torchtitan.csv", "ibm-fms", stand_in=True)]),
        PublicSource("TRL", [cases("train/context.csv")], typical=True),
        PublicSource("NeMo RL", [cases("train/grpo.csv")], typical=True),
    ],
    engine=[
        "megatron_*",
        "torchtitan_*",
        "nanotron_*",
        "[tcp]p_exposed_share",
        "training_experts_ratio",
        "network_scale_loss",
        "hand_over_us",
        "refit_tensor_us",
    ],
    device=["long_job_*"],
    most_rows=150,
)
