"""llama.cpp on personal machines."""

from steptime.calibration.suite import PublicSource, PublicSuite
from suites import cases

SUITE = PublicSuite(
    sources=[
        PublicSource("llama.cpp's benches", [cases("local/speed.csv", "ggml*")]),
        PublicSource("strix-halo-testing", [cases("local/speed.csv", "lhl-*"), cases("local/memory.csv")]),
        PublicSource("mac-llm-bench", [cases("local/speed.csv", "mac-llm-bench-*")]),
        PublicSource("llama.cpp's scoreboards", [cases("local/speed.csv", "scoreboard")]),
        PublicSource("gpt-oss guide", [cases("local/speed.csv", "gpt-oss-guide")]),
        PublicSource("ghost91", [cases("local/offload.csv")]),
    ],
)
