"""What a quantiser did to a model, whichever tool it was, and the bytes of each format."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from steptime.spec.dtypes import DTYPE_BYTES, WeightFormat
from steptime.spec.errors import SteptimeError
from steptime.spec.models.quantization.modules import Patterns

_SCALE_BYTES = 2


class FormatRule(NamedTuple):
    modules: Patterns
    #: None leaves the modules in 16 bits.
    format: WeightFormat | None


class QuantizationScheme(NamedTuple):
    #: For the linear layers that no rule picks. The LM head is quantised only by a rule.
    default: WeightFormat | None
    #: The first that picks a module decides.
    rules: tuple[FormatRule, ...] = ()
    kv_format: str | None = None

    def with_rule(self, patterns: Iterable[str], format: WeightFormat | None) -> "QuantizationScheme":
        """With a rule that overrides all earlier ones."""
        modules = Patterns(patterns)
        return self._replace(rules=(FormatRule(modules, format), *self.rules)) if modules else self

    def format_of(self, spellings: Sequence[str], default: WeightFormat | None) -> WeightFormat | None:
        return next((rule.format for rule in self.rules if rule.modules.match(spellings)), default)


def integers(tool: str, bits: int, group: int | None, *, zeros: bool, activations: str | None = None) -> WeightFormat:
    """Each group has a 16-bit scale and perhaps a zero point. With no group, the one scale of a row is negligible."""
    if bits not in (4, 8):
        raise not_modelled(f"{tool} with {bits}-bit 'int' weights")
    group_bytes = _SCALE_BYTES + bits / 8 if zeros else _SCALE_BYTES
    return WeightFormat(f"int{bits}", bits / 8 + (group_bytes / group if group else 0), activations)


def fp8(block: int | None = None, activations: str | None = "fp8") -> WeightFormat:
    """With an fp32 scale for each `block` of weights, or else for each row or matrix."""
    return WeightFormat("fp8", 1 + (4 / block if block else 0), activations)


def mxfp8() -> WeightFormat:
    """An 8-bit scale for each 32 (OCP Microscaling Formats)."""
    return WeightFormat("fp8", 1 + 1 / 32, "fp8")


def fp4(name: str, activations: str | None) -> WeightFormat:
    return WeightFormat(name, DTYPE_BYTES[name], activations)


def not_modelled(what: str) -> SteptimeError:
    return SteptimeError(f"{what} is not modelled; give the unquantised model, with --quantization int8, int4 or fp8")
