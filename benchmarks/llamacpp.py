"""llama.cpp as a peer for native_cpu.py: writes GGUF files from a Llama checkpoint, and decodes through the C API.

Needs `gguf`, and `llama-cpp-python` built for this CPU (see docs/performance.md).
"""

import ctypes
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

from steptime.runtime.native.checkpoint import Checkpoint
from steptime.runtime.native.config import DecoderConfig

FILE_TYPES = {
    "BF16": llama_cpp.LLAMA_FTYPE_MOSTLY_BF16,
    "Q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0,
    "Q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0,
}

_SILENCE = llama_cpp.llama_log_callback(lambda level, text, data: None)
llama_cpp.llama_log_set(_SILENCE, None)
llama_cpp.llama_backend_init()


def build_flags() -> str:
    return f"llama-cpp-python {llama_cpp.__version__}, {llama_cpp.llama_print_system_info().decode().strip(' |')}"


def write_ggufs(config: DecoderConfig, checkpoint: Checkpoint, folder: Path) -> dict[str, Path]:
    """An F16 file, and the others made from it by llama.cpp's own quantiser. Those already in `folder` are kept."""
    folder.mkdir(parents=True, exist_ok=True)
    files, draft = {name: folder / f"{name}.gguf" for name in ("F16", *FILE_TYPES)}, folder / "draft"
    for name, path in files.items():
        if path.exists():
            continue
        if name == "F16":
            _write_f16(config, checkpoint, draft)
        else:
            params = llama_cpp.llama_model_quantize_default_params()
            params.ftype = FILE_TYPES[name]
            if llama_cpp.llama_model_quantize(bytes(files["F16"]), bytes(draft), ctypes.byref(params)):
                raise RuntimeError(f"llama.cpp could not write {name}")
        draft.rename(path)
    return files


def _shapes(config: DecoderConfig) -> dict[str, tuple[int, ...]]:
    """Of each tensor, by its name in transformers."""
    hidden, queries, keys = config.hidden, config.heads * config.head_dim, config.kv_heads * config.head_dim
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (config.mlp_width, hidden),
        "mlp.up_proj": (config.mlp_width, hidden),
        "mlp.down_proj": (hidden, config.mlp_width),
    }
    shapes = {"model.embed_tokens": (config.vocab, hidden), "model.norm": (hidden,)}
    if not config.tied:
        shapes["lm_head"] = (config.vocab, hidden)
    for index in range(len(config.windows)):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _write_f16(config: DecoderConfig, checkpoint: Checkpoint, path: Path) -> None:
    """RoPE is written without scaling, which costs no time."""
    writer, layers, half_head = gguf.GGUFWriter(path, "llama"), len(config.windows), config.head_dim // 2
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_vocab_size(config.vocab)
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.hidden)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_block_count(layers)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_layer_norm_rms_eps(config.eps)
    writer.add_rope_freq_base(float(config.frequencies[1]) ** -half_head)  # frequency i is base ** (-i / half_head)
    writer.add_tokenizer_model("none")  # every engine is given the same token ids
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, shape in _shapes(config).items():
        tensor = checkpoint.read(name, *shape)
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, transformers a head's two halves
            tensor = tensor.unflatten(0, (-1, 2, half_head)).transpose(1, 2).flatten(0, 2)
        array = (tensor.half() if tensor.dim() == 2 else tensor.float()).numpy()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def load(path: Path) -> llama_cpp.llama_model_p:
    if model := llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params()):
        return model
    raise RuntimeError(f"llama.cpp could not load {path}")


class Peer:
    """Greedy decoding with one C call and one argmax a token, bypassing the package's slower Python class."""

    def __init__(self, model: llama_cpp.llama_model_p, capacity: int, threads: int, flash_attention: bool) -> None:
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = params.n_batch = capacity
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = int(flash_attention)
        self.context = llama_cpp.llama_init_from_model(model, params)
        self.vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def generate(self, prompt: list[int], new_tokens: int, first_token) -> list[int]:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        tokens = [self._next(prompt)]
        first_token()
        for _ in range(new_tokens - 1):
            tokens.append(self._next(tokens[-1:]))
        return tokens

    def _next(self, tokens: list[int]) -> int:
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        if status := llama_cpp.llama_decode(self.context, llama_cpp.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError(f"llama_decode returned {status}")
        return int(np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self.context, -1), (self.vocab,)).argmax())
