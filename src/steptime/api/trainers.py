"""What the popular fine-tuning tools would need for a job that was described as a bare loop."""

from steptime.prediction import predictor
from steptime.prediction.profile import load_profile
from steptime.spec.case import Train
from steptime.spec.engines import TRAIN_ENGINES
from steptime.spec.paths import PathLike
from steptime.spec.result import Result

# These say what the job is. Each tool's own defaults for them would make it another job.
_THE_JOB = (
    *("method", "precision", "batch", "seq", "accumulation", "sharding", "epochs"),
    *("lora_rank", "lora_targets", "lora_dropout"),
)


def under_popular_tools(answered: Train, asked: Train, profile: PathLike | None) -> list[Result]:
    """`answered` is `asked` with its defaults. A tool that cannot run the job is left out."""
    job = {name: getattr(answered, name) for name in _THE_JOB} | {"engine_version": None}
    cases = [asked.replace(**job, engine=name) for name, entry in TRAIN_ENGINES.items() if entry.is_popular]
    return [result for result in predictor.predict_cases(cases, load_profile(profile)) if result.status != "error"]
