"""The weight update: the optimizer, its fp32 master copy, loss scaling, offloading and ZeRO-1."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from steptime.measurement.environment import synchronize
from steptime.spec.case import Train
from steptime.spec.dtypes import PRECISIONS

LEARNING_RATE = 1e-4
# GradScaler's usual start overflows for some steps, and a skipped step would be timed as a fast one.
_LOSS_SCALE = 256.0


class Updater:
    def __init__(self, weights: list[Tensor], case: Train, device: torch.device) -> None:
        formats = PRECISIONS[case.precision]
        self._weights, self._offloaded = weights, case.offload == "optimizer"
        self._owners = _partition(weights, case.gpus) if case.gpus > 1 and case.sharding == "zero1" else {}
        owned = [weight for weight in weights if not self._owners or self._owners[weight] == dist.get_rank()]
        #: The fp32 tensor that the optimizer updates in each weight's place.
        self.masters = {
            weight: self._master(weight)
            for weight in owned
            if self._offloaded or (formats.master_copy and weight.dtype != torch.float32)
        }
        # Pinned, so that gradients leave the GPU at the link's full speed.
        self._landing = {
            weight: torch.empty(master.shape, dtype=weight.dtype, pin_memory=device.type == "cuda")
            for weight, master in self.masters.items()
            if self._offloaded
        }
        self.optimizer = _optimizer([self.masters.get(weight, weight) for weight in owned], case)
        scaled = formats.activations == "fp16" and (formats.autocast or formats.master_copy)
        # The scale must lie where the update runs: torch would read its copy to the host without waiting for it.
        home = "cpu" if case.offload in ("optimizer", "parameters") else device.type
        self.scaler = torch.amp.GradScaler(home, init_scale=_LOSS_SCALE, enabled=scaled)
        if scaled:
            # It is created on the device of the first tensor that it scales.
            self.scaler.scale(torch.ones((), device=home))

    def _master(self, weight: Tensor) -> Tensor:
        shard = local(weight).detach()
        return shard.to("cpu" if self._offloaded else shard.device, torch.float32, copy=True).requires_grad_()

    @torch.no_grad()
    def step(self) -> None:
        self._load_gradients()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        for weight, master in self.masters.items():
            local(weight).copy_(master)
            master.grad = None
        sent = [dist.broadcast(weight.data, owner, async_op=True) for weight, owner in self._owners.items()]
        for transfer in filter(None, sent):
            transfer.wait()

    def _load_gradients(self) -> None:
        gradients = {weight: local(weight.grad) for weight in self.masters if weight.grad is not None}
        if self._offloaded:
            for weight, gradient in gradients.items():
                gradients[weight] = self._landing[weight].copy_(gradient, non_blocking=True)
            synchronize()
        for weight, gradient in gradients.items():
            self.masters[weight].grad = gradient.float()

    def zero_grad(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def tensors(self) -> list[Tensor]:
        """What the update keeps between steps."""
        return [*self.masters.values(), *state_tensors(self.optimizer)]


def state_tensors(optimizer: Any) -> list[Tensor]:
    return [value for state in optimizer.state.values() for value in state.values() if isinstance(value, Tensor)]


def local(tensor: Any) -> Tensor:
    """This rank's shard of a tensor that FSDP has split, or the tensor itself."""
    shard: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return shard


def _partition(weights: list[Tensor], ranks: int) -> dict[Tensor, int]:
    """Each weight's owner: largest first, to the rank that holds least, as in ZeroRedundancyOptimizer."""
    loads, owners = [0] * ranks, {}
    for weight in sorted(weights, key=Tensor.numel, reverse=True):
        owners[weight] = owner = loads.index(min(loads))
        loads[owner] += weight.numel()
    return owners


def _optimizer(weights: list[Tensor], case: Train) -> Any:
    # AdamW's usual 1e-8 is zero in fp16, and dividing by it would fill the weights with NaN.
    eps = 1e-4 if any(weight.dtype == torch.float16 for weight in weights) else 1e-8
    if case.optimizer in ("adamw", "adamw-fused"):
        # Left to itself, torch takes the foreach kernels on CUDA and a plain loop elsewhere.
        return torch.optim.AdamW(weights, LEARNING_RATE, eps=eps, fused=case.optimizer == "adamw-fused" or None)
    if case.optimizer == "sgd":
        return torch.optim.SGD(weights, LEARNING_RATE)
    if case.optimizer == "adafactor":
        from transformers.optimization import Adafactor

        return Adafactor(weights, LEARNING_RATE, scale_parameter=False, relative_step=False)
    import bitsandbytes as bnb

    return (bnb.optim.AdamW8bit if case.optimizer == "adamw-8bit" else bnb.optim.PagedAdamW8bit)(weights, LEARNING_RATE)
