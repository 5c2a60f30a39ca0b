"""Servers under load."""

from steptime.calibration.suite import PublicSource, PublicSuite
from suites import cases

SUITE = PublicSuite(
    sources=[
        PublicSource("InferenceX", [cases("serve/inferencex.csv"), cases("serve/disaggregated.csv")]),
        # TensorRT-LLM's time to the first token grows with the answer's length in these sweeps, which it cannot.
        PublicSource("NVIDIA servers", [cases("serve/nvidia.csv", doubtful=("ttft_ms",)), cases("serve/offline.csv")]),
        PublicSource("CloudRift", [cases("serve/cloudrift.csv")]),
        PublicSource("GPUStack", [cases("serve/small.csv", "gpustack")]),
        PublicSource("A10G benchmark", [cases("serve/small.csv", "aws-g5")]),
        PublicSource("LLMServingSim servers", [cases("serve/traces.csv")]),
        PublicSource("llm-d", [cases("serve/kv-capacity.csv")]),
    ],
    most_rows=40,
)
