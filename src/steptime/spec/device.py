"""Devices: datasheet figures, from the catalogue or a user's TOML file."""

from functools import cache
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from steptime.spec.base_case import GPUS_PER_NODE, BaseCase
from steptime.spec.device_names import VENDORS, Vendor, misspelt_generation, normal_name, unknown_device
from steptime.spec.errors import SteptimeError, either
from steptime.spec.paths import home, user_path
from steptime.spec.toml_file import read_toml
from steptime.spec.validation import explain_invalid

CATALOGUE = Path(__file__).with_name("devices")
FORMAT_VERSION = 1
LOCAL = "local"
# With "NVIDIA" before it this is the driver's name of one rare board. Alone, it is what people call them all.
_FAMILY_NAME = "h100"
# ECC and the driver take up to a sixteenth. Further off is another card under the same name, or a rebuilt one.
_SIZE_TOLERANCE = 0.08

# The ceiling is far above any device, and catches a figure given in FLOP/s or in bytes.
Figure = Annotated[float, Field(ge=1e-6, le=1e6, strict=True)]
AnyCase = TypeVar("AnyCase", bound=BaseCase)


class MemorySize(BaseModel):
    """Another size in which a device is sold."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)

    memory_gb: Figure
    memory_mib: int = Field(ge=1, le=2**26)
    memory_gbps: Figure | None = Field(default=None, description="Where the bus differs too.")


class Device(BaseModel):
    """Rates are dense, with fp32 accumulation. A missing rate means that the device lacks the format."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)

    version: Literal[1] = 1
    name: str
    driver_names: tuple[str, ...] = ()
    type: Literal["gpu", "cpu", "mps"] = "gpu"
    generation: Annotated[str, StringConstraints(to_lower=True, strip_whitespace=True, min_length=1)] = Field(
        description="A device with no measurements borrows this generation's constants."
    )
    fp32_tflops: Figure
    tf32_tflops: Figure | None = None
    fp16_tflops: Figure | None = None
    bf16_tflops: Figure | None = None
    fp8_tflops: Figure | None = None
    memory_mib: int = Field(
        ge=1, le=2**26, description="As the driver reports it, which can be under the nominal size."
    )
    memory_gbps: Figure
    sms: int = Field(ge=1, le=10**6, strict=True, description="Streaming multiprocessors, compute units or cores.")
    l2_mb: Figure
    link: Literal["nvlink", "bridge", "fabric", "pcie"] = Field(
        default="pcie", description="Between GPUs of a node. A bridge joins pairs only."
    )
    link_gbps: Figure = Field(default=32, description="For each GPU, in one direction.")
    host_link_gbps: Figure = Field(default=32, description="To host memory, in one direction.")
    base_clock_mhz: Figure | None = None
    boost_clock_mhz: Figure | None = Field(default=None, description="The clock that the rates assume.")
    fp4_tflops: Figure | None = None
    memory_gb: Figure | None = Field(default=None, description="The nominal size, as it is sold.")
    other_sizes: tuple[MemorySize, ...] = ()
    driver_gib: float = Field(
        default=0.46, ge=0, le=1e3, description="The part of memory_mib that no program gets; by default an H100's."
    )
    unified_memory: bool = Field(default=False, description="The CPU shares it; memory_mib is what the GPU may use.")
    gpus_per_node: int = Field(default=GPUS_PER_NODE, ge=1, le=1024, strict=True)
    nvlink_domain: int | None = Field(
        default=None, ge=1, le=10**6, strict=True, description="GPUs joined by NVLink, where that spans nodes."
    )
    data_centre: bool = Field(default=True, description="Its nodes normally have InfiniBand or RoCE between them.")
    network_gbit: Figure | None = Field(
        default=None, description="Between nodes, in Gbit/s for each GPU; by default as such nodes are usually built."
    )
    estimated: tuple[str, ...] = Field(default=(), description="The keys whose figures have no source.")
    caveat: str | None = Field(default=None, description="Said with every answer.")

    def __hash__(self) -> int:
        # Devices key many caches, and hashing every field would take a fiftieth of a prediction.
        return hash((self.name, self.memory_mib, self.network_gbit, self.nvlink_domain))

    @property
    def vendor(self) -> Vendor | None:
        """None for a CPU, and for a generation that we do not know."""
        return VENDORS.get(self.generation)

    @property
    def runs_cuda_kernels(self) -> bool:
        """Whether training and serving stacks are tuned for it: NVIDIA's GPUs, and AMD's Instinct cards by ports."""
        return self.type == "gpu" and self.vendor != "intel" and not self.generation.startswith("rdna")

    @property
    def memory_is_ram(self) -> bool:
        return self.type == "cpu" or self.unified_memory

    @property
    def memory_bytes(self) -> int:
        return self.memory_mib * 2**20

    @property
    def usable_bytes(self) -> float:
        """What programs may allocate, their CUDA context included."""
        return max(self.memory_bytes - self.driver_gib * 2**30, 0)

    @property
    def nominal_gb(self) -> float:
        return self.memory_gb or round(self.memory_mib / 1024)

    @property
    def sizes_gb(self) -> list[float]:
        """The sizes in which it is sold, smallest first."""
        return sorted([self.nominal_gb, *(size.memory_gb for size in self.other_sizes)])

    @property
    def gpu_memory_share(self) -> float:
        """The share of unified memory that the GPU may use; 1 where the memory is its own."""
        return self.memory_mib / (1024 * self.memory_gb) if self.unified_memory and self.memory_gb else 1.0

    def with_memory(self, memory_gb: float | None) -> "Device":
        """This device in one of its sizes. It keeps its name, and so its fitted constants."""
        if memory_gb is None or memory_gb == self.nominal_gb:
            return self
        for size in self.other_sizes:
            if size.memory_gb == memory_gb:
                return self.model_copy(update=size.model_dump(exclude_none=True) | {"other_sizes": ()})
        sizes = either(f"{size:g}" for size in self.sizes_gb)
        raise SteptimeError(f"memory_gb cannot be {memory_gb:g}: {self.name} comes with {sizes} GB")

    def as_in(self, case: BaseCase) -> "Device":
        """This device with the memory and the network that `case` gives."""
        ram_gb = case.__dict__.get("ram_gb") if self.memory_is_ram else None
        if ram_gb and case.memory_gb not in (None, ram_gb):
            raise SteptimeError(f"the memory of {self.name} is its RAM, so memory_gb and ram_gb must agree; keep one")
        device = self.with_memory(case.memory_gb or ram_gb)
        if case.network_gbit is None and case.nvlink_domain is None:
            return device
        if case.nvlink_domain and self.link not in ("nvlink", "fabric"):
            raise SteptimeError(f"{self.name} has no NVLink between nodes; leave nvlink_domain out")
        given = {"network_gbit": case.network_gbit, "nvlink_domain": case.nvlink_domain}
        return device.model_copy(update={name: value for name, value in given.items() if value})

    def size_reporting(self, memory_mib: float) -> "Device | None":
        """This device in the size whose driver reports about `memory_mib`, or None if it is sold in no such size."""
        sizes = map(self.with_memory, self.sizes_gb)
        return next((size for size in sizes if abs(memory_mib / size.memory_mib - 1) <= _SIZE_TOLERANCE), None)

    def nodes_for(self, gpus: int) -> int:
        """The fewest nodes that share `gpus` evenly."""
        return gpus // max(count for count in range(1, self.gpus_per_node + 1) if gpus % count == 0)

    def supports(self, dtype: str) -> bool:
        return getattr(self, f"{dtype}_tflops", None) is not None

    def peak_flops(self, dtype: str) -> float:
        """FLOP/s of a matmul in `dtype`."""
        if (tflops := getattr(self, f"{dtype}_tflops", None)) is None:
            usable = [other for other in ("bf16", "fp16", "fp32") if self.supports(other)]
            raise SteptimeError(f"{self.name} has no {dtype} arithmetic; use precision {either(usable)}")
        return float(tflops) * 1e12


