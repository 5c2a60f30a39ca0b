"""Every constant that a profile can hold, gathered from the modules that use them."""

from steptime.prediction import engines, host
from steptime.prediction.cost import table
from steptime.spec.constant import Constant, Constants

__all__ = ["DECLARED", "RETIRED", "Constant", "Constants"]

DECLARED: dict[str, Constant] = {
    constant.name: constant for constant in (*table.CONSTANTS, *host.CONSTANTS, *engines.CONSTANTS)
}
#: Constants that an earlier release wrote and this one no longer reads. Listing them keeps old profiles opening.
RETIRED: frozenset[str] = frozenset()
