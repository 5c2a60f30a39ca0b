"""llama.cpp on personal machines."""

from steptime.calibration.suite import PublicSource, PublicSuite
from suites import cases

SUITE = PublicSuite(
    sources=[
        PublicSource("llama.cpp's benches", [cases("local/speed.csv", "ggml*")], typical=True),
        PublicSource(
            "strix-halo-testing", [cases("local/speed.csv", "lhl-*"), cases("local/memory.csv")], typical=True
        ),
        PublicSource("mac-llm-bench", [cases("local/speed.csv", "mac-llm-bench-*")], typical=True),
        PublicSource("llama.cpp's scoreboards", [cases("local/speed.csv", "scoreboard")], typical=True),
        PublicSource("gpt-oss guide", [cases("local/speed.csv", "gpt-oss-guide")], typical=True),
        # The only source with work on a CPU, so its RAM stands for every host's.
        PublicSource("ghost91", [cases("local/offload.csv")], typical=True),
    ],
    engine=["ggml_*"],
    most_rows=280,
)
