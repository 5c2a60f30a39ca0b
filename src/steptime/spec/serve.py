"""The case of a server under load."""

from math import prod
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from steptime.spec.base_case import MODEL_HELP, BaseCase, Count, CountOrZero, KvDtype, Positive, Quantization
from steptime.spec.engines import ServerEngineName

Deviation = Annotated[float, Field(ge=0, le=1e18)]

_LOADS = ("concurrency", "rate", "trace")
_LENGTHS = ("prompt", "new_tokens", "prompt_std", "new_tokens_std", "prefix_tokens")
_PREFILL_LAYOUT = ("prefill_gpus", "prefill_tensor_parallel", "prefill_data_parallel", "prefill_expert_parallel")


class Serve(BaseCase):
    """A server under load. With `prefill_replicas`, the plain layout describes the replicas that decode."""

    kind: Literal["serve"] = "serve"
    model: str = Field(description=MODEL_HELP)
    engine: ServerEngineName = Field(default="vllm", description="The server.")
    quantization: Quantization | None = Field(default=None, description="Weight format; by default as in the config.")
    kv_dtype: KvDtype | None = Field(
        default=None, description="KV cache format; by default the checkpoint's, or that of precision."
    )
    memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = Field(
        default=None, description="The engine's own setting for its share of GPU memory; by default the engine's."
    )
    max_len: Count | None = Field(default=None, description="Longest request that the server must hold.")
    max_batch: Count | None = Field(
        default=None, description="Most requests that run at once on one data-parallel rank; by default the engine's."
    )
    max_batch_tokens: Count | None = Field(
        default=None, description="Most tokens in one step on one data-parallel rank; by default the engine's."
    )

    gpus: Count = Field(default=1, description="GPUs of one replica: tensor x data x pipeline parallel sizes.")
    tensor_parallel: Count | None = Field(
        default=None, description="GPUs that split each layer; by default all that the other sizes leave."
    )
    data_parallel: Count = Field(default=1, description="Ranks that attend to their own requests and share experts.")
    pipeline_parallel: Count = Field(default=1, description="Stages that split the layers.")
    expert_parallel: Count = Field(default=1, description="Groups of GPUs that each hold some of the experts.")
    replicas: Count = Field(default=1, description="Copies of the server, which share the load.")

    prefill_replicas: CountOrZero = Field(default=0, description="Further replicas that only prefill.")
    prefill_gpus: Count | None = Field(default=None, description="GPUs of each of those; by default as gpus.")
    prefill_tensor_parallel: Count | None = Field(default=None, description="Their tensor_parallel.")
    prefill_data_parallel: Count = Field(default=1, description="Their data_parallel.")
    prefill_expert_parallel: Count = Field(default=1, description="Their expert_parallel.")

    concurrency: Count | None = Field(
        default=None, description="Clients that each keep one request open, over all replicas; 1 if no load is given."
    )
    rate: Positive | None = Field(default=None, description="Requests a second, whatever the server does.")
    arrivals: Literal["poisson", "constant"] = Field(default="poisson", description="How a rate's requests are spaced.")
    trace: str | None = Field(default=None, description="A file of requests with their arrival times and lengths.")
    requests: Count | None = Field(
        default=None, description="Requests in all; by default 10 a client, a rate's steady state, or the whole trace."
    )

    prompt: Count = Field(default=512, description="Mean tokens in a prompt, its prefix included.")
    new_tokens: Count = Field(default=128, description="Mean tokens generated for a request.")
    prompt_std: Deviation = Field(default=0, description="Standard deviation of prompt.")
    new_tokens_std: Deviation = Field(default=0, description="Standard deviation of new_tokens.")
    prefix_tokens: CountOrZero = Field(default=0, description="The start that all prompts share, already cached.")

    speculative_tokens: CountOrZero = Field(default=0, le=64, description="Tokens drafted for each decode step.")
    acceptance: Annotated[float, Field(ge=0, le=1)] | None = Field(
        default=None, description="Chance that a drafted token is accepted, if those before it were."
    )

    def model_post_init(self, context: Any, /) -> None:
        """Fills in the sizes that follow from the others, which still count as not given."""
        sizes = self.__dict__
        others = self.data_parallel * self.pipeline_parallel
        if "gpus" not in self.model_fields_set:
            sizes["gpus"] = (self.tensor_parallel or 1) * others
        sizes["tensor_parallel"] = self.tensor_parallel or max(self.gpus // others, 1)
        if not self.prefill_replicas:
            return
        ranks = self.prefill_data_parallel
        if not self.prefill_gpus:
            is_sized = self.prefill_tensor_parallel or ranks > 1
            sizes["prefill_gpus"] = (self.prefill_tensor_parallel or 1) * ranks if is_sized else self.gpus
        sizes["prefill_tensor_parallel"] = self.prefill_tensor_parallel or max(sizes["prefill_gpus"] // ranks, 1)

    @model_validator(mode="after")
    def _check_layout(self) -> Self:
        self._check_replica("", ("tensor_parallel", "data_parallel", "pipeline_parallel"))
        if self.prefill_replicas:
            self._check_replica("prefill_", ("tensor_parallel", "data_parallel"))
        elif changed := self._changed(_PREFILL_LAYOUT):
            raise ValueError(f"{changed[0]} describes replicas that only prefill; give prefill_replicas too")
        return self

    def _check_replica(self, prefix: str, axes: tuple[str, ...]) -> None:
        gpus, expert_parallel = self.__dict__[f"{prefix}gpus"], self.__dict__[f"{prefix}expert_parallel"]
        sizes = {f"{prefix}{axis}": self.__dict__[f"{prefix}{axis}"] for axis in axes}
        if prod(sizes.values()) != gpus:
            product = " x ".join(f"{name} {size}" for name, size in sizes.items())
            raise ValueError(f"{prefix}gpus is {gpus} for one replica, but {product} makes {prod(sizes.values())}")
        stage_gpus = gpus // sizes.get("pipeline_parallel", 1)
        if stage_gpus % expert_parallel:
            raise ValueError(f"{prefix}expert_parallel {expert_parallel} must divide the {stage_gpus} GPUs of a stage")

    @model_validator(mode="after")
    def _check_load(self) -> Self:
        if len(loads := self._changed(_LOADS)) > 1:
            raise ValueError(f"{loads[0]} and {loads[1]} both give the load; keep one")
        if self.arrivals != "poisson" and not self.rate:
            raise ValueError("arrivals spaces the requests of a rate; give rate too")
        if self.trace and (lengths := self._changed(_LENGTHS)):
            raise ValueError(f"a trace gives each request's lengths; remove {lengths[0]}")
        if self.prefix_tokens > self.prompt:
            raise ValueError(f"prefix_tokens {self.prefix_tokens} is a part of prompt, which is only {self.prompt}")
        if self.max_len and not self.trace and self.prompt + self.new_tokens > self.max_len:
            raise ValueError(f"prompt and new_tokens make {self.prompt + self.new_tokens} tokens; raise max_len")
        if self.precision.startswith(("amp-", "mixed-")):
            raise ValueError(f"precision {self.precision} is for training; use {self.precision[-4:]}")
        return self

    def _changed(self, names: tuple[str, ...]) -> list[str]:
        return [name for name in names if self.__dict__[name] != Serve.model_fields[name].default]

    @property
    def total_gpus(self) -> int:
        """Over all replicas, those that only prefill included."""
        return self.replicas * self.gpus + self.prefill_replicas * (self.prefill_gpus or 0)

    def _idle_fields(self) -> set[str]:
        idle: set[str] = set() if self.rate else {"arrivals"}
        if self.trace:
            idle.update(_LENGTHS)
        if not self.prefill_replicas:
            idle.update(("prefill_replicas", *_PREFILL_LAYOUT))
        if not self.speculative_tokens:
            idle.add("acceptance")
        return idle
