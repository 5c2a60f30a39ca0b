"""Say why a training run is slow, and what to change."""

import os
from collections.abc import Iterable
from math import isfinite
from pathlib import Path

from steptime.api.from_config import read_config
from steptime.api.sources import read_file
from steptime.diagnosis.findings import Diagnosis
from steptime.diagnosis.runs import diagnose_run
from steptime.diagnosis.traces import diagnose_trace
from steptime.diagnosis.what_if import WhatIf
from steptime.formats.chrome_timeline import is_chrome_trace, read_timeline
from steptime.formats.source import read_bytes
from steptime.prediction.job import prepare
from steptime.prediction.profile import Profile, load_profile
from steptime.spec.case import Train
from steptime.spec.device import device_of
from steptime.spec.errors import SteptimeError
from steptime.spec.fields import expand
from steptime.spec.paths import PathLike, user_path
from steptime.spec.result import Cell, Result
from steptime.spec.text import decode_text
from steptime.store import Store

_RESULT_SUFFIXES = (".db", ".sqlite", ".csv", ".tsv", ".jsonl", ".parquet", ".xlsx")


def diagnose(
    source: PathLike | Result | None = None,
    *,
    step_ms: float | None = None,
    from_config: PathLike | None = None,
    store: PathLike | None = None,
    profile: PathLike | None = None,
    **fields: object,
) -> Diagnosis:
    """Diagnose a stored run (by default the latest), a Chrome trace, or a training config with its `step_ms`.

    `fields` describe the training where `source` does not, and override it where it does.
    """
    constants = load_profile(profile)
    if step_ms is not None:
        if isinstance(source, Result) or (source and from_config):
            raise SteptimeError("--step-ms goes with one training config, or with --model and its fields")
        return _from_step_time(source or from_config, step_ms, fields, constants)
    if isinstance(source, Result):
        return _from_results([source], "the result", fields, constants)
    path = user_path(source) if source else None
    is_file = path is not None and os.path.isfile(path)  # noqa: PTH113 (pathlib raises for a name that is too long)
    text = decode_text(read_bytes(path), path) if path and is_file and path.suffix not in _RESULT_SUFFIXES else ""
    if path and is_chrome_trace(text):
        return _from_trace(text, path, from_config, fields, constants)
    if from_config or (text and '"step_ms"' not in text and '"log_history"' not in text):
        read_config(os.fspath(from_config or str(source)))
        raise SteptimeError("a config does not say how fast it ran; give the time of one step with --step-ms")
    if path and is_file:
        return _from_results(read_file(path)[0], str(path), fields, constants)
    return _from_store(Store(store), os.fspath(source) if source else None, fields, constants)


def _from_store(store: Store, run: str | None, fields: dict[str, object], profile: Profile) -> Diagnosis:
    results = list(store.results(run=run))
    if run and not results:
        raise SteptimeError(f"{run!r} is neither a file nor a stored run; `steptime export` lists the runs")
    return _from_results(results, f"the run {run}" if run else f"the store {store.path}", fields, profile)


def _from_results(results: Iterable[Result], place: str, fields: dict[str, object], profile: Profile) -> Diagnosis:
    timed = [result for result in results if result.source != "predicted" and (result.step_ms or 0) > 0]
    if not timed:
        raise SteptimeError(
            f"{place} holds no measured training step. Train with steptime.SteptimeCallback(), or give a trace, or a"
            " config with --step-ms"
        )
    run = timed[-1]
    if fields:
        given = {name: [value] for name, value in run.case.given().items() if name != "kind"}
        case = _only_case(expand(kind="train", **given | fields))
        run = Result(case, run.source, metrics=run.metrics, run=run.run, tags=run.tags)
    name = run.case.name or Path(str(getattr(run.case, "model", "a run"))).name
    where = f" on {run.case.device}" if run.case.device else ""
    return diagnose_run(run, f"{name}{where}" + (f" (run {run.run})" if run.run else ""), profile)


def _from_step_time(config: PathLike | None, step_ms: float, fields: dict[str, object], profile: Profile) -> Diagnosis:
    if not (isfinite(step_ms) and step_ms > 0):
        raise SteptimeError(f"--step-ms must be a time above 0, not {step_ms:g}")
    if not (config or fields.get("model")):
        raise SteptimeError("--step-ms needs the training config that ran, or --model and its fields")
    case, tags, warnings = _training_case(config, fields)
    # Raised here, since with no prediction a bare step time says nothing.
    prepare(case)
    run = Result(case, "measured", metrics={"step_ms": step_ms}, warnings=warnings, tags=tags)
    return diagnose_run(run, f"{config or case.model} on {case.device}", profile)


def _from_trace(
    text: str, path: Path, config: PathLike | None, fields: dict[str, object], profile: Profile
) -> Diagnosis:
    trace = read_timeline(text, path)
    if not (config or fields.get("model")):
        if fields:
            raise SteptimeError(f"{next(iter(fields))} describes the training, and needs --model or --from-config too")
        return diagnose_trace(trace, str(path), None, "PyTorch")
    case, tags, _ = _training_case(config, {"device": trace.device_name and [trace.device_name]} | fields)
    return diagnose_trace(trace, str(path), WhatIf(case, device_of(case), profile), str(tags.get("tool", "PyTorch")))


def _training_case(path: PathLike | None, fields: dict[str, object]) -> tuple[Train, dict[str, Cell], tuple[str, ...]]:
    """The case, what the callback would have tagged it with, and what it leaves out."""
    if not path:
        return _only_case(expand(kind="train", **fields)), {}, ()
    config = read_config(os.fspath(path)).under(fields)
    case = _only_case(config.cases(**fields))
    tags: dict[str, Cell] = {"tool": config.tool}
    if config.pads_to_cap and (mean_seq := _only_case(expand(kind="train", **config.merged(**fields))).mean_seq):
        tags["padding_share"] = 0 if case.packing else 1 - mean_seq / case.seq
    left_out = (*config.unmodelled, *config.savings)
    return case, tags, (f"Not modelled: {', '.join(left_out)}.",) if left_out else ()


def _only_case(cases: Iterable[object]) -> Train:
    first, *more = cases
    if more:
        raise SteptimeError("a diagnosis is of one run; give each field one value")
    assert isinstance(first, Train)
    return first
