"""A constant that a profile fits. Each is declared beside the formula that uses it."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

#: A value for every declared constant, for one device in one host.
Constants = Mapping[str, float]


class Constant(NamedTuple):
    name: str
    unit: str
    #: The generic value, which a fresh fit starts from.
    prior: float
    #: Standard deviation of the logarithm, over the devices or hosts that one may meet.
    spread: float
    #: What it describes: the chip, a piece of software wherever it runs, or one machine and its set-up.
    scope: Literal["device", "engine", "host"]
    meaning: str
    #: A physical ceiling, such as 1 for a share of the datasheet rate.
    maximum: float = float("inf")
    #: An oddity of a few hosts. It is 0 unless a host's own rows show it, and `prior` is only where their fit starts.
    quirk: bool = False

    @property
    def default(self) -> float:
        """The value where nothing was fitted."""
        return 0 if self.quirk else self.prior

    @property
    def is_rate(self) -> bool:
        """A larger value means less time."""
        return self.unit in ("GB/s", "of peak", "speedup", "exponent")

    @property
    def is_host_time(self) -> bool:
        return self.scope != "device" and self.unit.startswith("us")
