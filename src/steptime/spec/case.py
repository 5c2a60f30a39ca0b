"""Cases: a workload on a device in a host.

Each field is declared once. Flags, TOML keys, CSV columns and help texts are derived from the declaration.
"""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from steptime.spec.base_case import GPUS_PER_NODE as GPUS_PER_NODE
from steptime.spec.base_case import MODEL_HELP, CountOrZero, KvDtype, Positive
from steptime.spec.base_case import BaseCase as BaseCase
from steptime.spec.base_case import Count as Count
from steptime.spec.base_case import Precision as Precision
from steptime.spec.base_case import Quantization as Quantization
from steptime.spec.engines import GENERATE_ENGINES, GGUF_ENGINE, GGUF_FIELDS, GenerateEngineName, unread_fields
from steptime.spec.gguf_types import AnyKvDtype, AnyQuantization, known_quantization, names_gguf_file, usual_spelling
from steptime.spec.serve import Serve as Serve
from steptime.spec.train import LAYOUT_FIELDS as LAYOUT_FIELDS
from steptime.spec.train import Optimizer as Optimizer
from steptime.spec.train import Phase as Phase
from steptime.spec.train import Sharding as Sharding
from steptime.spec.train import Train as Train

_SHARED_QUANTIZATIONS, _SHARED_KV_DTYPES = (None, *get_args(Quantization)), (None, *get_args(KvDtype))
# The slowest DDR4. As GB/s it is more than any host has: two sockets of 12 channels at 8,800 MT/s make 1,690.
_LEAST_RAM_MTS = 2133


class Generate(BaseCase):
    """Generation of a fixed batch."""

    kind: Literal["generate"] = "generate"
    gpus: Count = Field(default=1, description="GPUs that share the model.")
    model: str = Field(description=MODEL_HELP)
    engine: GenerateEngineName = Field(
        default="vllm", description="The inference engine; transformers by default when measuring."
    )
    batch: Count = Field(default=1, description="Requests decoded together.")
    prompt: Count = Field(default=512, description="Tokens in each prompt.")
    new_tokens: Count = Field(default=128, description="Tokens generated for each request.")
    prefix_tokens: CountOrZero = Field(default=0, description="The part of prompt that is already cached.")
    quantization: Annotated[AnyQuantization | None, BeforeValidator(known_quantization)] = Field(
        default=None, description="Weight format; by default as in the config, or q4_k_m for llama.cpp."
    )
    kv_dtype: Annotated[AnyKvDtype | None, BeforeValidator(usual_spelling)] = Field(
        default=None, description="KV cache format; by default the checkpoint's, or that of precision."
    )
    memory_utilization: float = Field(
        default=0.9,
        gt=0,
        le=1,
        description="Share of GPU memory that a server takes; left out, the engine's own.",
    )
    max_len: Count | None = Field(default=None, description="Longest request that a server must hold.")
    compile: bool = Field(default=False, description="Run under torch.compile (transformers and native).")
    backend: str | None = Field(
        default=None,
        description="Native: triton, or rms_norm:triton+gemv:torch. llama.cpp: cuda, metal, rocm, vulkan or cpu.",
    )
    attention: Literal["flash", "eager"] | None = Field(default=None, description="llama.cpp: -fa on or off.")
    gpu_layers: CountOrZero | None = Field(
        default=None, description="llama.cpp: -ngl, which counts the output layer; by default all."
    )
    cpu_experts: CountOrZero | None = Field(
        default=None, description="llama.cpp: of the GPU's layers, how many leave their experts with the CPU."
    )
    ubatch: Count | None = Field(default=None, description="llama.cpp: tokens in one pass; by default 512.")
    weights_bytes: Count | None = Field(default=None, description="llama.cpp: the file's size, where it is known.")
    ram_gb: Positive | None = Field(default=None, description="llama.cpp: the host's RAM.")
    ram_gbps: Annotated[float, Field(ge=1, le=1e5)] | None = Field(
        default=None, description="llama.cpp: that RAM's datasheet bandwidth in GB/s: MT/s x channels x 8 / 1000."
    )

    @model_validator(mode="before")
    @classmethod
    def _choose_engine(cls, fields: Any) -> Any:
        """A GGUF file names its engine."""
        if isinstance(fields, dict) and "engine" not in fields and names_gguf_file(str(fields.get("model"))):
            return fields | {"engine": GGUF_ENGINE}
        return fields

    @model_validator(mode="after")
    def _check_gguf(self) -> Self:
        if self.ram_gbps and self.ram_gbps >= _LEAST_RAM_MTS:
            raise ValueError(
                f"ram_gbps {self.ram_gbps:g} looks like MT/s; two channels at that speed make"
                f" {self.ram_gbps * 2 * 8 / 1000:g} GB/s"
            )
        if self.reads_gguf:
            return self
        own = [name for name in GGUF_FIELDS if self.__dict__[name] is not None]
        if self.quantization not in _SHARED_QUANTIZATIONS:
            own.append(f"quantization {self.quantization}")
        if self.kv_dtype not in _SHARED_KV_DTYPES:
            own.append(f"kv_dtype {self.kv_dtype}")
        if own:
            raise ValueError(f"{own[0]} is for engine {GGUF_ENGINE}, not {self.engine}")
        return self

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.precision.startswith(("amp-", "mixed-")):
            raise ValueError(f"precision {self.precision} is for training; use {self.precision[-4:]}")
        if self.prefix_tokens > self.prompt:
            raise ValueError(f"prefix_tokens {self.prefix_tokens} is a part of prompt, which is only {self.prompt}")
        if self.max_len and self.prompt + self.new_tokens > self.max_len:
            raise ValueError(f"prompt and new_tokens make {self.prompt + self.new_tokens} tokens; raise max_len")
        return self

    @property
    def longest_request(self) -> int:
        """The tokens that the engine must be able to hold for one request."""
        return self.max_len or self.prompt + self.new_tokens

    @property
    def is_server(self) -> bool:
        return GENERATE_ENGINES[self.engine].is_server

    @property
    def reads_gguf(self) -> bool:
        return GENERATE_ENGINES[self.engine].reads_gguf

    def _idle_fields(self) -> set[str]:
        idle = unread_fields(GENERATE_ENGINES, self.engine)
        return idle if self.prefix_tokens else idle | {"prefix_tokens"}


