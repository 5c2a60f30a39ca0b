"""Changes what libraries would do that a dry run must not: load or save weights, compile, or start workers."""

import os
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter

from steptime.dryrun import huggingface
from steptime.dryrun.kernels import by_bytes
from steptime.dryrun.patching import Function, PatchOnImport, rebind, returning, wrap
from steptime.dryrun.recorder import StepRecorder
from steptime.dryrun.recording import OperatorCall
from steptime.dryrun.shapes import tensors_in
from steptime.spec.errors import SteptimeError

_COMPILED = "torch.compile is priced as eager code, with no kernels fused, so time and memory err high."


def patch_libraries(recorder: StepRecorder) -> None:
    os.environ |= {"WANDB_MODE": "disabled", "COMET_MODE": "DISABLED", "DISABLE_MLFLOW_INTEGRATION": "TRUE"}
    # Inside torch.save, so that it holds under any name that the function was imported by.
    wrap(torch.serialization, "_open_zipfile_writer", lambda _, file: nullcontext(_save_nothing(recorder, file)))
    torch.serialization._save = torch.serialization._legacy_save = returning()
    wrap(torch, "load", _load_lazily)
    torch.compile = partial(_stay_eager, recorder)
    torch.jit._state.disable()
    wrap(DataLoader, "_get_iterator", _iterate_here)
    PatchOnImport(
        {
            "safetensors": lambda _: rebind("safetensors", "serialize_file", partial(_save_no_tensors, recorder)),
            "safetensors.torch": partial(_patch_safetensors, recorder),
            "triton.runtime.jit": lambda module: wrap(module.JITFunction, "run", partial(_launch_triton, recorder)),
            "triton.runtime.autotuner": _skip_autotuning,
            "torch.distributed.checkpoint": _skip_distributed_saves,
            "torch.distributed.fsdp": _refuse_fsdp,
            "deepspeed": lambda module: setattr(module, "initialize", _refusal("DeepSpeed", "zero3")),
            **huggingface.patches(recorder),
        }
    ).install()


def _save_nothing(recorder: StepRecorder, file: Any) -> Any:
    """An empty file in the scratch folder lets the script rename or list what it thinks it saved."""
    recorder.assume("Checkpoints were not written, and the time to save them is not counted.")
    if isinstance(file, str | os.PathLike):
        Path(file).write_bytes(b"")


def _load_lazily(load: Function, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Mapped from the file, large tensors are never read."""
    if isinstance(f, str | os.PathLike):
        with Path(f).open("rb") as file:
            kwargs["mmap"] = torch.serialization._is_zipfile(file)
    return load(f, "cpu", *args, **kwargs)


def _save_no_tensors(recorder: StepRecorder, tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
    _save_nothing(recorder, filename)


def _patch_safetensors(recorder: StepRecorder, module: Any) -> None:
    module.save_file = module.save_model = partial(_save_no_tensors, recorder)
    wrap(module, "load_file", lambda load, filename, *args, **kwargs: load(filename))


def _stay_eager(recorder: StepRecorder, model: Any = None, **options: Any) -> Any:
    if model is None:
        return partial(_stay_eager, recorder, **options)
    if options.get("disable"):
        return model
    if isinstance(model, torch.nn.Module):
        recorder.warn(_COMPILED)
        # Scripts reach the model inside a compiled one by this name.
        model.__dict__["_orig_mod"] = model
        return model

    def call(*args: Any, **kwargs: Any) -> Any:
        recorder.warn(_COMPILED)
        return model(*args, **kwargs)

    return call


def _iterate_here(_: Function, loader: DataLoader[Any]) -> Any:
    """Workers could not hand back fake tensors."""
    loader.num_workers, loader.pin_memory, loader.timeout = 0, False, 0
    return _SingleProcessDataLoaderIter(loader)


def _launch_triton(recorder: StepRecorder, _: Function, kernel: Any, *args: Any, **kwargs: Any) -> None:
    stream = by_bytes(tensors_in([args, *kwargs.values()]))
    recorder.launch(OperatorCall(f"{kernel.fn.__name__} (Triton)", (stream,), modelled=False))


def _skip_autotuning(module: Any) -> None:
    module.Autotuner.run = lambda tuner, *args, **kwargs: tuner.fn.run(*args, **kwargs)


def _skip_distributed_saves(module: Any) -> None:
    module.save = module.save_state_dict = returning()


def _refusal(library: str, sharding: str) -> Function:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise SteptimeError(
            f"{library} cannot be dry-run; use `predict train --gpus N --sharding {sharding}`, or turn it off to"
            " price one GPU's compute"
        )

    return refuse


def _refuse_fsdp(module: Any) -> None:
    module.FullyShardedDataParallel.__init__ = _refusal("FSDP", "fsdp")
    rebind("torch", "fully_shard", _refusal("FSDP", "fsdp"))
