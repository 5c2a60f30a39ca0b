"""Loaded vLLM, SGLang and TensorRT-LLM servers."""

from steptime.calibration.suite import PublicSource, PublicSuite
from suites import cases

SUITE = PublicSuite(
    sources=[
        PublicSource("InferenceX", [cases("serve/inferencex.csv")], typical=True),
        # The same group's, with no record of the cache's format or of the limits that set the first token's wait.
        PublicSource(
            "InferenceX, disaggregated", [cases("serve/disaggregated.csv", doubtful=("ttft_ms",))], typical=True
        ),
        # The client is unknown, and its first tokens wait longer for longer answers.
        PublicSource(
            "NVIDIA", [cases("serve/nvidia.csv", doubtful=("ttft_ms",)), cases("serve/offline.csv")], typical=True
        ),
        PublicSource("CloudRift", [cases("serve/cloudrift.csv")], typical=True),
        PublicSource("A10G study", [cases("serve/small.csv", hosts="aws-g5")], typical=True),
        PublicSource("GPUStack", [cases("serve/small.csv", hosts="gpustack")]),
        PublicSource("LLMServingSim", [cases("serve/traces.csv")], typical=True),
    ],
    engine=["vllm_*", "sglang_*", "trtllm_*", "server_*", "experts_unpack_rate"],
    most_rows=200,
)
