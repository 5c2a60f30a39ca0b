"""Turns other projects' kernel timings into cases. docs/accuracy.md names each source and its licence."""

import csv
import gzip
from collections.abc import Iterator
from math import prod
from pathlib import Path

from steptime import Op
from steptime.calibration.suite import PublicRun

Row = dict[str, str]

LLAMA_HIDDEN, LLAMA_MLP, LLAMA_KV, LLAMA_VOCAB = 4096, 14336, 1024, 128256
#: Llama-3.1-8B's projections as (n, k), under the names of transformers and of vLLM.
PROJECTIONS = {
    "q_proj": (LLAMA_HIDDEN, LLAMA_HIDDEN),
    "k_proj": (LLAMA_KV, LLAMA_HIDDEN),
    "qkv_proj": (LLAMA_HIDDEN + 2 * LLAMA_KV, LLAMA_HIDDEN),
    "gate_proj": (LLAMA_MLP, LLAMA_HIDDEN),
    "gate_up_proj": (2 * LLAMA_MLP, LLAMA_HIDDEN),
    "down_proj": (LLAMA_HIDDEN, LLAMA_MLP),
    "lm_head": (LLAMA_VOCAB, LLAMA_HIDDEN),
}
# Eager timings below this are mostly the launch from Python.
SHORTEST_EAGER_MS = 0.3
SUSTAINED_PRODUCTS = 6e11


def read(path: Path) -> list[Row]:
    with gzip.open(path, "rt") if path.suffix == ".gz" else path.open(newline="") as file:
        return list(csv.DictReader(file))


