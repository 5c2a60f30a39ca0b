"""How many of transformers' decoder-only causal-LM types get an answer, at their default sizes.

python benchmarks/dry_run/model_types.py [TYPE ...]
"""

import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import transformers
from transformers.models.auto import modeling_auto as auto

import steptime


def decoder_only_types() -> list[str]:
    """Left out: encoders and encoder-decoders that can also wear a causal head."""
    others = {*auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, *auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES}
    others |= {*auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES}
    return [name for name in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if name not in others]


def route(model_type: str, folder: Path) -> tuple[str, str]:
    try:
        text = transformers.AutoConfig.for_model(model_type).to_json_string(use_diff=False)
    except Exception as error:
        return "none", f"transformers cannot make its default config: {error}"
    path = folder / f"{model_type}.json"
    path.write_text(text, encoding="utf-8")
    (result,) = steptime.predict_cases([steptime.Train(model=str(path), device="h100-sxm", seq=128)])
    if result.status == "error":
        return "none", result.message.replace(str(path), model_type)
    return str(result.tags.get("route", "graph")), f"{result.params / 1e9:.2f}B, {result.step_ms:,.0f} ms"


def main() -> None:
    transformers.logging.set_verbosity_error()
    routes: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for model_type in sys.argv[1:] or decoder_only_types():
            start = time.perf_counter()
            found, detail = route(model_type, Path(folder))
            routes[found] += 1
            print(f"{model_type:28} {found:8} {time.perf_counter() - start:5.1f} s  {detail[:200]}", flush=True)
    answered = routes.total() - routes["none"]
    print(f"{answered} of {routes.total()} ({answered / routes.total():.0%}): {dict(routes)}")


if __name__ == "__main__":
    main()
