"""llama.cpp on personal machines."""

from collections.abc import Iterator
from pathlib import Path

from steptime.calibration.suite import PublicRun, PublicSource, PublicSuite, PublicTable
from steptime.formats.read import read_results
from suites import cases


def _later_rocm_runs(folder: Path) -> Iterator[PublicRun]:
    """The only runs on ROCm that tell today's build from those of mid 2025."""
    path = folder / "formats" / "llama-bench" / "llama32-1b.default-hip.jsonl"
    for result in read_results(path, {"host": "lhl-hip"}).results:
        metric = "ttft_ms" if result.ttft_ms else "tokens_per_s"
        yield PublicRun("generate", result.case, {metric: result.metrics[metric]})


# The batched runs' prompts repeat the plain ones 18 times over, and would let two machines outweigh all the others.
_BENCHES = [cases("local/speed.csv", "ggml"), cases("local/speed.csv", "ggml-batched", doubtful=("ttft_ms",))]
_STRIX_HALO = [cases("local/speed.csv", "lhl-*"), PublicTable(_later_rocm_runs), cases("local/memory.csv")]

SUITE = PublicSuite(
    sources=[
        PublicSource("llama.cpp's benches", _BENCHES, typical=True),
        PublicSource("strix-halo-testing", _STRIX_HALO, typical=True),
        PublicSource("mac-llm-bench", [cases("local/speed.csv", "mac-llm-bench-*")], typical=True),
        PublicSource("llama.cpp's scoreboards", [cases("local/speed.csv", "scoreboard")], typical=True),
        PublicSource("gpt-oss guide", [cases("local/speed.csv", "gpt-oss-guide")], typical=True),
        # The only source with work on a CPU, so its RAM stands for every host's.
        PublicSource("ghost91", [cases("local/offload.csv")], typical=True),
    ],
    engine=["ggml_*"],
    # No source tells these apart. None decodes a long context without flash attention on CUDA or Metal, holds a K-quant
    # wholly on a CUDA GPU, or runs on a CPU alone.
    pinned=[
        "ggml_cuda_eager_cache_ratio",
        "ggml_metal_eager_cache_ratio",
        "ggml_cuda_nested_matmul_ratio",
        "ggml_cpu_*_us",
        "ggml_cpu_stream_ratio",
    ],
    most_rows=430,
)
