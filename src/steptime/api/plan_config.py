"""What a plan takes from a training config: one job, the same that `predict` would answer."""

from collections.abc import Iterator

from steptime.api.from_config import Config
from steptime.planning.request import PlanRequest
from steptime.planning.space import sizes_of
from steptime.planning.training_grid import GpuRoles
from steptime.spec.case import Train
from steptime.spec.device import load_device
from steptime.spec.fields import choices

#: The fields that `Config.cases` works out, and that no choice of a plan changes.
_OF_THE_JOB = ("tokens", "samples", "epochs", "mean_seq", "images")


def config_fields(
    config: Config, given: dict[str, object], request: PlanRequest
) -> tuple[dict[str, object], list[str]]:
    """The file's fields under those given, with notes on them."""
    config = config.under(given)
    fields = config.merged(**given)
    notes = ["The config's settings are kept; a list, as in --sharding ddp,fsdp, opens one to the search."]
    if _counts_steps(config) or config.generations > 1 or config.pads_to_cap or config.has_images:
        job = _smallest_case(config, given, request)
        fields = {name: value for name, value in fields.items() if name not in _OF_THE_JOB}
        fields |= {name: value for name, value in job.given().items() if name in _OF_THE_JOB and value is not None}
        if config.max_steps and "tokens" not in given and not job.samples:
            step = job.data_parallel * job.batch * job.accumulation
            notes.append(
                f"The job is sized by {config.max_steps:,} steps of {step:,} sequences, so a larger step needs fewer of"
                " them; --tokens gives another size."
            )
    if request.global_batch is not None:
        searched = {"batch", "accumulation"} - given.keys()
        fields = {name: value for name, value in fields.items() if name not in searched}
    return fields, notes


def _counts_steps(config: Config) -> bool:
    return bool(config.max_steps or config.max_epoch_steps)


def _smallest_case(config: Config, given: dict[str, object], request: PlanRequest) -> Train:
    """The job must be one size for all choices, and max_steps alone would grow it with the GPU count."""
    first: dict[str, object] = {name: choices(name, value)[:1] for name, value in given.items()}
    # Whether a sample has room for an image is found by trying it, so on a device that can run any precision.
    first["device"] = [max(request.prices.hourly, key=lambda name: load_device(name).supports("bf16"))]
    first |= {name: choices(name, given[name]) for name in ("batch", "accumulation") if name in given}
    roles = GpuRoles.of(config.merged(**first))
    sizes = [size for size in sizes_of(config.merged(**given), [roles.fewest_gpus]) if roles.replicas(size[0])]
    first["gpus"], first["nodes"] = min(sizes, default=(roles.fewest_gpus, 1))
    if request.global_batch and _counts_steps(config):
        batch = max(request.global_batch // roles.replicas(roles.fewest_gpus), 1)
        first |= {"gpus": roles.fewest_gpus, "nodes": 1, "batch": batch, "accumulation": 1}
    return min(config.cases(**first), key=lambda case: case.job_tokens)


def planned_apart(config: Config, given: dict[str, object]) -> Iterator[str]:
    """The choices that need a plan each, since the tool makes another job of them."""
    methods = choices("method", given["method"]) if "method" in given and "precision" not in given else []
    if len({config.under({"method": [method]}).fields["precision"] for method in methods}) > 1:
        yield "method"
    if config.pads_to_cap and "mean_seq" in given:
        # Only rows that are not packed are padded.
        yield "packing"
