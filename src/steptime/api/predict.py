"""Predict time, memory and cost from a config alone."""

from collections.abc import Callable, Iterable
from itertools import tee
from typing import NamedTuple

from steptime.api.fallback import by_dry_run
from steptime.prediction import predictor
from steptime.prediction.explain import Explanation, explain_job
from steptime.prediction.job import prepare
from steptime.prediction.memory import verdict
from steptime.prediction.profile import Profile, load_profile
from steptime.prediction.remedies import Change, find_remedies
from steptime.spec.case import Case, Custom
from steptime.spec.errors import SteptimeError
from steptime.spec.paths import PathLike
from steptime.spec.result import Result, Results


class Remedy(NamedTuple):
    """Fields to change so that a case fits, and the prediction with them changed."""

    changes: Change
    result: Result


def predict(case: Case, profile: PathLike | None = None) -> Result:
    """Predict one case. One that does not fit is still answered; bad input raises `SteptimeError`."""
    constants = load_profile(profile)
    return by_dry_run(case, constants) or predictor.predict_jobs([prepare(case)], constants)[0]


def predict_cases(cases: Iterable[Case], profile: PathLike | None = None) -> Results:
    """Predict many cases at once, in order. A bad one gets the status error and a message."""
    constants = load_profile(profile)
    results = predictor.predict_cases(cases, constants)
    return Results(_retried(result, constants) if result.status == "error" else result for result in results)


def _retried(refused: Result, profile: Profile) -> Result:
    try:
        return by_dry_run(refused.case, profile) or refused
    except SteptimeError as error:
        return Result(refused.case, "predicted", "error", message=str(error))


def predict_table(
    path: PathLike, profile: PathLike | None = None, on_note: Callable[[str], object] | None = None
) -> Results:
    """Predict each row of a table, in order. Its metric columns are never read, and its other columns become tags."""
    from steptime.formats.cases import read_cases

    rows, ahead = tee(read_cases(path, on_note))
    answers = iter(predict_cases((row.case for row in ahead if row.case), profile))
    results = Results()
    for row in rows:
        if row.case is None:
            name = str(row.cells.get("name") or f"line {row.line}")
            results.append(Result(Custom(name=name), "predicted", "error", message=row.error or "", tags=row.cells))
            continue
        result = next(answers)
        result.tags |= {name: cell for name, cell in row.cells.items() if name not in row.case.__dict__}
        results.append(result)
    return results


def explain(case: Case, profile: PathLike | None = None) -> Explanation:
    """Where the predicted time and memory go, what bounds each part, and what was assumed."""
    constants = load_profile(profile)
    answer = by_dry_run(case, constants)
    return answer.explanation if answer else explain_job(prepare(case), constants)


def remedies(case: Case, profile: PathLike | None = None) -> list[Remedy]:
    """The smallest changes that make `case` fit, mildest first. Empty if it fits already, or if nothing helps."""
    if answer := by_dry_run(case, load_profile(profile)):
        return [] if answer.fits else _dry_run_remedies(case, profile)
    job = prepare(case)
    if verdict(job).fits:
        return []
    changes = find_remedies(job, _fits_with)
    results = predict_cases([case.replace(**change) for change in changes], profile)
    return [Remedy(*pair) for pair in zip(changes, results, strict=True)]


def _dry_run_remedies(case: Case, profile: PathLike | None) -> list[Remedy]:
    """Each trial takes seconds, so only the changes that save most are tried."""
    changes: list[Change] = [{"checkpointing": True}, {"checkpointing": True, "method": "lora"}]
    results = predict_cases([case.replace(**change) for change in changes], profile)
    return [Remedy(change, result) for change, result in zip(changes, results, strict=True) if result.fits][:1]


def _fits_with(case: Case, change: Change) -> bool:
    try:
        memory = verdict(prepare(case.replace(**change)))
    except SteptimeError:
        return False
    return memory.fits and not memory.narrow
