"""The models that a machine can run with llama.cpp."""

import re
from collections.abc import Iterator
from math import inf

from steptime.planning.local import best_setup
from steptime.prediction.profile import load_profile
from steptime.spec.case import Generate
from steptime.spec.engines import GGUF_ENGINE
from steptime.spec.errors import SteptimeError
from steptime.spec.models.catalogue import catalogue_names, has_name
from steptime.spec.models.load import load_architecture
from steptime.spec.paths import PathLike
from steptime.spec.result import Results

_CHECKPOINT_FORMAT = re.compile(r"-(fp8|nvfp4|mxfp4|awq|gptq|int4|int8)$")


def runnable_models(device: str, *names: str, profile: PathLike | None = None, **fields: object) -> Results:
    """For each model that fits, the largest first, what `plan` would choose for llama.cpp.

    `names` are by default the catalogue's, and `fields` those of `Generate`, such as `max_len` or `ram_gb`. The tags
    hold `longest_context` and `full_context_tokens_per_s`.
    """
    given = {name: value for name, value in fields.items() if value is not None}
    if given.get("engine", GGUF_ENGINE) != GGUF_ENGINE:
        raise SteptimeError(f"this lists what {GGUF_ENGINE} runs; for another engine, use `steptime plan generate`")
    start = Generate(model="any", engine=GGUF_ENGINE).replace(**given | {"device": device})
    loaded = load_profile(profile)
    found = (best_setup(start.replace(model=name), loaded) for name in names or _candidates(start))
    return Results(sorted(filter(None, found), key=lambda result: -result.metrics["params"]))


def _candidates(start: Generate) -> Iterator[str]:
    """Leaves out a model's other checkpoints, which make the same GGUF files, and models that `start` cannot suit."""
    needs_experts = start.cpu_experts or start.quantization == "mxfp4"
    for name in catalogue_names():
        stem = _CHECKPOINT_FORMAT.sub("", name)
        if stem != name and has_name(stem):
            continue
        model = load_architecture(name)
        if start.longest_request <= (model.context or inf) and (model.has_experts or not needs_experts):
            yield name
