"""GGUF files for tests, laid out as llama.cpp's converter writes them, and real llama.cpp's account of them."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from math import prod
from pathlib import Path

import gguf
import numpy as np
import pytest

MIB = 2**20
#: Where .ci/run installs llama.cpp.
INSTALLED = Path(__file__).resolve().parents[2] / ".venv" / "llama.cpp" / "bin"
_MODEL_TYPES = {"qwen3": "qwen3", "qwen3moe": "qwen3_moe", "gemma3": "gemma3_text"}


@dataclass(frozen=True)
class Shape:
    family: str = "llama"
    layers: int = 8
    hidden: int = 256
    width: int = 768
    heads: int = 8
    kv_heads: int = 2
    head_dim: int = 32
    vocab: int = 512
    tied: bool = False
    experts: int = 0
    window: int = 0

    def tensors(self):
        """Names and shapes, with the inputs last."""
        hidden, queries, keys = self.hidden, self.heads * self.head_dim, self.kv_heads * self.head_dim
        layer = {"attn_norm": (hidden,), "attn_q": (queries, hidden), "attn_k": (keys, hidden)}
        layer |= {"attn_v": (keys, hidden), "attn_output": (hidden, queries), "ffn_norm": (hidden,)}
        suffix, copies = ("_exps", (self.experts,)) if self.experts else ("", ())
        layer |= {f"ffn_{name}{suffix}": (*copies, self.width, hidden) for name in ("gate", "up")}
        layer[f"ffn_down{suffix}"] = (*copies, hidden, self.width)
        if self.experts:
            layer["ffn_gate_inp"] = (self.experts, hidden)
        if self.family != "llama":
            layer |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (self.head_dim,))
        if self.family == "gemma3":
            layer |= dict.fromkeys(("post_attention_norm", "post_ffw_norm"), (hidden,))
        shapes = {"token_embd": (self.vocab, hidden), "output_norm": (hidden,)}
        shapes |= {} if self.tied else {"output": (self.vocab, hidden)}
        shapes |= {f"blk.{number}.{name}": shape for number in range(self.layers) for name, shape in layer.items()}
        return {f"{name}.weight": shape for name, shape in shapes.items()}

    def write_config(self, path):
        """The same model, as transformers describes it."""
        as_llama = "mixtral" if self.experts else "mistral" if self.window else "llama"
        config = {
            "model_type": as_llama if self.family == "llama" else _MODEL_TYPES[self.family],
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.width,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "vocab_size": self.vocab,
            "tie_word_embeddings": self.tied,
            "max_position_embeddings": 32768,
        }
        if self.experts:
            count = "num_local_experts" if self.family == "llama" else "num_experts"
            config |= {count: self.experts, "num_experts_per_tok": 2, "moe_intermediate_size": self.width}
        if self.window:
            config["sliding_window"] = self.window
        path.write_text(json.dumps(config))
        return path

    def write(self, path, *, tokens=(), **options):
        """In 16 bits. The weights are zeros, left as a hole in the file, so even a large model takes no disk."""
        writer = gguf.GGUFWriter(path, self.family, **options)
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
        writer.add_block_count(self.layers)
        writer.add_context_length(32768)
        writer.add_embedding_length(self.hidden)
        writer.add_feed_forward_length(self.width)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_dim)
        writer.add_value_length(self.head_dim)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_vocab_size(self.vocab)
        writer.add_tokenizer_model("none")
        if tokens:
            writer.add_token_list(tokens)
            writer.add_token_scores([0.0] * len(tokens))
        if self.experts:
            writer.add_expert_count(self.experts)
            writer.add_expert_used_count(2)
            writer.add_expert_feed_forward_length(self.width)
        if self.window:
            writer.add_sliding_window(self.window)
        for name, shape in self.tensors().items():
            dtype = np.dtype(np.float32 if len(shape) == 1 or "gate_inp" in name else np.float16)
            writer.add_tensor_info(name, shape, dtype, prod(shape) * dtype.itemsize)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for file, tensors in zip(writer.fout, writer.tensors, strict=True):
            file.truncate(sum(-(-size // 32) * 32 for size in (file.tell(), *(one.nbytes for one in tensors.values()))))
        first = Path(writer.fout[0].name)
        writer.close()
        return first


def tool(name):
    found = shutil.which(name, path=f"{os.environ['PATH']}{os.pathsep}{INSTALLED}")
    if not found:
        pytest.skip("llama.cpp is not installed")
    return found


def run_tool(name, *arguments):
    """Returns its log."""
    done = subprocess.run([tool(name), *map(str, arguments)], capture_output=True, timeout=120, check=False)
    log = (done.stdout + done.stderr).decode(errors="replace")
    assert done.returncode == 0, log[-2000:]
    return log


def logged_buffers(path, context, *flags):
    """The bytes of the cache and of the compute buffer, from a run of one token."""
    log = run_tool("llama-batched-bench", "-m", path, "-c", context, "-npp", 1, "-ntg", 1, "-t", 1, "-v", *flags)
    cache = sum(map(float, re.findall(r"llama_kv_cache: size = +([\d.]+) MiB", log)))
    return cache * MIB, float(re.findall(r"compute buffer size = +([\d.]+) MiB", log)[0]) * MIB
