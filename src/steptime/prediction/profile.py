"""Profiles: which value each constant takes for a device in a host."""

from collections.abc import Iterable
from functools import cache, cached_property, lru_cache
from math import exp, fsum, log
from pathlib import Path

from steptime.prediction.constants import DECLARED, Constants
from steptime.prediction.evidence import UNNAMED_HOST, BlindErrors, Evidence
from steptime.prediction.fit_record import DeviceFit, Fit, Values
from steptime.prediction.layers import Layers, read_host, read_part, shipped_layers
from steptime.prediction.profile_file import read_fit, write_fit
from steptime.spec.device import Device
from steptime.spec.network import line_gbit, reached_gbps
from steptime.spec.paths import PathLike, home, user_path


class Profile:
    """A user's own fit, laid over `layers` unless it is fresh. The layers are the shipped ones by default."""

    def __init__(self, own: Fit | None = None, layers: Layers | None = None) -> None:
        self.own = own or Fit()
        self.layers = () if self.own.fresh else shipped_layers() if layers is None else layers
        self._constants: dict[tuple[str, str, str, float, str | None], Constants] = {}

    def save(self, path: PathLike) -> None:
        """Write the user's own part, for `--profile`."""
        write_fit(self.own, Path(path))

    @cached_property
    def fit(self) -> Fit:
        """Everything in the profile. Predicting reads only the parts that it needs."""
        return self.own.over(read_part(self.layers, "[")) if self.layers else self.own

    @cached_property
    def devices(self) -> dict[str, DeviceFit]:
        """The measured devices, without the shipped hosts."""
        return self.own.over(read_part(self.layers, "[device.")).devices

    @cached_property
    def engine_values(self) -> Values:
        return read_part(self.layers, "[engine]").engine | self.own.engine

    def evidence(self, **keys: str) -> list[Evidence]:
        """The evidence whose `workload`, `host` or other keys have the given values."""
        own = tuple(item for item in self.own.evidence if _has(item, keys))
        return list(Fit(evidence=own).over(read_part(self.layers, "[[evidence]]", **keys)).evidence)

    def blind_errors(self, **keys: str) -> list[BlindErrors]:
        own = [item for item in self.own.blind if _has(item, keys)]
        return [*own, *read_part(self.layers, "[[blind]]", **keys).blind]

    def constants(self, device: Device, host: str | None) -> Constants:
        """A value for every constant: fitted here, else borrowed, else the prior."""
        key = (device.name, device.generation, device.type, line_gbit(device), host)
        if key not in self._constants:
            defaults = {name: constant.default for name, constant in DECLARED.items()}
            defaults["network_gbps"] = reached_gbps(device)
            fitted = self._device_values(device) | self.engine_values | self.host_values(device, host)
            self._constants[key] = defaults | fitted
        return self._constants[key]

    def host_for(self, device: Device, host: str | None) -> str:
        """A case that names no host means the user's own, if they calibrated this device in exactly one."""
        own = self._own_hosts(device)
        return host or (next(iter(own)) if len(own) == 1 else UNNAMED_HOST)

    def host_values(self, device: Device, host: str | None) -> Values:
        """The constants that were measured in the host, with this device or else with others of its type."""
        measured = self.measured_in(self.host_for(device, host))
        peers = {name: values for name, values in measured.items() if self.devices[name].type == device.type}
        if not peers and not host:
            return _median(list(self._own_hosts(device).values()), self.engine_values)
        return _mean(peers.values()) | peers.get(device.name, {})

    def measured_in(self, host: str) -> dict[str, Values]:
        """A host's constants with each device that was measured in it."""
        measured = read_host(self.layers, host)
        for name, fit in self.own.devices.items():
            if host in fit.hosts:
                measured[name] = measured.get(name, {}) | fit.hosts[host]
        return measured

    def _own_hosts(self, device: Device) -> dict[str, Values]:
        return self.own.devices[device.name].hosts if device.name in self.own.devices else {}

    def _device_values(self, device: Device) -> Values:
        generations: dict[str, list[Values]] = {}
        for fit in self.devices.values():
            # One CPU says nothing about another.
            if fit.type == device.type == "gpu":
                generations.setdefault(fit.generation, []).append(fit.constants)
        means = {generation: _mean(members) for generation, members in generations.items()}
        # The prior counts as one more generation, so that a single odd one is not taken at its word.
        priors = {name: DECLARED[name].prior for values in means.values() for name in values}
        own = self.devices[device.name].constants if device.name in self.devices else {}
        return _mean([priors, *means.values()]) | means.get(device.generation, {}) | own


def load_profile(path: PathLike | None = None) -> Profile:
    """The profile at `path`, or else this machine's own calibration if it has one, over the shipped constants."""
    file = user_path(path) if path is not None else own_profile_path()
    try:
        status = file.stat()
    except OSError:
        return _default() if path is None else Profile(read_fit(file))
    return _load(file, (status.st_ino, status.st_mtime_ns, status.st_size))


def own_profile_path() -> Path:
    return home() / "profile.toml"


@lru_cache(maxsize=8)
def _load(path: Path, _edition: tuple[int, ...]) -> Profile:
    return Profile(read_fit(path))


@cache
def _default() -> Profile:
    return Profile()


def _has(record: object, keys: dict[str, str]) -> bool:
    return all(getattr(record, name) == value for name, value in keys.items())


def _mean(members: Iterable[Values]) -> Values:
    """The geometric mean of each constant, over the members that have it."""
    logs: dict[str, list[float]] = {}
    for values in members:
        for name, value in values.items():
            logs.setdefault(name, []).append(log(value))
    return {name: exp(fsum(items) / len(items)) for name, items in logs.items()}


def _median(hosts: list[Values], engine_values: Values) -> Values:
    """The median of each constant, with its default breaking a tie, so that one slow host does not set it."""
    medians = {}
    for name in {name for values in hosts for name in values}:
        default = engine_values.get(name, DECLARED[name].default)
        votes = [values.get(name, default) for values in hosts]
        if len(votes) % 2 == 0:
            votes.append(default)
        if (middle := sorted(votes)[len(votes) // 2]) != default:
            medians[name] = middle
    return medians
