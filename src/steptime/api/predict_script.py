"""Predict the user's own PyTorch code, by running it on tensors that have no data."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

from steptime.dryrun.pricing import DryRun, price
from steptime.dryrun.process import RunLimits, UserCode, dry_run, script_code
from steptime.dryrun.recording import Recording, Target
from steptime.prediction.profile import load_profile
from steptime.spec.case import Custom, Train
from steptime.spec.device import device_of
from steptime.spec.errors import SteptimeError, either
from steptime.spec.fields import expand, parse_case
from steptime.spec.paths import PathLike
from steptime.spec.result import Results

#: The fields that the code cannot give. It sets all the others itself.
SCRIPT_FIELDS = ("device", "memory_gb", "host", "gpus", "price", "tokens", "name")
_MAX_STEPS = 1000


def predict_script(
    path: PathLike,
    args: Sequence[str] = (),
    *,
    steps: int = 2,
    timeout_s: float = 600,
    show_output: bool = False,
    profile: PathLike | None = None,
    **fields: object,
) -> list[DryRun]:
    """**Runs** the script with `args`, for one optimizer step and `steps` more. One answer for each `device`."""
    script = Path(path).expanduser()
    if not script.is_file():
        raise SteptimeError(f"there is no script {script}; check its path")
    if script.suffix == ".ipynb":
        raise SteptimeError(f"{script} is a notebook; call steptime.predict_step in it, or export it as a .py file")
    limits = RunLimits(steps=steps, timeout_s=timeout_s, show_output=show_output)
    return cast("list[DryRun]", Results(_predict(script_code(script, args), limits, profile, fields)))


def predict_step(
    fn: Callable[[], object],
    device: str,
    *,
    steps: int = 2,
    timeout_s: float = 600,
    show_output: bool = False,
    profile: PathLike | None = None,
    **fields: object,
) -> DryRun:
    """Predict `fn`, which takes a training step. It runs in a child process, so your objects stay as they are."""
    if not callable(fn):
        raise SteptimeError("predict_step takes the function that runs a step, not its result; leave out the ()")
    if len(expand(kind="train", model="any", device=device, **fields)) > 1:
        raise SteptimeError("predict_step gives one answer; call it once for each device")
    code = UserCode(getattr(fn, "__name__", "the step"), fn, repeat=True)
    limits = RunLimits(steps=steps, timeout_s=timeout_s, show_output=show_output)
    return _predict(code, limits, profile, {"device": device} | fields)[0]


def _predict(code: UserCode, limits: RunLimits, profile: PathLike | None, fields: dict[str, object]) -> list[DryRun]:
    if unknown := [name for name in fields if name not in SCRIPT_FIELDS]:
        raise SteptimeError(f"the code itself sets {unknown[0]}; a dry run takes only {either(SCRIPT_FIELDS)}")
    if not 1 <= limits.steps <= _MAX_STEPS:
        raise SteptimeError(f"steps must lie between 1 and {_MAX_STEPS}, not {limits.steps}")
    if not limits.timeout_s > 0:
        raise SteptimeError(f"the timeout must be above 0 seconds, not {limits.timeout_s:g}")
    cases = [case for case in expand(kind="train", model=[code.name], **fields) if isinstance(case, Train)]
    devices, constants = [device_of(case) for case in cases], load_profile(profile)
    recorded: list[tuple[Target, int, Recording]] = []
    answers = []
    for case, device in zip(cases, devices, strict=True):
        target = Target.of(device)
        same = (found for made_for, gpus, found in recorded if gpus == case.gpus and found.serves(made_for, target))
        if (recording := next(same, None)) is None:
            recording = dry_run(code, target, limits._replace(gpus=case.gpus))
            recorded.append((target, case.gpus, recording))
        answer = price(recording, case, device, constants)
        # A training case would claim a batch, a method and other fields that the code never had.
        given = {name: value for name, value in answer.case.given().items() if name in Custom.model_fields}
        answers.append(replace(answer, case=parse_case({"name": code.name} | given | {"kind": "custom"})))
    return answers
