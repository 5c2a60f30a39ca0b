"""Answers a training case by a dry run, where steptime lacks the model's family and transformers has it."""

from dataclasses import replace
from typing import TYPE_CHECKING

from steptime.prediction.profile import Profile
from steptime.spec.case import Case, Train
from steptime.spec.device import device_of
from steptime.spec.errors import SteptimeError
from steptime.spec.models.config import NotModelledError
from steptime.spec.models.load import load_architecture

if TYPE_CHECKING:
    from steptime.dryrun.pricing import DryRun


def by_dry_run(case: Case, profile: Profile) -> "DryRun | None":
    """None for a case that this is not for. Only the installed transformers' code runs, never a repository's."""
    if not isinstance(case, Train) or (config := _unmodelled_config(case.model)) is None:
        return None
    from steptime.dryrun import causal_lm
    from steptime.dryrun.pricing import price
    from steptime.dryrun.recording import Target

    device = device_of(case)
    if not causal_lm.can_dry_run(config):
        return None
    case = case.with_defaults(precision="fp32" if device.type == "cpu" else "bf16")
    answer = price(causal_lm.record_training(case, config, Target.of(device)), case, device, profile)
    route = (
        f"steptime has no model of this {config['model_type']}, so the answer comes from a dry run of the installed"
        " transformers' code for it, without optional kernel packages such as mamba-ssm."
    )
    return replace(answer, warnings=(route, *answer.warnings), tags={"route": "dry run"})


def _unmodelled_config(model: str) -> dict[str, object] | None:
    try:
        load_architecture(model)
    except NotModelledError as error:
        return dict(error.config)
    except SteptimeError:
        pass
    return None
