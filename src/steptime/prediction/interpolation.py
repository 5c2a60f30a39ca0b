"""Times that were priced on a grid, read off between its nodes in plain Python, which is faster for one value."""

from bisect import bisect_right
from collections.abc import Sequence


def doublings(first: int, last: float, *, factor: int = 2) -> list[int]:
    """`first` and its multiples by `factor`, at least two, up to one that reaches `last`."""
    nodes = [first, first * factor]
    while nodes[-1] < last:
        nodes.append(nodes[-1] * factor)
    return nodes


def locate(nodes: Sequence[int], value: float) -> tuple[int, float]:
    """The node that starts `value`'s segment, and how far along that it lies. The end segments go on for ever."""
    at = bisect_right(nodes, value, 1, len(nodes) - 1) - 1
    return at, (value - nodes[at]) / (nodes[at + 1] - nodes[at])


class Curve(dict[int, float]):
    """`curve[size]`. A simulation asks for few sizes many times, so each is worked out once."""

    def __init__(self, nodes: Sequence[int], values: Sequence[float]) -> None:
        self._nodes, self._values = nodes, values

    def __missing__(self, size: int) -> float:
        at, share = locate(self._nodes, size)
        value = self[size] = self._values[at] + share * (self._values[at + 1] - self._values[at])
        return value


class Surface:
    """Bilinear, so it is exact for a cost that is the product of its two sizes. `values` goes row by row."""

    def __init__(self, rows: Sequence[int], columns: Sequence[int], values: Sequence[float]) -> None:
        self.columns = columns
        self._curves = [Curve(rows, values[at :: len(columns)]) for at in range(len(columns))]

    def at(self, row: int, column: float) -> float:
        at, share = locate(self.columns, column)
        low = self._curves[at][row]
        return low + share * (self._curves[at + 1][row] - low)
