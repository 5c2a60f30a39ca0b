"""Fits a profile to measurements."""

from collections.abc import Callable

from steptime.api.sources import Sources, gather
from steptime.calibration.fit import Calibration, fit_profile
from steptime.prediction.fit_record import Fit
from steptime.prediction.profile import load_profile, own_profile_path
from steptime.prediction.profile_file import check_target, write_fit
from steptime.spec.errors import SteptimeError
from steptime.spec.paths import PathLike, user_path

DEFAULT_BUDGET_S = 180.0


def calibrate(
    sources: Sources | None = None,
    *,
    output: PathLike | None = None,
    fresh: bool = False,
    device: str | None = None,
    host: str | None = None,
    budget_s: float | None = None,
    store: PathLike | None = None,
    on_note: Callable[[str], None] | None = None,
) -> Calibration:
    """Fit a profile to `sources`, or with none to measurements of this machine that take about `budget_s`.

    The profile is written to `output`. Without one it joins the user's own, which later predictions use by default.
    `fresh` starts from datasheets and generic priors in place of the shipped fit. `device` and `host` fill in for
    files that lack them.
    """
    target = own_profile_path() if output is None else user_path(output)
    # Before minutes of measuring, find out that the result can be kept.
    earlier = load_profile().own if output is None else Fit()
    check_target(target)
    if sources is None:
        if device or host:
            raise SteptimeError("--device and --host describe the rows of --from; remove them to measure this machine")
        from steptime.api.measure_local import measure_local

        results = measure_local(DEFAULT_BUDGET_S if budget_s is None else budget_s, store, on_note or (lambda _: None))
    elif budget_s is not None:
        raise SteptimeError("--budget limits the measuring of this machine, which --from replaces; remove one of them")
    else:
        results = gather(sources, {"device": device, "host": host}, on_note)
    calibration = fit_profile(results, fresh=fresh)
    # The user's default profile is never fresh: that would take the shipped constants from every other device.
    write_fit(calibration.profile.own.over(earlier) if output is None else calibration.profile.own, target)
    return calibration
