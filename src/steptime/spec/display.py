"""How answers show themselves at a Python prompt and in a notebook.

Python and Jupyter ask the object itself, so this is the one module that reaches up to `reporting`, and only when asked.
"""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from steptime.spec.errors import SteptimeError

if TYPE_CHECKING:
    from pandas import DataFrame


class Displayed:
    """A one-line repr, an HTML view and a DataFrame. A dataclass that inherits them must set `repr=False`."""

    __slots__ = ()

    def rows(self) -> Sequence[Mapping[str, object]]:
        """The flat records that CSV and JSON hold."""
        raise NotImplementedError

    def to_pandas(self) -> "DataFrame":
        """`rows()` as a DataFrame, with the columns of `--format csv`."""
        if find_spec("pandas") is None:
            raise SteptimeError("to_pandas needs pandas; run `pip install pandas`, or use rows() for a list of dicts")
        from pandas import DataFrame

        return DataFrame(self.rows())

    def __repr__(self) -> str:
        from steptime.reporting.notebook import one_line

        return f"<{type(self).__name__}: {one_line(self)}>"

    def _repr_html_(self) -> str:
        from steptime.reporting.notebook import html_view

        return html_view(self)
