"""The runner of each training engine that steptime can measure."""

from collections.abc import Iterator
from importlib.util import find_spec

from steptime.measurement.trainers import loop, trl
from steptime.measurement.trainers.runner import COMMON_FIELDS, TrainRunner
from steptime.spec.case import Train
from steptime.spec.errors import either
from steptime.spec.result import cell_text

TRAINERS = {"transformers": loop.RUNNER, "trl": trl.RUNNER}


def needs_other_engine(case: Train) -> bool:
    """Whether a config file's case cannot run in its own tool here, while the plain loop could stand in."""
    if case.engine not in TRAINERS:
        return True
    runner = TRAINERS[case.engine]
    if runner is loop.RUNNER or not _runs(loop.RUNNER, "objective", case.objective):
        return False
    is_missing = runner.extra is not None and find_spec(runner.extra) is None
    asked = case.effective().items() & case.given().items()
    return is_missing or not all(_runs(runner, name, value) for name, value in asked)


def unsupported_settings(case: Train) -> Iterator[str]:
    """A refusal for each setting that the case's engine would otherwise ignore."""
    runner = TRAINERS[case.engine]
    for name, value in case.effective().items():
        if _runs(runner, name, value):
            continue
        fixes = [f"use {either(map(cell_text, runner.choices[name]))}" if name in runner.choices else "leave it out"]
        fixes += [f"use engine {engine}" for engine, other in TRAINERS.items() if _runs(other, name, value)]
        yield f"{name} {cell_text(value)} is not measured with engine {case.engine}; {', or '.join(fixes)}"


def _runs(runner: TrainRunner, name: str, value: object) -> bool:
    if name in runner.choices:
        return value in runner.choices[name]
    return name in COMMON_FIELDS or name in runner.fields or value == Train.model_fields[name].default