class Op(BaseCase):
    """One call of one operator. `steptime.ops` says which shape fields each needs."""

    kind: Literal["op"] = "op"
    op: str = Field(description="The operator.")
    backend: str = Field(default="torch", description="torch, compile, triton, sglang, nccl, or a plug-in's name.")
    variant: str | None = Field(default=None, description="The backend's settings, such as tile:1024+warps:4.")
    timer: Literal["graph", "ncu"] = Field(default="graph", description="ncu means base clocks and a flushed cache.")
    m: Count | None = Field(default=None, description="GEMM: rows of the output.")
    n: Count | None = Field(default=None, description="GEMM: columns of the output.")
    k: Count | None = Field(default=None, description="GEMM: length of the reduction.")
    layout: Literal["nt", "nn", "tn"] = Field(default="nt", description="GEMM: nt is x @ W.T.")
    batch: Count = Field(default=1, description="Attention: sequences.")
    heads: Count | None = Field(default=None, description="Attention: query heads.")
    kv_heads: Count | None = Field(default=None, description="Attention: KV heads; by default heads.")
    head_dim: Count | None = Field(default=None, description="Attention: width of a head.")
    q_len: Count | None = Field(default=None, description="Attention: queries in a sequence.")
    kv_len: Count | None = Field(default=None, description="Attention: keys in a sequence; by default q_len.")
    causal: bool = Field(default=True, description="Attention: each query sees only earlier keys.")
    phase: Literal["forward", "forward-backward"] = Field(default="forward", description="Attention: what is timed.")
    rows: Count | None = Field(default=None, description="Row-wise operators: rows.")
    cols: Count | None = Field(default=None, description="Row-wise operators: columns.")
    bytes: Count | None = Field(default=None, description="Collectives: size of the whole buffer.")

    def _idle_fields(self) -> set[str]:
        idle = set() if self.op == "gemm" else {"layout"}
        return idle if self.op == "attention" else idle | {"batch", "causal", "phase"}


class _Named(BaseCase):
    """Tracked but never predicted, so no default is assumed on its behalf."""

    name: str = Field(min_length=1, description="What was measured.")

    def _idle_fields(self) -> set[str]:
        return {"gpus", "nodes", "precision"} - self.model_fields_set


class Kernel(_Named):
    """One traced launch. Its shapes and role are in the result's tags."""

    kind: Literal["kernel"] = "kernel"


class Custom(_Named):
    """Anything else that has a name and a metric."""

    kind: Literal["custom"] = "custom"


Case = Train | Generate | Serve | Op | Kernel | Custom
CASE_TYPES: dict[str, type[Case]] = {
    "train": Train,
    "generate": Generate,
    "serve": Serve,
    "op": Op,
    "kernel": Kernel,
    "custom": Custom,
}
FIELD_NAMES = frozenset(name for case_type in CASE_TYPES.values() for name in case_type.model_fields)
