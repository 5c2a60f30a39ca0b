"""What a fit solves for, and how its devices and hosts share what they learn.

A slot is one value that a profile can hold: a constant of a device, of a host with a device, or of an engine. Its
logarithm is its starting value plus a sum of factors, each with a prior around zero: one of its own, and others that
it shares with its generation, with all devices, with the rest of its host, or with every host that runs its engine.
"""

from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np
from scipy import sparse

from steptime.calibration.rows import RowSeries, SeriesKey
from steptime.prediction.constants import DECLARED, Constants
from steptime.prediction.cost.common import Array
from steptime.prediction.cost.table import SLOWDOWN
from steptime.prediction.profile import Profile
from steptime.spec.device import Device

# A machine can be slower in every part at once. One factor for that lets a few rows say so.
_SLOW_MACHINE_SPREAD = 0.12
# Of its spread, how far a constant that was already fitted on this device is expected to move.
_REFIT_SHARE = 0.4
# Of an engine constant's spread, the parts that all hosts share and that each host adds.
_ENGINE_SHARE, _HOST_SHARE = 0.9, 0.4
_MIN_EFFECT = 2e-3


class Freedom(NamedTuple):
    """Which constants a fit may move. Names may hold wildcards, as in `gemm_*`."""

    #: On every device, or on one, as in `a10g.dram_efficiency`.
    device: Collection[str] = ("*",)
    #: Engine constants whose shared value is fitted. Of the others, a host can only get a value of its own.
    engine: Collection[str] = ()
    pinned: Collection[str] = ()
    #: Hosts that get no values of their own, so that their rows set the shared ones.
    typical_hosts: Collection[str] = ()
    #: Hosts that an earlier fit describes. They get values of their own only for the constants in `engine`.
    settled_hosts: Collection[str] = ()


class ConstantSlot(NamedTuple):
    #: None for the shared value of an engine constant.
    device: str | None
    #: None for that too, and for a constant of the device.
    host: str | None
    name: str


class Factor(NamedTuple):
    """Slots that name the same factor move together."""

    spread: float
    identity: tuple[object, ...]


class Unknowns:
    def __init__(self, series: Sequence[RowSeries], start: Profile, freedom: Freedom) -> None:
        self._starts = [_starting_constants(start, item.key, freedom) for item in series]
        starts: dict[ConstantSlot, float] = {}
        series_slots = []
        for item, constants in zip(series, self._starts, strict=True):
            slots = _influential_slots(item, constants, freedom)
            series_slots.append(slots)
            for slot in slots:
                if slot.device:
                    starts.setdefault(slot, constants[slot.name])
                if _is_shared(slot.name, freedom):
                    starts[ConstantSlot(None, None, slot.name)] = start.engine_values.get(
                        slot.name, DECLARED[slot.name].prior
                    )
        self.slots = list(starts)
        numbers = {slot: number for number, slot in enumerate(self.slots)}
        #: For each series, the constants that it depends on, and the numbers of their slots.
        self.names = [[slot.name for slot in slots] for slots in series_slots]
        self.columns = [np.array([numbers[slot] for slot in slots], dtype=np.intp) for slots in series_slots]
        self.start = np.log(list(starts.values()))
        self.spreads = np.array([DECLARED[slot.name].spread for slot in self.slots])
        self.ceilings = np.log([DECLARED[slot.name].maximum for slot in self.slots])
        devices = {item.key.device.name: item.key.device for item in series}
        #: [slot, factor]: the change in a slot's logarithm when a factor moves by one standard deviation.
        self.loadings = _loadings([list(_factors(slot, devices, start, freedom)) for slot in self.slots])

    def logs(self, factors: Array) -> Array:
        logs: Array = self.start + self.loadings @ factors
        return logs

    def constants(self, number: int, logs: Array) -> dict[str, float]:
        """The constants of the series with this number."""
        values = np.exp(logs[self.columns[number]]).tolist()
        return {**self._starts[number], **dict(zip(self.names[number], values, strict=True))}

    def freeze(self, frozen: Array) -> None:
        """Hold the slots that `frozen` marks at their starting values."""
        self.loadings = sparse.diags_array(np.where(frozen, 0.0, 1.0)) @ self.loadings