def device_of(case: BaseCase) -> Device:
    """The device that `case` names, with its memory and network."""
    return load_device(case.device).as_in(case)


def spread_over_nodes(case: AnyCase, device: Device) -> AnyCase:
    """`case` with the `nodes` that `device` implies, where it gives none and they differ from the usual."""
    if case.nodes or device.gpus_per_node == GPUS_PER_NODE:
        return case
    nodes = device.nodes_for(case.gpus)
    return case if nodes == case.node_count else case.replace(nodes=nodes)


def load_device(name: str | None) -> Device:
    """The device for a catalogue name, a driver's name, a TOML file, or this machine once it is calibrated."""
    if not name:
        raise SteptimeError("no device was given; choose one with --device (see `steptime devices`)")
    if name.lower().endswith(".toml"):
        return read_device(user_path(name))
    listed = _from_catalogue(name)
    if listed and listed.name == name:
        return listed
    if local_device_path().is_file():
        # A card that was calibrated before the catalogue had it keeps its own name, and so its fit and its history.
        local = read_device(local_device_path())
        is_named = normal_name(name) in map(normal_name, (local.name, *local.driver_names))
        if name == LOCAL or (is_named and not (listed and listed.name == local.name)):
            return local
    if listed:
        return listed
    if name == LOCAL:
        raise SteptimeError("this machine is not calibrated yet; run `steptime calibrate` first")
    raise unknown_device(name, {device.name: device.driver_names for device in all_devices()})


def local_device_path() -> Path:
    return home() / "device.toml"


def read_device(path: Path) -> Device:
    fields = read_toml(path, "the device file", FORMAT_VERSION)
    try:
        device = Device.model_validate({"name": path.stem} | fields)
    except ValidationError as error:
        raise SteptimeError(
            f"{path}: {explain_invalid(error, 'a device', {'a device': Device.model_fields})}"
        ) from None
    if device.type == "gpu" and (meant := misspelt_generation(device.generation)):
        raise SteptimeError(f"{path}: unknown generation {device.generation!r}. Did you mean {meant}?")
    return device


def catalogue_devices() -> list[str]:
    """The catalogue's names, without opening a file."""
    return sorted(path.stem for path in CATALOGUE.glob("*.toml"))


@cache
def all_devices() -> tuple[Device, ...]:
    return tuple(map(_read_catalogue, catalogue_devices()))


@cache
def _read_catalogue(name: str) -> Device:
    return read_device(CATALOGUE / f"{name}.toml")


@cache
def _from_catalogue(name: str) -> Device | None:
    key = normal_name(name)
    if not key or name.strip().lower() == _FAMILY_NAME:
        return None
    if key.replace("-", "").isalnum() and len(key) < 100 and (CATALOGUE / f"{key}.toml").is_file():
        return _read_catalogue(key)
    # A driver's name nearly always shares its model number with the file, so those few files are read first.
    number = next((word for word in key.split("-") if not word.isalpha()), None)
    for stem in sorted(catalogue_devices(), key=lambda stem: number not in stem.split("-")):
        if key in map(normal_name, _read_catalogue(stem).driver_names):
            return _read_catalogue(stem)
    return None
