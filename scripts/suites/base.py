"""Kernels, and the first whole runs. These set every device's constants, and the other suites are fitted over them."""

import public_runs
import public_tables
from public_runs import data

from steptime.calibration.suite import PublicSource, PublicSuite
from steptime.prediction.cost.table import SLOWDOWN
from suites import cases

SUITE = PublicSuite(
    sources=[
        PublicSource("IBM Research", [cases("finetune.csv"), data(public_runs.ibm_excerpts, fitted=False)]),
        PublicSource("fms-acceleration", [cases("finetune-memory.csv")]),
        PublicSource(
            "CS336", [cases("steps.csv", stand_in=True), data(public_runs.cs336, fitted=False, stand_in=True)]
        ),
        PublicSource("MosaicML", [data(public_runs.mpt_pretraining, fitted=False, stand_in=True)]),
        PublicSource("Argonne", [cases("generate-vllm.csv"), data(public_runs.argonne, fitted=False, stand_in=True)]),
        PublicSource("Splitwise", [data(public_runs.splitwise, fitted=False, stand_in=True)]),
        PublicSource(
            "aiconfigurator",
            [cases("gemm.csv"), cases("attention.csv"), cases("collectives.csv"), data(public_tables.aiconfigurator)],
        ),
        PublicSource("AgentPerfBench", [cases("gemm-ncu.csv")]),
        PublicSource("LLMServingSim kernels", [data(public_tables.llmservingsim)]),
        PublicSource("NeuSight", [data(public_tables.neusight)]),
        PublicSource("Vidur", [data(public_tables.vidur)]),
    ],
    device=["*"],
    # These hosts define what a device does, so none of them may explain a slow kernel as its own fault.
    pinned=[SLOWDOWN],
    most_rows=20_000,
)