class _WatchedConstants(dict[str, float]):
    """Notes which constants are read."""

    def __init__(self, constants: Constants) -> None:
        super().__init__(constants)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> float:
        self.read.add(name)
        return super().__getitem__(name)


def _starting_constants(start: Profile, key: SeriesKey, freedom: Freedom) -> Constants:
    """A quirk is 0 in a host that has not shown it, and a fit in logarithms cannot start from there."""
    constants = start.constants(key.device, key.host)
    unshown = (name for name, value in constants.items() if not value and _free_slot(name, key, freedom))
    return {**constants, **{name: DECLARED[name].prior for name in unshown}}


def _influential_slots(series: RowSeries, constants: Constants, freedom: Freedom) -> list[ConstantSlot]:
    """The free slots that change some row's time when moved far, in either direction."""
    watched = _WatchedConstants(constants)
    usual = series.residuals(watched)

    def matters(name: str) -> bool:
        reach = np.exp(max(2.5 * DECLARED[name].spread, 0.7))
        trials = (series.residuals({**constants, name: constants[name] * factor}) for factor in (reach, 1 / reach))
        return any(np.abs(trial - usual).max() > _MIN_EFFECT for trial in trials)

    slots = (_free_slot(name, series.key, freedom) for name in sorted(watched.read))
    return [slot for slot in slots if slot and matters(slot.name)]


def _free_slot(name: str, key: SeriesKey, freedom: Freedom) -> ConstantSlot | None:
    if _matches(name, freedom.pinned):
        return None
    if DECLARED[name].scope == "device":
        is_free = _matches(name, freedom.device) or _matches(f"{key.device.name}.{name}", freedom.device)
        return ConstantSlot(key.device.name, None, name) if is_free else None
    if key.host in freedom.typical_hosts:
        return ConstantSlot(None, None, name) if _is_shared(name, freedom) else None
    if key.host in freedom.settled_hosts and not _is_shared(name, freedom):
        return None
    return ConstantSlot(key.device.name, key.host, name)


def _is_shared(name: str, freedom: Freedom) -> bool:
    return DECLARED[name].scope == "engine" and _matches(name, freedom.engine)


def _matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _loadings(factors_of_slots: list[list[Factor]]) -> sparse.csr_array:
    members: dict[Factor, list[int]] = {}
    for number, factors in enumerate(factors_of_slots):
        for factor in factors:
            members.setdefault(factor, []).append(number)
    # Factors that move the same slots cannot be told apart, so they become one.
    variances: dict[tuple[int, ...], float] = {}
    for factor, numbers in members.items():
        variances[tuple(numbers)] = variances.get(tuple(numbers), 0) + factor.spread**2
    weights = [variance**0.5 for numbers, variance in variances.items() for _ in numbers]
    rows = [number for numbers in variances for number in numbers]
    columns = [column for column, numbers in enumerate(variances) for _ in numbers]
    return sparse.csr_array((weights, (rows, columns)), shape=(len(factors_of_slots), len(variances)))


def _factors(slot: ConstantSlot, devices: dict[str, Device], start: Profile, freedom: Freedom) -> Iterator[Factor]:
    constant = DECLARED[slot.name]
    spread = constant.spread
    if _is_shared(slot.name, freedom):
        yield Factor(_ENGINE_SHARE * spread, ("engine", slot.name))
        spread *= _HOST_SHARE
    if slot.device is None:
        return
    device = devices[slot.device]
    if slot.host is not None:
        yield Factor(0.85 * spread, ("host", slot.name, slot.host, device.type))
        yield Factor(0.5 * spread, slot)
        if slot.name == SLOWDOWN or constant.is_host_time:
            yield Factor(_SLOW_MACHINE_SPREAD, ("slow host", slot.host, device.type))
            yield Factor(_SLOW_MACHINE_SPREAD / 3, ("slow machine", slot.host, device.name))
    elif device.name in start.devices and slot.name in start.devices[device.name].constants:
        yield Factor(_REFIT_SHARE * spread, slot)
    elif device.type != "gpu":
        yield Factor(spread, slot)
    else:
        yield Factor(0.6 * spread, ("all GPUs", slot.name))
        yield Factor(0.6 * spread, ("generation", slot.name, device.generation))
        yield Factor(0.5 * spread, slot)
