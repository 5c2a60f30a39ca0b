"""What every kind of case has, and the types of fields that several kinds share."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from steptime.spec.errors import SteptimeError
from steptime.spec.validation import explain_invalid, version_label, whole_number

GPUS_PER_NODE = 8

# The upper bound keeps every product of sizes within a float's range.
# Bounds that come first are checked in pydantic's compiled core, and later ones in Python.
Count = Annotated[int, Field(ge=1, le=10**18), BeforeValidator(whole_number)]
CountOrZero = Annotated[int, Field(ge=0, le=10**18), BeforeValidator(whole_number)]
Positive = Annotated[float, Field(gt=0, le=1e18)]
Precision = Literal["fp32", "tf32", "fp16", "bf16", "amp-bf16", "amp-fp16", "mixed-bf16", "mixed-fp16", "fp8"]
Quantization = Literal["none", "int8", "int4", "fp8", "nvfp4", "mxfp4"]
KvDtype = Literal["fp32", "fp16", "bf16", "fp8"]
MODEL_HELP = "A catalogue name, a config.json or its folder, or a Hugging Face id."


class BaseCase(BaseModel):
    """What every kind of case has. A case is immutable; bad values raise `SteptimeError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)

    name: str | None = Field(default=None, description="A label for the case.")
    device: str | None = Field(default=None, description="A catalogue name, the driver's name, or a TOML file.")
    memory_gb: Positive | None = Field(
        default=None, description="Which size, of a device that is sold in several; by default the largest."
    )
    host: str | None = Field(default=None, description="A label for the machine and its software.")
    gpus: Count = Field(default=1, description="GPUs in all.")
    nodes: Count | None = Field(
        default=None, description="Machines; by default as the device is built, mostly one for each 8 GPUs."
    )
    network_gbit: Annotated[float, Field(ge=1e-3, le=1e5)] | None = Field(
        default=None, description="Between nodes, in Gbit/s for each GPU; by default as such nodes are usually built."
    )
    nvlink_domain: Count | None = Field(
        default=None, description="GPUs that NVLink joins, where that spans nodes; by default the device's own."
    )
    precision: Precision = Field(default="bf16", description="Number format; fp32 by default on a CPU.")
    price: Annotated[float, Field(ge=0)] | None = Field(default=None, description="Dollars a GPU-hour.")
    engine_version: Annotated[str | None, BeforeValidator(version_label)] = Field(
        default=None, description="The engine's release, such as 0.19.0; by default the newest known."
    )

    def __init__(self, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            from steptime.spec.case import CASE_TYPES

            owners = {kind: case_type.model_fields.keys() for kind, case_type in CASE_TYPES.items()}
            raise SteptimeError(explain_invalid(error, type(self).__name__.lower(), owners)) from None

    @model_validator(mode="after")
    def _check_nodes(self) -> Self:
        if self.nodes and self.gpus % self.nodes:
            raise ValueError(f"{self.gpus} GPUs do not split evenly over {self.nodes} nodes; gpus counts all of them")
        return self

    @property
    def node_count(self) -> int:
        return self.nodes or -(-self.gpus // GPUS_PER_NODE)

    def given(self) -> dict[str, Any]:
        """The fields that were set, as opposed to defaulted."""
        given = self.model_fields_set
        return {name: value for name, value in self.__dict__.items() if name in given}

    def replace(self, **fields: Any) -> Self:
        """A validated copy with `fields` changed."""
        return type(self)(**(self.given() | fields))

    def with_defaults(self, **fields: Any) -> Self:
        """A copy that takes `fields` wherever this case did not set them."""
        return type(self)(**(fields | self.given()))

    def effective(self) -> dict[str, Any]:
        """The fields that apply to this case, defaults included, with `kind` first.

        Two cases are the same workload exactly when these are equal, apart from `price` and `engine_version`.
        """
        idle = self._idle_fields()
        fields = {"kind": self.__dict__["kind"]} | self.__dict__ | {"nodes": self.node_count}
        return {name: value for name, value in fields.items() if value is not None and name not in idle}

    def _idle_fields(self) -> set[str]:
        return set()