def thin(rows: list[Row], count: int) -> list[Row]:
    return [rows[place * len(rows) // count] for place in range(count)] if len(rows) > count else rows


def brief(rows: list[Row]) -> list[Row]:
    """In longer kernels the GB200 falls to 0.65 times the rate of a B200, which has less power. That is its host."""
    return [row for row in rows if float(row["latency"]) < 0.6]


def timed(time_us: float, **fields: object) -> PublicRun:
    return PublicRun("op", Op(**fields), {"time_us": time_us})


def aiconfigurator(data: Path) -> Iterator[PublicRun]:
    """GB200; fp8 GEMMs large enough to hide the kernel that quantises their input; and the longest 16-bit ones."""
    folder = data / "aiconfigurator"
    common = {"host": "nvidia", "backend": "sglang"}
    for system, device in {"h100_sxm": "h100-sxm", "h200_sxm": "h200-sxm", "b200_sxm": "b200", "l40s": "l40s"}.items():
        rows = read(folder / system / "gemm_fp8_fp4.csv.gz")
        for row in rows:
            shape = {size: int(row[size]) for size in "mnk"}
            if row["gemm_dtype"] == "fp8" and shape["n"] >= 4096 and shape["k"] >= 2048 and shape["m"] >= 512:
                yield timed(1e3 * float(row["latency"]), op="gemm", device=device, precision="fp8", **shape, **common)
        # Only these last long enough to show the rate under the power limit, at which whole steps run.
        for row in read(folder / system / "gemm_fp16.csv.gz"):
            if prod(int(row[size]) for size in "mnk") > SUSTAINED_PRODUCTS:
                yield timed(
                    1e3 * float(row["latency"]), op="gemm", device=device, **{s: row[s] for s in "mnk"}, **common
                )
    common["device"] = "gb200"
    for row in thin(brief(read(folder / "gb200" / "gemm_fp16.csv.gz")), 500):
        yield timed(1e3 * float(row["latency"]), op="gemm", m=row["m"], n=row["n"], k=row["k"], **common)
    for name in ("context", "generation"):
        for row in thin(brief(read(folder / "gb200" / f"{name}_attention.csv.gz")), 250):
            keys = int(row["isl"]) + int(row["step"])
            shape = {"heads": row["num_heads"], "kv_heads": row["num_key_value_heads"], "head_dim": row["head_dim"]}
            shape |= {"batch": row["batch_size"], "q_len": keys if name == "context" else 1, "kv_len": keys}
            yield timed(1e3 * float(row["latency"]), op="attention", **shape, **common)
    for row in read(folder / "gb200" / "nccl.csv.gz"):
        if row["nccl_dtype"] == "half" and row["op_name"] != "alltoall":
            shape = {"op": row["op_name"], "gpus": row["num_gpus"], "bytes": 2 * int(row["message_size"])}
            yield timed(1e3 * float(row["latency"]), **shape, **(common | {"backend": "nccl"}))


def llmservingsim(data: Path) -> Iterator[PublicRun]:
    """Llama-3.1-8B's layers on consumer and workstation cards. Weights are cold, as in a real pass."""
    folder = data / "llmservingsim"
    for card, device in {"RTX3090": "rtx-3090", "A6000": "rtx-a6000"}.items():
        rows = [row for row in read(folder / f"{card}_llama-3.1-8b_v0_layers.csv") if row["layer_name"] in PROJECTIONS]
        for row in thin(rows, 47 if card == "RTX3090" else 199):
            n, k = PROJECTIONS[row["layer_name"]]
            yield timed(
                float(row["latency(ns)"]) / 1e3, op="gemm", device=device, host="kaist", m=row["input"], n=n, k=k
            )
    for card, device in {"RTX4090": "rtx-4090", "RTXPRO6000": "rtx-pro-6000"}.items():
        common = {"device": device, "host": "kaist"}
        for row in thin(read(folder / f"{card}_llama-3.1-8b_dense.csv"), 450):
            layer, tokens, time_us = row["layer"], row["tokens"], float(row["time_us"])
            if layer in PROJECTIONS:
                yield timed(time_us, op="gemm", m=tokens, n=PROJECTIONS[layer][0], k=PROJECTIONS[layer][1], **common)
            elif layer == "act_fn" and int(tokens) <= 256:
                yield timed(time_us, op="swiglu", backend="vllm", rows=tokens, cols=LLAMA_MLP, **common)
        for row in read(folder / f"{card}_llama-3.1-8b_attention.csv"):
            queries, sequences = int(row["prefill_chunk"]), int(row["n_decode"])
            keys = queries + int(row["kv_prefill"]) if queries else int(row["kv_decode"]) + 1
            shape = {"batch": sequences or 1, "q_len": queries or 1, "kv_len": keys, "heads": 32, "kv_heads": 8}
            yield timed(float(row["time_us"]), op="attention", backend="vllm", head_dim=128, **shape, **common)


def neusight(data: Path) -> Iterator[PublicRun]:
    """fp32 without tensor cores, from Pascal to Hopper. In its linear layers N is the input width."""
    folder = data / "neusight"
    names = {"add": "add", "mul": "mul", "relu": "relu", "gelu": "gelu", "softmax": "softmax", "ln": "layer_norm"}
    tables = {"test_linear.csv.gz": 120, "test_elem.csv.gz": 50, "test_softmax.csv": 25, "test_ln.csv": 25}
    for table, count in tables.items():
        by_device: dict[str, list[Row]] = {}
        for row in read(folder / table):
            if row["OPName"] in (*names, "linear") and float(row["Latency"]) > SHORTEST_EAGER_MS:
                by_device.setdefault(row["Device"], []).append(row)
        for device, rows in by_device.items():
            for row in thin(rows, count):
                if row["OPName"] == "linear":
                    shape = {"op": "gemm", "m": row["M"], "n": row["K"], "k": row["N"]}
                else:
                    shape = {"op": names[row["OPName"]], "rows": row["B"], "cols": row["H"]}
                yield timed(1e3 * float(row["Latency"]), device=device, host="neusight", precision="fp32", **shape)


def vidur(data: Path) -> Iterator[PublicRun]:
    """GEMMs on the A40, residual additions on three cards, and all-reduce across bridged pairs."""
    folder = data / "vidur"
    for card, device in {"a40": "a40", "a100": "a100-sxm-80gb", "h100": "h100-sxm"}.items():
        common = {"device": device, "host": "vidur", "precision": "fp16"}
        for row in (
            row for size in ("7b", "70b") for row in thin(read(folder / f"{card}_Llama-2-{size}-hf_mlp.csv"), 40)
        ):
            tokens, hidden = row["num_tokens"], int(row["n_embd"])
            width = int(row["n_expanded_embd"]) // int(row["num_tensor_parallel_workers"])
            # Smaller additions found their input in L2, where the layer before had left it.
            shapes = {"add": {"op": "add", "rows": tokens, "cols": hidden}} if int(tokens) * hidden > 2e7 else {}
            if card == "a40":
                shapes["mlp_up_proj"] = {"op": "gemm", "m": tokens, "n": 2 * width, "k": hidden}
                shapes["mlp_down_proj"] = {"op": "gemm", "m": tokens, "n": hidden, "k": width}
            for name, shape in shapes.items():
                yield timed(1e3 * float(row[f"time_stats.{name}.median"]), **shape, **common)
    for row in thin(
        [row for row in read(folder / "h100_pairwise_nvlink_all_reduce.csv") if int(row["size"]) > 2**22], 80
    ):
        shape = {"op": "all_reduce", "backend": "nccl", "gpus": row["num_workers"], "bytes": row["size"]}
        yield timed(1e3 * float(row["time_stats.all_reduce.median"]), device="h100-nvl", host="vidur", **shape)
