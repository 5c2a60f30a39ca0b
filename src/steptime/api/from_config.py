"""From a training tool's config to cases, and back to what their results can be trusted for."""

from dataclasses import dataclass, replace
from pathlib import Path

from steptime.formats.configs.read import TrainingConfig, read_training_config
from steptime.spec.case import Case, Train
from steptime.spec.device import device_of
from steptime.spec.errors import SteptimeError
from steptime.spec.fields import expand
from steptime.spec.result import Result

# Savings are given the benefit of the doubt until a case needs this much more memory than the device has.
_SAVINGS_REACH = 1.3


@dataclass(frozen=True)
class Config(TrainingConfig):
    """A training config, read. `cases()` says what to predict, and `qualify()` what the prediction leaves open."""

    def merged(self, **fields: object) -> dict[str, object]:
        """The file's fields under those given, as `steptime.spec.fields.expand` takes them."""
        given = {name: value for name, value in fields.items() if value is not None}
        # A list of one keeps a comma in a path from starting a sweep.
        merged: dict[str, object] = {name: [value] for name, value in self.fields.items() if name not in given}
        if "tokens" in given:
            merged.pop("epochs", None)
        if "gpus" in given:
            merged.pop("nodes", None)
        if "model" not in merged | given:
            raise SteptimeError(f"{self.path} names no model; give MODEL too")
        return merged | given

    def cases(self, **fields: object) -> list[Train]:
        """One case for each combination of `fields`, which override the file."""
        cases = expand(**self.merged(**fields) | {"kind": "train"})
        return [self._sized(self._padded(case)) for case in cases if isinstance(case, Train)]

    def qualify(self, result: Result) -> Result:
        """`result` with a warning about what its case leaves out, and `fits` undecided where that could turn it."""
        predicted, savings = result.source == "predicted", self.savings
        if predicted and _assumes_upcast(result.case):
            savings += ("QLoRA without peft's upcast to fp32, which this tool can skip",)
        if result.status == "error" or not (self.unmodelled or savings):
            return result
        verb = "modelled" if predicted else "run"
        warnings = [f"Not {verb}: {', '.join(self.unmodelled)}."] if self.unmodelled else []
        if savings:
            warnings.append(f"Not {verb}, so time and memory err high: {'; '.join(savings)}.")
        result = replace(result, warnings=(*result.warnings, *warnings))
        if self.unmodelled:
            result = replace(result, tags=result.tags | {"unmodelled": "; ".join(self.unmodelled)})
        if predicted and (self.unmodelled or _misses_narrowly(result)):
            return replace(result, fits=None, status="ok", message="")
        return result

    def notes(self) -> list[str]:
        """How the file was read, for the user."""
        defaults = ", ".join(f"{name} {str(self.fields[name]).lower()}" for name in self.assumed)
        read = f"Read {self.path} as {self.tool}" + (f", whose defaults are {defaults}." if defaults else ".")
        return [read, *self.remarks]

    def _padded(self, case: Train) -> Train:
        """Padding is work like any other, so it counts as tokens."""
        if not self.pads_to_cap or case.packing or not case.mean_seq:
            return case
        return case.replace(mean_seq=None, tokens=case.tokens and round(case.tokens * case.seq / case.mean_seq))

    def _sized(self, case: Train) -> Train:
        if not self.max_steps or case.tokens or case.samples:
            return case
        length = case.seq if case.packing else case.mean_seq or case.seq
        return case.replace(
            tokens=round(self.max_steps * case.gpus * case.batch * case.accumulation * length), epochs=1
        )


def read_config(path: Path | str) -> Config:
    """Read an Axolotl, LLaMA-Factory, TRL or Trainer config, with the files that it points to."""
    return Config(**vars(read_training_config(path)))


def _assumes_upcast(case: Case) -> bool:
    return isinstance(case, Train) and case.method == "qlora" and case.precision in ("bf16", "fp16")


def _misses_narrowly(result: Result) -> bool:
    if result.fits is not False or result.reserved_memory_bytes is None:
        return False
    return result.reserved_memory_bytes < _SAVINGS_REACH * device_of(result.case).memory_bytes
