"""Loaded vLLM, SGLang and TensorRT-LLM servers."""

from steptime.calibration.suite import PublicSource, PublicSuite
from suites import cases

_OF_EACH_ENGINE = ("experts_ratio", "sequence_us", "arrival_us")

SUITE = PublicSuite(
    sources=[
        PublicSource(
            "InferenceX",
            # The disaggregated runs record neither the cache's format nor the limits that set the first token's wait.
            [cases("serve/inferencex.csv"), cases("serve/disaggregated.csv", fitted=False, doubtful=("ttft_ms",))],
            typical=True,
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
    # A source's runs err alike, so constants that they cannot tell apart would drift far from what is physical.
    engine=[
        *(f"{engine}_{name}" for engine in ("vllm", "sglang", "trtllm") for name in _OF_EACH_ENGINE),
        *("vllm_collective_ratio", "sglang_experts_us", "trtllm_stream_ratio", "server_kernel_us", "server_serial_us"),
        *("server_fp8_experts_ratio", "server_latent_ratio", "experts_unpack_rate"),
    ],
    # No kernel was measured on these two, and their runs are nearly all decoding.
    device=["a10g.dram_efficiency", "rtx-5090.serving_load_speed"],
    # Kernel tables already put matmuls and attention near the datasheet's limits, which no ratio may take them past.
    pinned=[
        "*_matmul_ratio",
        "*_attention_ratio",
        "*_step_us",
        "*_gap_us",
        "*_broadcast_us",
        "*_context_us",
        "*_layer_us",
    ],
    most_rows=300,
    series_rows=48,
)
