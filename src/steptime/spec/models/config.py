"""Typed, checked access to the keys of a config.json."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from steptime.spec.errors import SteptimeError, either

# Far above any real model, and small enough that products of sizes stay exact and per-layer lists stay short.
MAX_SIZE = 2**24
MAX_POSITIONS = 2**40
MAX_LAYERS = 10_000

ACTIVATIONS = ("silu", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "relu2")
_SAME_ACTIVATION = {"swish": "silu"}


class NotModelledError(SteptimeError):
    """A decoder's config is well formed, but its family or one of its variants is not modelled."""

    #: The whole config.json.
    config: Mapping[str, Any]


class ModelConfig:
    """An omitted key takes the family's default. A null one does not, as in transformers."""

    def __init__(self, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self._values = {**defaults, **given}

    def get(self, key: str, default: Any = None) -> Any:
        return self._values.get(key, default)

    def values(self) -> dict[str, Any]:
        return dict(self._values)

    def __iter__(self) -> Iterator[str]:
        return map(str, self._values)

    def size(self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_SIZE) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self.fault(key, f"a whole number from {least} to {most:,}")
        return value

    def optional_size(self, key: str, *, most: int = MAX_SIZE) -> int | None:
        return None if self.get(key) is None else self.size(key, most=most)

    def uniform_size(self, key: str) -> int:
        """A size that may also be written once for each layer, or for each side of a square."""
        value = self.get(key)
        if isinstance(value, list) and value and all(entry == value[0] for entry in value):
            return ModelConfig({key: value[0]}, {}).size(key)
        return self.size(key)

    def number(self, key: str, default: float = 0.0, *, most: float = MAX_SIZE) -> float:
        value = self.get(key)
        if value is None:
            return default
        if type(value) not in (int, float) or not 0 <= value <= most:
            raise self.fault(key, f"a number from 0 to {most:,}")
        return float(value)

    def fraction(self, key: str, default: float = 0.0) -> float:
        return self.number(key, default, most=1)

    def flag(self, key: str) -> bool:
        value = self.get(key)
        if value not in (None, True, False):
            raise self.fault(key, "true or false")
        return bool(value)

    def section(self, key: str, defaults: Mapping[str, Any] | None = None) -> "ModelConfig":
        value = self.get(key)
        if value is not None and not isinstance(value, dict):
            raise self.fault(key, "an object")
        return ModelConfig(value or {}, defaults or {})

    def activation(self, key: str = "hidden_act") -> str:
        value = str(self.get(key))
        name = _SAME_ACTIVATION.get(value, value)
        if name not in ACTIVATIONS:
            raise NotModelledError(str(self.fault(key, f"an activation that is modelled: {either(ACTIVATIONS)}")))
        return name

    def layer_indices(self, key: str) -> frozenset[int]:
        value = self.get(key) or []
        if not isinstance(value, list) or any(type(index) is not int for index in value):
            raise self.fault(key, "a list of layer numbers")
        return frozenset(value)

    def names(self, key: str) -> list[str]:
        value = self.get(key) or []
        if not isinstance(value, list):
            raise self.fault(key, "a list of module names")
        return [str(name) for name in value]

    def per_layer(self, key: str, allowed: Collection[Any], default: Sequence[Any]) -> Sequence[Any]:
        """A list with one of `allowed` for each layer, as `default` has."""
        value = self.get(key)
        if value is None or value == []:
            return default
        if not isinstance(value, list) or len(value) != len(default):
            raise self.fault(key, f"a list with one entry for each of the {len(default)} layers")
        for entry in value:
            if entry not in tuple(allowed):
                raise NotModelledError(f"{key} holds {_show(entry)}, which is not modelled for this model_type")
        return value

    def without_mtp_layers(self, *keys: str) -> "ModelConfig":
        """With these lists cut to the model's depth. They go on for the layers of multi-token prediction."""
        lists = {key: value[: self.depth] for key in keys if isinstance(value := self.get(key), list)}
        return ModelConfig(self._values | lists, {})

    def refuse(self, key: str, feature: str) -> None:
        """Stop at a variant that would otherwise be answered as if it were the plain model."""
        if self.get(key):
            raise NotModelledError(f"{feature} ({key}) is not modelled; choose a model without it")

    def fault(self, key: str, expected: str) -> SteptimeError:
        found = f"is {_show(self._values[key])}" if key in self._values else "is missing"
        return SteptimeError(f"{key} {found}; it should be {expected}")

    @property
    def hidden(self) -> int:
        return self.size("hidden_size")

    @property
    def depth(self) -> int:
        return self.size("num_hidden_layers", most=MAX_LAYERS)

    @property
    def heads(self) -> int:
        return self.size("num_attention_heads")


def _show(value: Any) -> str:
    text = json.dumps(value, default=repr)
    return text if len(text) <= 40 else f"{text[:37]}..."
