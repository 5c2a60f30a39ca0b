"""The training objective, with the three ways from hidden states to a loss."""

from collections.abc import Callable, Iterator
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from steptime.graph.blocks.loss import LOSS_CHUNK_TOKENS

_IGNORED = -100


class Objective(nn.Module):
    """Token ids in, mean next-token loss out. DDP and FSDP wrap this, so their hooks see the whole loss."""

    def __init__(self, model: Any, loss: str) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, input_ids: Tensor, **layout: Tensor) -> tuple[Tensor, ...]:
        """The loss, then any logits: a training loop's outputs hold them until backward has ended.

        `layout` is a padded batch's attention_mask, or a packed one's position_ids.
        """
        inputs = {"input_ids": input_ids, "use_cache": False, **layout}
        # Trainer evaluates with whole logits, whichever loss it trains with.
        if self.loss == "plain" or not self.training:
            outputs = self.model(**inputs, labels=input_ids)
            return outputs.loss, outputs.logits
        hidden = self.model.get_decoder()(**inputs).last_hidden_state.flatten(0, 1)
        labels = functional.pad(input_ids[:, 1:], (0, 1), value=_IGNORED).flatten()
        return (self._loss_in_chunks(hidden, labels) / (input_ids.numel() - len(input_ids)),)

    # Compiling would unroll the loop, and could hold every chunk's logits at once.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _loss_in_chunks(self, hidden: Tensor, labels: Tensor) -> Tensor:
        if self.loss == "chunked":
            chunks = _chunks(hidden, labels, LOSS_CHUNK_TOKENS)
            return torch.stack([checkpoint(self._chunk_loss, *chunk, use_reentrant=False) for chunk in chunks]).sum()
        weights = [weight for weight in self.model.get_output_embeddings().parameters() if weight.requires_grad]
        rows = fused_chunk_tokens(len(hidden), hidden.shape[1], self.model.config.vocab_size)
        return _FusedLoss.apply(self._chunk_loss, rows, hidden, labels, *weights)  # type: ignore[no-any-return,no-untyped-call]

    def _chunk_loss(self, hidden: Tensor, labels: Tensor) -> Tensor:
        logits, config = self.model.get_output_embeddings()(hidden), self.model.config
        if cap := getattr(config, "final_logit_softcapping", None):
            logits = torch.tanh(logits / cap) * cap
        if (divisor := getattr(config, "logits_scaling", 1)) != 1:
            logits = logits / divisor
        return functional.cross_entropy(logits.float(), labels, ignore_index=_IGNORED, reduction="sum")


def fused_chunk_tokens(tokens: int, hidden: int, vocab: int) -> int:
    """Liger's rule: a power of two, so that a chunk's logits are about as large as all the hidden states."""
    chunks = ceil(vocab / hidden)
    return 1 << (ceil(tokens / chunks) - 1).bit_length()


def _chunks(hidden: Tensor, labels: Tensor, rows: int) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(torch.split(hidden, rows), torch.split(labels, rows), strict=True)


class _FusedLoss(torch.autograd.Function):
    """Liger's fused linear cross-entropy in plain torch: each chunk's gradients are taken in the forward pass."""

    @staticmethod
    def forward(
        ctx: Any, chunk_loss: Callable[..., Tensor], rows: int, hidden: Tensor, labels: Tensor, *weights: Tensor
    ) -> Tensor:
        total = torch.zeros((), device=hidden.device)
        gradients = [torch.empty_like(hidden), *map(torch.zeros_like, weights)]
        for (chunk, targets), slot in zip(_chunks(hidden, labels, rows), torch.split(gradients[0], rows), strict=True):
            with torch.enable_grad():
                leaf = chunk.detach().requires_grad_()
                loss = chunk_loss(leaf, targets)
                parts = torch.autograd.grad(loss, [leaf, *weights])
            total += loss.detach()
            slot.copy_(parts[0])
            for index in range(1, len(parts)):
                gradients[index] += parts[index]
            del parts
        ctx.gradients = gradients
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden, *weights = (gradient.mul_(scale) for gradient in ctx.gradients)
        del ctx.gradients
        return None, None, hidden, None, *weights
