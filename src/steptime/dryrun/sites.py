"""Says which module and which source line an operator's call belongs to."""

import re
import sys
from functools import cache
from pathlib import Path
from types import FrameType
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module

from steptime.dryrun.recording import Site
from steptime.dryrun.storages import NOWHERE

_PLUMBING = (str(Path(torch.__file__).parent) + "/", str(Path(__file__).parent) + "/", "<frozen")
_next_node_number = torch._C._autograd._get_sequence_nr
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


@cache
def _short_name(file: str) -> str:
    """A library's file from its package on, a user's by its name, and nothing for the code that only passes calls."""
    if file.startswith(_PLUMBING) or file.endswith("/contextlib.py"):
        return ""
    _, found, inside = file.rpartition("-packages/")
    return inside if found else Path(file).name


def current_line() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if name := _short_name(frame.f_code.co_filename):
            return f"{name}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


class Sites:
    def __init__(self) -> None:
        #: The modules whose forward is running, the innermost last.
        self.stack: list[str] = []
        self.names: WeakKeyDictionary[Module, str] = WeakKeyDictionary()
        self._of_nodes: dict[int, Site] = {}
        self._next_node = _next_node_number()

    def learn(self, root: Module) -> None:
        """Name a model's modules. One that another module made for a single call goes by its maker's name."""
        for name, module in root.named_modules():
            own = _INDEX.sub("*", name) or type(root).__name__
            self.names[module] = self.names.get(module, self.stack[-1]) if self.stack else own

    def here(self, in_backward: bool) -> Site:
        if in_backward and not self.stack:
            node = torch._C._current_autograd_node()
            if node is not None and hasattr(node, "variable"):
                return Site("", "accumulating gradients")
            return self._of_nodes.get(node._sequence_nr(), NOWHERE) if node is not None else NOWHERE
        return Site(self.stack[-1] if self.stack else "", current_line())

    def remember(self, site: Site) -> None:
        """Autograd numbers a node just before its operator runs. Nodes made since, for views, get the same site."""
        first, self._next_node = self._next_node, _next_node_number()
        for number in range(first, self._next_node):
            self._of_nodes[number] = site
