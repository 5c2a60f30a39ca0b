"""Dry runs of four models outside the catalogue, beside real runs on this machine's CPU.

    steptime calibrate && python benchmarks/dry_run/local.py [ROUNDS]

The models take their steps in turn, so that a change in the machine's speed touches all alike. ROUNDS = 0 compares
only the memory.
"""

import statistics
import sys
import time

import torch
import transformers
from torch import nn
from torch.nn import functional

import steptime
from steptime.measurement.memory import cpu_tensor_peak
from steptime.reporting.tables import Format, write_rows


class GptBlock(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm1, self.norm2 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class Gpt(nn.Module):
    def __init__(self, vocab=8192, width=384, layers=6, heads=6, context=256):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(GptBlock(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, input_ids, labels):
        x = self.tokens(input_ids) + self.positions(torch.arange(input_ids.shape[1]))
        logits = functional.linear(self.norm(self.blocks(x)), self.tokens.weight)
        return (functional.cross_entropy(logits.flatten(0, 1), labels.flatten()),)


def images(batch):
    return {"pixel_values": torch.randn(batch, 3, 224, 224), "labels": torch.randint(2, (batch,))}


def text(batch, seq):
    return {"input_ids": torch.randint(8192, (batch, seq)), "labels": torch.randint(8192, (batch, seq))}


def vit_small():
    config = transformers.ViTConfig(hidden_size=384, num_attention_heads=6, intermediate_size=1536)
    return transformers.ViTForImageClassification(config), images(4)


def resnet_50():
    return transformers.ResNetForImageClassification(transformers.ResNetConfig()), images(4)


def t5_small():
    return transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0)), text(2, 128)


def hand_written_gpt():
    return Gpt(), text(4, 256)


class Training:
    """Builds its model in the first step, so that a dry run never holds real weights."""

    def __init__(self, build):
        self.build, self.model = build, None

    def __call__(self):
        if self.model is None:
            self.model, self.batch = self.build()
            self.optimizer = torch.optim.AdamW(self.model.train().parameters())
        self.model(**self.batch)[0].backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def peak_bytes(self):
        state = [tensor for values in self.optimizer.state.values() for tensor in values.values()]
        return cpu_tensor_peak(self, [*self.model.parameters(), *self.model.buffers(), *self.batch.values(), *state])


def main():
    runs = {build.__name__: Training(build) for build in (vit_small, resnet_50, t5_small, hand_written_gpt)}
    predicted = {name: steptime.predict_step(run, device="local") for name, run in runs.items()}
    rows, times = {}, {name: [] for name in runs}
    for name, run in runs.items():
        run()
        peak = run.peak_bytes()
        error = predicted[name].peak_memory_bytes / peak - 1
        rows[name] = {"model": name, "peak_memory_bytes": peak, "memory error": f"{error:+.1%}"}
    for _ in range(int(sys.argv[1] if sys.argv[1:] else 5)):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            times[name].append(1e3 * (time.perf_counter() - start))
            measured = statistics.median(times[name])
            rows[name] |= {"step_ms": measured, "time error": f"{predicted[name].step_ms / measured - 1:+.0%}"}
    write_rows(list(rows.values()), Format.MARKDOWN)


if __name__ == "__main__":
    main()
