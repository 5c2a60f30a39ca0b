"""The Hugging Face Trainer's trainer_state.json, train_results.json and all_results.json."""

from collections.abc import Collection, Iterator
from functools import partial
from statistics import fmean

from steptime.formats.importing import Importing, imported
from steptime.formats.table import Row, Table
from steptime.spec.errors import SteptimeError
from steptime.spec.result import Result

NAME = "Hugging Face Trainer"

# The Trainer rounds its rates to three decimals (transformers.trainer_utils.speed_metrics).
_RATE_ROUNDING = 0.0005


def recognises(columns: Collection[str]) -> bool:
    return "log_history" in columns or ("train_runtime" in columns and "train_steps_per_second" in columns)


def read(table: Table, importing: Importing) -> Iterator[Result]:
    importing.note("step_ms is the whole run's mean, with its warm-up, evaluation and saving")
    return importing.each(table, partial(_result, importing))


def _result(importing: Importing, state: Row) -> Result:
    log = state.objects("log_history")
    totals = next((entry for entry in (state, *reversed(log)) if "train_steps_per_second" in entry.cells), None)
    if totals is None:
        raise SteptimeError("the run has no train_runtime; give the file that the Trainer saves at its end")
    totals.require("train_runtime")
    runtime_s, rate = totals.number("train_runtime", "s") or 0.0, totals.number("train_steps_per_second") or 0.0
    if not (0 < runtime_s < 1e12 and 0 < rate < 1e12):
        raise SteptimeError(f"{rate:g} steps a second over {runtime_s:g} s is impossible, or too slow to tell")
    last_step = state.whole("global_step")
    ran_every_step = last_step is not None and abs(last_step - rate * runtime_s) <= _RATE_ROUNDING * runtime_s + 0.01
    if ran_every_step and _resumed_unawares(log, totals):
        raise SteptimeError("the run looks resumed, and this Trainer divided all its steps by the last session's time")
    steps = last_step if ran_every_step and last_step else max(round(rate * runtime_s), 1)
    samples_per_step = (totals.number("train_samples_per_second") or 0.0) * runtime_s / steps
    # After a resume the count of tokens covers every session, and the time only the last.
    tokens = state.whole("num_input_tokens_seen") if ran_every_step else None
    step_ms = 1000 * runtime_s / steps
    metrics = {"step_ms": step_ms, "step_ms_mean": step_ms, "tokens_per_s": tokens / runtime_s if tokens else None}
    needs, assumed = _set_up(importing, state.whole("train_batch_size"), samples_per_step)
    case = importing.case_or_custom("train", "trainer", needs, {}, assumed)
    return imported(case, metrics, {"steps": steps, "train_runtime_s": runtime_s})


def _set_up(
    importing: Importing, batch: int | None, samples_per_step: float
) -> tuple[list[str], dict[str, int | None]]:
    """The fields that a training case needs, and those that follow from the samples in a step."""
    needs, assumed = ["model", "device", "method", "batch", "seq"], {"batch": batch}
    batch, gpus = importing.defaults.get("batch", batch), importing.defaults.get("gpus", 1)
    if not batch or not 0 < samples_per_step < 1e12 or gpus < 1:
        return needs, assumed
    assumed["accumulation"] = max(round(samples_per_step / (batch * gpus)), 1)
    # More samples than a batch means several GPUs, accumulation or both, and the file does not say which.
    if assumed["accumulation"] not in (1, importing.defaults.get("accumulation")):
        needs.append("gpus")
    return needs, assumed


def _resumed_unawares(log: list[Row], totals: Row) -> bool:
    """Older Trainers also divide the last session's loss by every step, which leaves it under the logged mean."""
    losses = [loss for entry in log if (loss := entry.number("loss")) is not None and abs(loss) < 1e12]
    mean_loss = totals.number("train_loss")
    return len(losses) >= 5 and mean_loss is not None and 0 <= mean_loss < 0.75 * fmean(losses)
