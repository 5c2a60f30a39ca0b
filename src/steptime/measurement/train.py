"""A runnable training step on transformers and peft."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

from steptime.graph.engines import train_engine
from steptime.graph.workloads.train.lengths import lengths_of
from steptime.measurement import models, ranks
from steptime.measurement.environment import torch_device
from steptime.measurement.flash import register_unmasked
from steptime.measurement.losses import Objective
from steptime.measurement.optimizers import Updater
from steptime.measurement.trainers.runner import uses_fsdp
from steptime.spec.case import Train
from steptime.spec.dtypes import PRECISIONS
from steptime.spec.errors import SteptimeError

# Smaller saved tensors stay on the device, as in torchtune: their copy costs more than it frees.
_MIN_OFFLOADED_BYTES = 1024


class TrainStep:
    """Call it to run one step, or one pass of the case's phase. It returns the loss, and does not wait for it.

    `support.check_supported` says which cases can be built. Those on several GPUs need a process group.
    """

    def __init__(self, case: Train, *, layers: int | None = None, real_weights: bool = False) -> None:
        self.case, self.device = case, torch.device(torch_device())
        self._formats = PRECISIONS[case.precision]
        # peft's k-bit preparation makes all that is not quantised fp32, and training then runs under autocast.
        if case.method == "qlora":
            self._formats = self._formats._replace(weights="fp32", autocast=self._formats.activations != "fp32")
        elif case.method == "lora" and case.autocast and case.precision in ("bf16", "fp16"):
            self._formats = self._formats._replace(autocast=True)
        self._lengths = lengths_of(case)
        self._sample_tokens = round(self._lengths.sample)
        self.micro_steps = case.micro_steps
        #: Real tokens in one call, over all GPUs.
        self.tokens = case.gpus * self.micro_steps * case.batch * self._lengths.real
        if self.device.type == "cuda":
            torch.backends.cuda.matmul.allow_tf32 = case.precision == "tf32"

        dtype, attention = models.DTYPES[self._formats.weights], attention_name(case)
        #: The transformers model, with any adapters in place.
        self.model = models.build_skeleton(case.model, dtype, attention, layers=layers, real_weights=real_weights)
        self.params = models.count_params(self.model)
        self._objective = self._assemble()
        trainable: list[Tensor] = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.updater = Updater(trainable, case, self.device)
        self._random = torch.Generator().manual_seed(ranks.rank())
        self.load_batches()

    def _assemble(self) -> Any:
        case, model = self.case, self.model
        models.place_outer(model, self.device)
        if case.method == "qlora":
            for layer in models.decoder_layers(model):
                models.place_layer(model, layer, self.device)
                models.quantise_layer(layer, 4, models.DTYPES[self._formats.activations])
            model.is_loaded_in_4bit = True
        if case.checkpointing:
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": False})
        objective: Any = Objective(model if case.method == "full" else _add_adapters(model, case), case.loss).train()
        shard = _sharder(case, self.device) if uses_fsdp(case) else None
        for layer in models.decoder_layers(model):
            models.place_layer(model, layer, self.device)
            _reset_adapters(layer)
            # FSDP's hooks would break one whole graph at every layer anyway.
            if case.compile == "layers" or (case.compile and shard):
                layer.compile(dynamic=False)
            if shard:
                shard(layer)
        if shard:
            shard(objective, root=True)
            return objective
        if case.gpus > 1:
            objective = DistributedDataParallel(objective, broadcast_buffers=False)
        return torch.compile(objective, dynamic=False) if case.compile is True else objective

    def load_batches(self, row_tokens: int | None = None) -> None:
        """Draw fresh random tokens for the next call."""
        length = row_tokens or self._lengths.row
        self._batches = [self._draw(self.case.batch, length) for _ in range(self.micro_steps)]

    def _draw(self, rows: int, length: int) -> dict[str, Tensor]:
        tokens = torch.randint(self.model.config.vocab_size, (rows, length), generator=self._random).to(self.device)
        if not self._lengths.ragged:
            return {"input_ids": tokens}
        positions = torch.arange(length, device=self.device).expand(rows, -1)
        if self.case.packing:
            # Positions that start again are how transformers tells packed samples apart.
            return {"input_ids": tokens, "position_ids": positions % self._sample_tokens}
        return {"input_ids": tokens, "attention_mask": (positions < self._sample_tokens).long()}

    def __call__(self) -> Tensor:
        with attention_backend(self.case):
            losses = [self._micro_step(batch, batch is self._batches[-1]) for batch in self._batches]
        if self.case.phase == "step":
            self.updater.step()
        self.updater.zero_grad()
        return losses[-1]

    def _micro_step(self, batch: dict[str, Tensor], last: bool) -> Tensor:
        if hasattr(self._objective, "set_requires_gradient_sync"):
            self._objective.set_requires_gradient_sync(
                last or train_engine(self.case.engine).scheme(self.case, self.case.gpus).reduces_always
            )
        with nullcontext() if last else getattr(self._objective, "no_sync", nullcontext)():
            with self._forward_context():
                outputs: tuple[Tensor, ...] = self._objective(**batch)
            loss = outputs[0]
            if self.case.phase != "forward":
                share = loss / self.micro_steps if self.micro_steps > 1 else loss
                self.updater.scaler.scale(share).backward()  # type: ignore[no-untyped-call]
        return loss.detach()

    def run_longest(self) -> None:
        """Run what sets the peak memory but not the step time: a batch at the cap, and an evaluation."""
        if self._lengths.row < self.case.seq:
            self.load_batches(self.case.seq)
            self()
            self.load_batches()
        if self.case.eval_batch:
            self._objective.eval()
            with torch.no_grad(), attention_backend(self.case), self._forward_context():
                self._objective(**self._draw(self.case.eval_batch, self.case.seq))
            self._objective.train()

    def tensors(self) -> list[Tensor]:
        """What stays in memory between calls."""
        return [*self.model.parameters(), *self.model.buffers(), *self.updater.tensors()]

    @contextmanager
    def _forward_context(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._formats.autocast:
                stack.enter_context(torch.autocast(self.device.type, models.DTYPES[self._formats.activations]))
            if self.case.offload == "activations":
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_to_host, _from_host))
            yield


def attention_name(case: Train) -> str:
    """transformers' attn_implementation."""
    if case.attention == "flash":
        return register_unmasked(round(lengths_of(case).sample) if case.packing else None)
    return case.attention


