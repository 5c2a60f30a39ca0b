"""Runs the first rank of a data-parallel job alone, and records what it would exchange with the others."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed

from steptime.dryrun.patching import Function, rebind, wrap
from steptime.dryrun.recorder import StepRecorder
from steptime.dryrun.recording import GRADIENT_REDUCTION, OperatorCall
from steptime.dryrun.shapes import map_tensors, tensors_in
from steptime.dryrun.storages import label
from steptime.ops.collective import Collective
from steptime.spec.case import GPUS_PER_NODE
from steptime.spec.errors import SteptimeError

#: Each function, with the collective that prices it. None has no cost model of its own, and goes as an all-gather.
_COLLECTIVES = {
    "all_reduce": "all_reduce", "all_gather": "all_gather", "all_gather_into_tensor": "all_gather",
    "reduce_scatter": "reduce_scatter", "reduce_scatter_tensor": "reduce_scatter",
    **dict.fromkeys(("broadcast", "reduce", "gather", "scatter", "all_to_all", "all_to_all_single", "send", "recv")),
}  # fmt: skip

# DistributedDataParallel's default bucket_cap_mb.
_BUCKET_BYTES = 25 * 2**20


def pretend_ranks(recorder: StepRecorder, gpus: int) -> None:
    if gpus > 1:
        os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(gpus), "MASTER_ADDR": "127.0.0.1"}
        os.environ |= {"LOCAL_WORLD_SIZE": str(min(gpus, GPUS_PER_NODE)), "MASTER_PORT": "29500"}
    wrap(distributed, "init_process_group", partial(_init_fake_group, recorder, gpus))
    for name in _COLLECTIVES:
        wrap(distributed, name, partial(_exchange, recorder, name))
    for name in ("spawn", "start_processes"):
        rebind("torch.multiprocessing", name, partial(_run_first_rank, gpus))
    if recorder.ask("is_gpu"):
        wrap(torch.nn.DataParallel, "forward", partial(_on_one_gpu, gpus))
    distributed.barrier = lambda *args, **kwargs: recorder.sync()
    distributed.broadcast_object_list = lambda *args, **kwargs: None
    distributed.all_gather_object = _gather_copies
    rebind("torch", "DistributedDataParallel", type("DistributedDataParallel", (_Replica,), {"recorder": recorder}))


def _run_first_rank(gpus: int, fn: Function, args: Any = (), nprocs: int = 1, *_: Any, **__: Any) -> None:
    """New processes would train for real."""
    if nprocs != gpus:
        raise SteptimeError(f"the code starts {nprocs} ranks; give --gpus {nprocs}")
    fn(0, *args)


def _on_one_gpu(gpus: int, _: Function, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    if gpus > 1:
        raise SteptimeError("DataParallel over several GPUs cannot be dry-run; use DistributedDataParallel, or one GPU")
    moved = {name: map_tensors(Tensor.cuda, value) for name, value in kwargs.items()}
    return wrapper.module(*map_tensors(Tensor.cuda, args), **moved)


def _init_fake_group(recorder: StepRecorder, gpus: int, init: Function, *args: Any, **kwargs: Any) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if gpus == 1:
        recorder.warn("The code is distributed, and ran as the only rank. Give --gpus to price its communication.")
    init("fake", store=FakeStore(), rank=0, world_size=gpus)


def _collective(kind: str, size_bytes: float, gpus: int) -> Collective:
    return Collective(kind, size_bytes, gpus, -(-gpus // GPUS_PER_NODE))


class _FinishedWork:
    def wait(self, *args: Any) -> bool:
        return True

    def get_future(self) -> Any:
        future: Any = torch.futures.Future()
        future.set_result(None)
        return future


def _exchange(recorder: StepRecorder, name: str, _: Function, *args: Any, **kwargs: Any) -> _FinishedWork:
    operands = [tensors_in(value) for value in (*args, *kwargs.values())]
    size_bytes = max(sum(tensor.nbytes for tensor in tensors) for tensors in operands)
    gpus, kind = distributed.get_world_size(kwargs.get("group")), _COLLECTIVES[name]
    if gpus > 1:
        kernel = _collective(kind or "all_gather", size_bytes, gpus)
        recorder.launch(OperatorCall(name, (kernel,), modelled=kind is not None))
    if kind == "all_gather":
        # Every rank is taken to hold what this one does.
        outputs, (mine,) = [tensors for tensors in operands if tensors][:2]
        with torch.no_grad():
            for output in outputs:
                output.view(-1, mine.numel()).copy_(mine.reshape(1, -1))
    return _FinishedWork()


def _gather_copies(object_list: list[Any], obj: Any, *args: Any, **kwargs: Any) -> None:
    object_list[:] = [obj] * len(object_list)


class _Replica(torch.nn.Module):
    """DistributedDataParallel's costs: buckets as large as the gradients, reduced as the backward pass fills them."""

    recorder: StepRecorder

    def __init__(self, module: torch.nn.Module, *args: Any, gradient_as_bucket_view: bool = False, **_: Any) -> None:
        super().__init__()
        self.module, self.require_backward_grad_sync = module, True
        trained = [weight for weight in module.parameters() if weight.requires_grad]
        self._buckets = [] if gradient_as_bucket_view else [torch.empty_like(weight) for weight in trained]
        label(self._buckets, "buffers")
        self._filled_bytes, self._first = 0, trained[0]
        for weight in trained:
            weight.register_post_accumulate_grad_hook(self._fill)  # type: ignore[no-untyped-call]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._reduces = self.require_backward_grad_sync and distributed.get_world_size() > 1
        return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def _fill(self, weight: Tensor) -> None:
        if self._reduces:
            self._filled_bytes += weight.nbytes
            if self._filled_bytes >= _BUCKET_BYTES or weight is self._first:
                kernel = _collective("all_reduce", self._filled_bytes, distributed.get_world_size())
                self.recorder.launch(OperatorCall(GRADIENT_REDUCTION, (kernel,)))
                self._filled_bytes = 0
