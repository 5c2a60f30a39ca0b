"""Every constant that a profile can hold, gathered from the modules that use them."""

from steptime.graph.engines import all_engines
from steptime.prediction import host
from steptime.prediction.cost import table
from steptime.spec.constant import Constant, Constants

__all__ = ["DECLARED", "RETIRED", "Constant", "Constants"]

_OF_ENGINES = [constant for engine in all_engines() for constant in engine.constants]
DECLARED: dict[str, Constant] = {
    constant.name: constant for constant in (*table.CONSTANTS, *host.CONSTANTS, *_OF_ENGINES)
}
#: Constants that an earlier release wrote and this one no longer reads. Listing them keeps old profiles opening.
RETIRED: frozenset[str] = frozenset()
