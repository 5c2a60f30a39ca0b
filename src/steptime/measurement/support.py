"""Refuses by name what cannot be measured here, before anything is built. Imports no torch."""

from collections.abc import Iterator
from pathlib import Path
from typing import cast

from steptime.formats.field_cells import beside
from steptime.graph.setup import lacks_sdpa
from steptime.measurement.engines.registry import RUNNERS, runner_of
from steptime.measurement.environment import Hardware, Runnable, localise
from steptime.measurement.trainers.defaults import with_engine_defaults
from steptime.measurement.trainers.registry import TRAINERS, unsupported_settings
from steptime.measurement.trainers.runner import TORCH_OPTIMIZERS
from steptime.measurement.trainers.runner import uses_fsdp as uses_fsdp
from steptime.ops.catalogue import operators_for
from steptime.spec.architecture import Architecture
from steptime.spec.blocks import Attention
from steptime.spec.case import Generate, Op, Train
from steptime.spec.dtypes import PRECISIONS
from steptime.spec.errors import SteptimeError, either, require_extra
from steptime.spec.models.load import load_architecture


def require_measure_extra() -> None:
    require_extra("measure", "torch", "transformers", "peft", "psutil")


def check_workload(case: Train | Generate | Op) -> None:
    """The checks that need no hardware, so that a typing mistake is reported at once."""
    if isinstance(case, Op):
        operators_for(case)
    else:
        load_architecture(case.model)


def settle(case: Runnable, hardware: Hardware) -> Runnable:
    """`case` with every default that measuring on `hardware` applies."""
    case = localise(case, hardware)
    # A stored result must name its files from any folder.
    files = {name: beside(Path(), case.given()[name]) for name in {"model", "device"} & case.given().keys()}
    case = cast(Runnable, case.replace(**files))
    if isinstance(case, Train) and case.engine in TRAINERS:
        return cast(Runnable, with_engine_defaults(case, hardware.device()))
    if isinstance(case, Generate) and (runner := runner_of(case)):
        return cast(Runnable, runner.settled(case))
    return case


def check_supported(case: Train | Generate | Op, hardware: Hardware) -> None:
    """Raise unless the localised `case` can run as described."""
    check_workload(case)
    if reason := next(refusals(case, hardware), None):
        raise SteptimeError(reason)
    if needs_bitsandbytes(case):
        require_extra("quantize", "bitsandbytes")
    if isinstance(case, Train) and (extra := TRAINERS[case.engine].extra):
        require_extra(extra, extra)


def refusals(case: Train | Generate | Op, hardware: Hardware) -> Iterator[str]:
    """Why `hardware` cannot run the localised `case`, whatever is installed."""
    # llama-bench drives the hardware itself, and its runner says what it lacks.
    in_torch = not (isinstance(case, Generate) and case.reads_gguf)
    if in_torch:
        yield from _device_reasons(case, hardware)
    if isinstance(case, Train):
        yield from _train_reasons(case, hardware)
        yield from _attention_reasons(case, hardware, load_architecture(case.model))
    elif isinstance(case, Generate):
        if case.prefix_tokens and in_torch:
            yield "a cached prefix is not measured; remove prefix_tokens"
        if runner := runner_of(case):
            yield from runner.refusals(case, load_architecture(case.model))
        else:
            yield f"engine {case.engine} is not run by steptime; use {either(RUNNERS)}, or import its benchmark's file"


def _device_reasons(case: Train | Generate | Op, hardware: Hardware) -> Iterator[str]:
    if case.gpus > hardware.devices:
        yield f"gpus is {case.gpus}, but {hardware.devices} can run here; lower it, or start more nodes with torchrun"
    matmul = PRECISIONS[case.precision].matmul
    if matmul == "fp8" and not isinstance(case, Op):
        yield "precision fp8 is predicted only; measure bf16"
    if hardware.type == "cuda" and (device := hardware.device()):
        try:
            device.peak_flops(matmul)
        except SteptimeError as error:
            # torch would emulate the format, slowly.
            yield str(error)
    if hardware.type != "cuda" and matmul == "tf32":
        yield "precision tf32 needs an NVIDIA GPU; use fp32"


def _train_reasons(case: Train, hardware: Hardware) -> Iterator[str]:
    if case.engine not in TRAINERS:
        yield (
            f"engine {case.engine} is not run by steptime; use engine {either(TRAINERS)},"
            " or run it yourself and import its step times"
        )
        return
    if case.images:
        yield "a vision tower is predicted only; measure the language model with images 0"
    yield from unsupported_settings(case)
    if min(case.seq, round(case.mean_seq or case.seq)) < 2:
        yield "a sequence of one token has no next token to learn; raise seq or mean_seq"
    if hardware.type != "cuda" and case.offload != "none":
        yield f"offload {case.offload} needs a GPU with its own memory; use offload none"
    if hardware.type != "cuda" and case.optimizer.startswith("paged-"):
        yield f"optimizer {case.optimizer} needs CUDA's managed memory; use {case.optimizer.removeprefix('paged-')}"
    if uses_fsdp(case) and case.method == "qlora":
        yield "method qlora cannot be measured with sharded or offloaded weights; use sharding ddp and offload none"
    if uses_fsdp(case) and case.optimizer not in TORCH_OPTIMIZERS:
        yield f"optimizer {case.optimizer} cannot update FSDP's shards; use adamw, or sharding ddp"
    yield from TRAINERS[case.engine].refusals(case, hardware.type)


def _attention_reasons(case: Train, hardware: Hardware, architecture: Architecture) -> Iterator[str]:
    if 0 < architecture.learned_positions < case.seq:
        yield f"{case.model} has only {architecture.learned_positions} learned positions; lower seq"
    if case.attention != "eager" and lacks_sdpa(architecture):
        yield f"attention {case.attention} runs through SDPA, which cannot express {architecture.family}; use eager"
    if case.attention != "flash":
        return
    mixers = [layer.mixer for layer, _ in architecture.layers if isinstance(layer.mixer, Attention)]
    if hardware.type == "mps":
        yield "attention flash does not exist on MPS; use sdpa"
    if hardware.type == "cuda" and PRECISIONS[case.precision].activations == "fp32":
        yield f"attention flash needs 16-bit activations, which precision {case.precision} lacks; use sdpa"
    if hardware.type == "cpu" and any(mixer.dropout for mixer in mixers):
        yield f"attention flash has no dropout on a CPU, and {case.model} uses it; use sdpa"
    if hardware.type == "cuda" and (device := hardware.device()) and not device.supports("bf16"):
        yield f"attention flash needs an Ampere GPU or newer, and {device.name} is older; use sdpa"
    if windows := [mixer.window for mixer in mixers if mixer.window and mixer.window < case.seq]:
        yield f"attention flash runs through SDPA, which has no sliding window; use sdpa, or seq up to {windows[0]}"


def needs_bitsandbytes(case: Train | Generate | Op) -> bool:
    if isinstance(case, Train):
        return case.method == "qlora" or "8bit" in case.optimizer or "paged" in case.optimizer
    if isinstance(case, Generate) and (runner := runner_of(case)):
        return case.quantization in runner.bitsandbytes_formats
    return False
