"""The runner of each generation engine that steptime can measure."""

from steptime.measurement.engines import llama_cpp, native, transformers
from steptime.measurement.engines.runner import GenerationRunner
from steptime.spec.case import Case, Generate

RUNNERS = {"transformers": transformers.RUNNER, "native": native.RUNNER, "llama.cpp": llama_cpp.RUNNER}
DEFAULT_ENGINE = "transformers"


def runner_of(case: Case) -> GenerationRunner | None:
    """None for other kinds of case, and for an engine that is only predicted."""
    return RUNNERS.get(case.engine) if isinstance(case, Generate) else None
