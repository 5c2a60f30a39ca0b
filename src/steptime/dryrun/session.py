"""Turns this process into a dry run. Nothing here is undone, so it belongs in a child process."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch._dynamo  # It checks torch's functions as it loads, so it must load before they are replaced.
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from steptime.dryrun.cuda_api import pretend_cuda
from steptime.dryrun.cuda_kernels import choose_cuda_kernels
from steptime.dryrun.dispatch import DryRunMode
from steptime.dryrun.distributed import pretend_ranks
from steptime.dryrun.files import Overlay
from steptime.dryrun.libraries import patch_libraries
from steptime.dryrun.patching import Function, returning, wrap
from steptime.dryrun.placement import pretend_placement
from steptime.dryrun.recorder import StepRecorder
from steptime.dryrun.recording import DRY_RUN_VARIABLE


def record(work: Callable[[], object], recorder: StepRecorder, *, repeat: bool, gpus: int, scratch: Path) -> NoReturn:
    """Run `work`, again and again if `repeat`, until the recorder has its steps and ends the process."""
    os.environ |= {DRY_RUN_VARIABLE: "1", "CUDA_VISIBLE_DEVICES": "", "TOKENIZERS_PARALLELISM": "false"}
    # The parent's pool of threads does not survive a fork.
    torch.set_num_threads(1)
    torch.set_num_threads = returning()
    mode = DryRunMode(recorder)
    if recorder.ask("is_gpu"):
        pretend_placement(mode)
        pretend_cuda(recorder, gpus)
        _registrations = choose_cuda_kernels(recorder)
    else:
        torch.cuda.is_available = returning(False)
    torch.backends.mps.is_available = returning(False)  # type: ignore[assignment]
    pretend_ranks(recorder, gpus)
    patch_libraries(recorder)
    _follow_steps(recorder)
    Overlay(scratch).install()
    with mode:
        while True:
            done = len(recorder.steps)
            work()
            if not repeat:
                recorder.finish()
            if len(recorder.steps) == done:
                recorder.end_step()


def _follow_steps(recorder: StepRecorder) -> None:
    def call_module(call: Function, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with recorder.in_module(module, args, kwargs):
            return call(module, *args, **kwargs)

    def run_backward(run: Function, *args: Any, **kwargs: Any) -> Any:
        with recorder.backward_pass():
            return run(*args, **kwargs)

    def make_optimizer(make: Function, *args: Any, **kwargs: Any) -> None:
        recorder.has_optimizer = True
        make(*args, **kwargs)

    wrap(torch.nn.Module, "_call_impl", call_module)
    wrap(torch.autograd, "_engine_run_backward", run_backward)
    wrap(torch.optim.Optimizer, "__init__", make_optimizer)
    register_module_parameter_registration_hook(lambda *_: setattr(recorder, "building", True))
    register_optimizer_step_pre_hook(recorder.before_update)
    register_optimizer_step_post_hook(recorder.after_update)
