"""The names that a checkpoint gives its modules, and the patterns by which a quantiser picks them."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from steptime.spec.errors import SteptimeError

# The path from a checkpoint's root to its layers depends on the family, and on the release that saved it.
_ROOTS = ("model.", "model.language_model.", "language_model.model.", "backbone.", "")
_ROOT = re.compile(r"(?:(?:model|language_model|backbone|transformer)\.)+")
_IN_LAYER = re.compile(r"layers\.(\d+)(\*?|\.[^*]*\*?)")
# Any other pattern that could tell layers apart by their numbers.
_MAY_COUNT_LAYERS = re.compile(r"re:.*(\d|\\d(?![+*]))|\d|(\*|layers).*(\d|[?\[])")


class Containers(NamedTuple):
    """The modules of a layer that hold each kind of linear layer, in every spelling that checkpoints use."""

    attention: tuple[str, ...] = ("self_attn", "attn")
    recurrent: tuple[str, ...] = ("linear_attn", "mamba", "conv")
    mlp: tuple[str, ...] = ("mlp", "feed_forward")
    #: Holds `experts` and the shared expert.
    moe: tuple[str, ...] = ("mlp", "block_sparse_moe", "feed_forward", "ffn", "moe")
    #: Where the shared expert stands beside `moe` and not inside it.
    shared: tuple[str, ...] = ()


_MIXER = ("mixer",)
_CONTAINERS = {
    "gemma4_text": Containers(moe=("moe", ""), shared=("mlp",)),
    "granitemoehybrid": Containers(mlp=("shared_mlp",), shared=("shared_mlp",)),
    "kimi_linear": Containers(recurrent=("self_attn",)),
    "kimi_k3_text": Containers(recurrent=("self_attn",)),
    "nemotron_h": Containers(_MIXER, _MIXER, _MIXER, _MIXER),
    "step3p5": Containers(shared=("share_expert", "mlp.shared_experts")),
}


def containers_of(family: str) -> Containers:
    return _CONTAINERS.get(family, Containers())


def without_root(name: str) -> str:
    root = _ROOT.match(name)
    return name[root.end() :] if root else name


class Patterns:
    """Names, wildcards and regular expressions (after re:). A module's pattern covers all that the module holds.

    Lists run to hundreds of names, so those that need no wildcard are looked up and not scanned.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        self._names: set[str] = set()
        self._wildcards: list[str] = []
        self._expressions: list[re.Pattern[str]] = []
        self._by_layer: dict[str, set[str]] = defaultdict(set)
        self._may_count_layers = False
        prefixes = []
        for pattern in patterns:
            name = without_root(pattern)
            if pattern.startswith("re:"):
                self._expressions.append(_compile(pattern))
            elif "*" not in name:
                self._names.add(name)
            elif name.startswith("layers.") and name.index("*") == len(name) - 1:
                prefixes.append(name[:-1])
            else:
                self._wildcards.append(f"*.{name}.*")
            if in_layer := _IN_LAYER.fullmatch(name):
                self._by_layer[in_layer[1]].add(in_layer[2])
            elif _MAY_COUNT_LAYERS.match(name):
                self._may_count_layers = True
        self._prefixes = tuple(prefixes)

    def signature(self, index: int) -> Hashable:
        """Equal for any two layers of which the patterns pick the same modules, so that only one needs matching."""
        if self._may_count_layers:
            return index
        return frozenset(self._by_layer.get(str(index), ())), f"layers.{index}.".startswith(self._prefixes)

    def __bool__(self) -> bool:
        return bool(self._names or self._prefixes or self._wildcards or self._expressions)

    def match(self, spellings: Sequence[str]) -> bool:
        """Whether a module is picked under any of its names, which have no root."""
        return any(map(self._match, spellings))

    def _match(self, name: str) -> bool:
        if name.startswith(self._prefixes) or any(
            fnmatchcase(f".model.{name}.", pattern) for pattern in self._wildcards
        ):
            return True
        if any(expression.match(root + name) for expression in self._expressions for root in _ROOTS):
            return True
        steps = name.split(".") if self._names else []
        spans = (".".join(steps[start:end]) for end in range(1, len(steps) + 1) for start in range(end))
        return not self._names.isdisjoint(spans)


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern.removeprefix("re:"))
    except re.error:
        raise SteptimeError(f"quantization_config holds {pattern!r}, which is not a regular expression") from None
