"""Runs many cases, each in fresh processes, and stores every result as it finishes."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

from steptime.measurement.processes.messages import Request, Response
from steptime.measurement.provenance import Provenance
from steptime.measurement.support import check_supported, settle, uses_fsdp
from steptime.measurement.timer import DEFAULT_RULE, Rule
from steptime.prediction.profile import Profile
from steptime.spec.case import Case, Generate, Op, Train
from steptime.spec.errors import SteptimeError
from steptime.spec.result import Result
from steptime.store import Store
from steptime.sweep import forecast, resume
from steptime.sweep.executor import Executor


class Options(NamedTuple):
    rule: Rule = DEFAULT_RULE
    timeout_s: float | None = None
    real_weights: bool = False
    #: Also run the cases that clearly cannot fit.
    force: bool = False


@dataclass
class Slot:
    """One run of one case."""

    case: Case
    prediction: Result | None = None
    expected_s: float = 0.0
    #: Set once it has run, been refused or been skipped.
    result: Result | None = None


class Progress(NamedTuple):
    result: Result
    done: int
    total: int
    left_s: float


class Sweep:
    def __init__(self, executor: Executor, store: Store, options: Options) -> None:
        self._executor, self._store, self._options = executor, store, options
        self.hardware = executor.hardware
        self.provenance = Provenance()

    def plan(self, cases: Sequence[Case], profile: Profile, runs: int = 1) -> list[Slot]:
        """One round of all the cases after another, so that drift reaches every case alike."""
        slots = [self._admit(case) for case in cases]
        admitted = [slot for slot in slots if not slot.result]
        predictions = forecast.forecast([slot.case for slot in admitted], self.hardware, profile)
        for slot, prediction in zip(admitted, predictions, strict=True):
            slot.prediction = prediction
            if not self.skips(slot):
                slot.expected_s = forecast.expected_seconds(slot.case, prediction, self.hardware, self._options.rule)
        return [replace(slot) for _ in range(runs) for slot in slots]

    def _admit(self, case: Case) -> Slot:
        try:
            if not isinstance(case, Train | Generate | Op):
                raise SteptimeError(f"a {case.kind} case cannot be run; kind is train, generate or op")
            case = settle(case, self.hardware)
            if node_size := self._executor.node_size:
                case = _across_nodes(case, self.hardware.devices, node_size)
            elif (case.nodes or 1) > 1:
                raise SteptimeError(f"nodes is {case.nodes}, which needs steptime started by torchrun on each")
            elif case.node_count > 1:
                case = case.replace(nodes=1)
            check_supported(case, self.hardware)
        except SteptimeError as error:
            return Slot(case, result=Result(case, "measured", "error", message=str(error)))
        return Slot(case)

    def skips(self, slot: Slot) -> bool:
        return not self._options.force and forecast.clearly_too_large(slot.prediction, self.hardware)

    def resume(self, slots: Sequence[Slot]) -> int:
        """Continue the latest run that holds any of these cases, and count the results taken from it."""
        commit = self.provenance.commit
        weights = "real" if self._options.real_weights else "random"
        stored = (
            result
            for result in self._store.results(commit=commit)
            if result.source == "measured" or (result.source == "predicted" and not self._options.force)
            if result.tags.get("weights", weights) == weights
        )
        waiting = [slot for slot in slots if not slot.result]
        run, results = resume.finished(stored, [slot.case for slot in waiting], commit, self.hardware.versions)
        self.provenance.run = run or self.provenance.run
        for slot, result in zip(waiting, results, strict=True):
            slot.result = result
        return sum(result is not None for result in results)

    def run(self, slots: Sequence[Slot], report: Callable[[Progress], object]) -> None:
        """Give every slot its result."""
        waiting = [slot for slot in slots if not slot.result]
        start, done = time.monotonic(), len(slots) - len(waiting)
        planned_s, behind_s = sum(slot.expected_s for slot in waiting), 0.0
        for slot, result in self._results(waiting):
            slot.result = self.keep(result)
            done, behind_s = done + 1, behind_s + slot.expected_s
            # The pace so far corrects the estimate, for a slow machine and for a cluster's many devices alike.
            pace = (time.monotonic() - start) / behind_s if behind_s else 1
            report(Progress(result, done, len(slots), max(0.0, planned_s - behind_s) * pace))

    def _results(self, slots: Sequence[Slot]) -> Iterator[tuple[Slot, Result]]:
        for slot in filter(self.skips, slots):
            assert slot.prediction
            yield slot, replace(slot.prediction, tags={})
        runnable = [slot for slot in slots if not self.skips(slot)]
        with closing(self._executor.run([self._request(slot, self._options) for slot in runnable])) as replies:
            for position, reply in replies:
                yield runnable[position], _result(runnable[position], reply)

    def try_one(self, slot: Slot, options: Options) -> Result:
        """Measure one slot under options of its own, and store nothing."""
        ((_, reply),) = self._executor.run([self._request(slot, options)])
        return _result(slot, reply)

    def keep(self, result: Result) -> Result:
        """Record where `result` came from, and store it."""
        result.versions = dict(self.hardware.versions)
        self._store.add([self.provenance.stamp(result)])
        return result

    @staticmethod
    def _request(slot: Slot, options: Options) -> Request:
        case = slot.case
        return Request(
            "steptime.measurement.runner:measure_case",
            (case, options.rule, options.real_weights),
            ranks=1 if isinstance(case, Generate) and case.reads_gguf else case.gpus,
            grouped=isinstance(case, Train) and uses_fsdp(case),
            timeout_s=options.timeout_s,
        )


def _across_nodes(case: Train | Generate | Op, world_size: int, node_size: int) -> Train | Generate | Op:
    """Under torchrun, training takes every rank by default. A smaller case takes the first ranks."""
    if isinstance(case, Train):
        case = case.with_defaults(gpus=world_size)
    nodes = -(-case.gpus // node_size)
    if case.nodes not in (None, nodes):
        raise SteptimeError(f"nodes is {case.nodes}, but {case.gpus} of torchrun's ranks span {nodes}; leave it out")
    return case.replace(nodes=nodes)


def _result(slot: Slot, reply: Response) -> Result:
    if reply.status != "ok":
        fits = False if reply.status == "oom" else None
        return Result(slot.case, "measured", reply.status, fits=fits, message=reply.value)
    result: Result = reply.value
    forecast.add_derived(result, slot.prediction)
    return result