def attention_backend(case: Train) -> AbstractContextManager[object]:
    return sdpa_kernel(SDPBackend.FLASH_ATTENTION) if case.attention == "flash" else nullcontext()


def _add_adapters(model: Any, case: Train) -> Any:
    import peft

    # Adapters are fp32, unless the optimizer keeps an fp32 copy of them.
    in_fp32 = not PRECISIONS[case.precision].master_copy
    return peft.get_peft_model(model, lora_config(model, case), autocast_adapter_dtype=in_fp32)


def lora_config(model: Any, case: Train) -> Any:
    import peft

    targets = case.lora_targets if case.lora_targets == "all-linear" else case.lora_targets.split("+")
    names = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    # peft complains only when no target at all is found.
    if isinstance(targets, list) and (unknown := [name for name in targets if name not in names]):
        raise SteptimeError(f"lora_targets names {unknown[0]}, which {case.model} does not have")
    return peft.LoraConfig(
        r=case.lora_rank,
        lora_alpha=2 * case.lora_rank,
        lora_dropout=case.lora_dropout,
        target_modules=targets,
        use_dora=case.dora,
        modules_to_save=case.modules_to_save.split("+") if case.modules_to_save else None,
        task_type="CAUSAL_LM",
    )


def _reset_adapters(layer: Any) -> None:
    """Placing a layer gave its adapters the base model's random weights; peft starts B at zero."""
    for module in layer.modules():
        if hasattr(module, "reset_lora_parameters"):
            module.reset_lora_parameters("default", True)


def _sharder(case: Train, device: torch.device) -> Any:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

    mesh = init_device_mesh(device.type, (case.gpus,))
    offloaded = case.offload == "parameters"
    policy = CPUOffloadPolicy(pin_memory=device.type == "cuda") if offloaded else OffloadPolicy()

    def shard(module: nn.Module, root: bool = False) -> None:
        # ZeRO-2 keeps whole weights until backward. The root's are needed again at once.
        keep = root or (case.sharding == "zero2" and not offloaded)
        fully_shard(module, mesh=mesh, reshard_after_forward=not keep, offload_policy=policy)

    return shard


def _to_host(tensor: Tensor) -> tuple[Tensor, torch.device]:
    """Unlike torch's save_on_cpu, this leaves the weights that backward needs where they are."""
    if isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
        return tensor.detach(), tensor.device
    if tensor.nbytes < _MIN_OFFLOADED_BYTES or 0 in tensor.stride():
        return tensor.detach(), tensor.device
    copy = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
    return copy.copy_(tensor.detach(), non_blocking=tensor.is_cuda), tensor.device


def _from_host(saved: tuple[Tensor, torch.device]) -> Tensor:
    return saved[0].to(saved[1], non_blocking=True)
