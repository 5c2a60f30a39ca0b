"""The outcome of one calibration: the constants that rows identified, and the evidence behind them."""

from dataclasses import dataclass, field, replace

from steptime.prediction.evidence import BlindErrors, Evidence

Values = dict[str, float]


@dataclass(frozen=True)
class DeviceFit:
    generation: str
    type: str = "gpu"
    constants: Values = field(default_factory=dict)
    #: The constants of each host in which the device was measured, with its own values of engine constants.
    hosts: dict[str, Values] = field(default_factory=dict)


@dataclass(frozen=True)
class Fit:
    devices: dict[str, DeviceFit] = field(default_factory=dict)
    evidence: tuple[Evidence, ...] = ()
    #: Made from priors alone, and so used without the shipped constants.
    fresh: bool = False
    #: The constants that describe software, on every device and in every host that has no value of its own.
    engine: Values = field(default_factory=dict)
    blind: tuple[BlindErrors, ...] = ()

    def over(self, older: "Fit") -> "Fit":
        """This fit, with whatever it lacks taken from `older`."""
        devices = dict(older.devices)
        for name, new in self.devices.items():
            old = devices.get(name, new)
            hosts = old.hosts | {host: old.hosts.get(host, {}) | values for host, values in new.hosts.items()}
            devices[name] = replace(new, constants=old.constants | new.constants, hosts=hosts)
        covered = {_series(item) for item in self.evidence}
        kept = (item for item in older.evidence if _series(item) not in covered)
        return Fit(
            devices, (*self.evidence, *kept), engine=older.engine | self.engine, blind=(*self.blind, *older.blind)
        )


def _series(item: Evidence) -> tuple[str, ...]:
    return item.workload, item.engine, item.device, item.host
