"""Turns other projects' whole training and generation runs into cases. docs/accuracy.md names each source."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from public_tables import read

from steptime import SteptimeError
from steptime.calibration.suite import PublicRun, PublicTable
from steptime.spec.case import CASE_TYPES

#: MPT's width, layers and heads.
MPT_SIZES = {
    "125m": (768, 12, 12), "350m": (1024, 24, 16), "760m": (1536, 24, 12), "1b": (2048, 24, 16), "3b": (2560, 32, 20),
    "7b": (4096, 32, 32), "13b": (5120, 40, 40), "30b": (7168, 48, 56), "70b": (8192, 80, 64),
}  # fmt: skip
ARGONNE_MODELS = {
    "Qwen/Qwen2-7B": "qwen2-7b", "Qwen/Qwen2-72B": "qwen2.5-72b", "huggyllama/llama-7b": "llama-7b",
    "meta-llama/Llama-2-7b-hf": "llama-2-7b", "meta-llama/Llama-2-70b-hf": "llama-2-70b",
    "meta-llama/Meta-Llama-3-8B": "llama-3-8b", "meta-llama/Meta-Llama-3-70B": "llama-3-70b",
    "mistralai/Mistral-7B-v0.1": "mistral-7b", "mistralai/Mixtral-8x7B-v0.1": "mixtral-8x7b",
}  # fmt: skip


def data(reader: Callable[[Path], Iterable[PublicRun]], **options: Any) -> PublicTable:
    """A table under FOLDER/data. `options` are those of `PublicTable`."""
    return PublicTable(lambda folder: reader(folder / "data"), **options)


def run(kind: str, metrics: dict[str, float], **fields: Any) -> PublicRun:
    try:
        return PublicRun(kind, CASE_TYPES[kind](**fields), metrics)
    except SteptimeError:
        return PublicRun(kind, None, metrics)


def ibm_excerpts(folder: Path) -> Iterator[PublicRun]:
    """Runs on PCIe cards, and of Mistral-7B, set up as IBM's other runs were. The batch is global."""
    devices = {"NVIDIA-H100-PCIe": "h100-pcie", "NVIDIA-A100-80GB-PCIe": "a100-pcie-80gb"}
    for row in read(folder / "ibm-finetuning" / "throughput_excerpt.csv"):
        gpus, model = int(row["number_gpus"]), row["model_name"].removesuffix("-v0.1")
        targets = "c_attn+c_proj" if model == "granite-13b-v2" else "q_proj+v_proj"
        adapters = {"lora_rank": 4, "lora_targets": targets, "lora_dropout": 0.05} if row["method"] == "lora" else {}
        yield run(
            "train",
            {"tokens_per_s": float(row["dataset_tokens_per_second"])},
            model=model,
            device=devices.get(row["gpu_model"], "a100-sxm-80gb"),
            engine_version="4.45",
            method=row["method"],
            gpus=gpus,
            batch=int(row["batch_size"]) // gpus,
            seq=row["tokens_per_sample"],
            accumulation=4,
            checkpointing=True,
            attention="flash",
            optimizer="adamw",
            **adapters,
        )


def cs336(folder: Path) -> Iterator[PublicRun]:
    """The course's models on an RTX 5090, after five warm-up steps. Its FWD+BWD includes the optimizer."""
    common = {"device": "rtx-5090", "batch": 4, "precision": "fp32", "attention": "eager", "optimizer": "adamw"}
    for row in read(folder / "cs336" / "rtx5090_steps.csv"):
        for label, phase in {"FWD": "forward", "FWD+BWD": "step"}.items():
            if row["Warmup Steps"] == "5" and row[f"Status {label}"] == "OK":
                metrics = {"step_ms": 1e3 * float(row[f"Avg/Step(s) {label}"])}
                model = f"cs336-{row['Config'].lower()}"
                yield run("train", metrics, model=model, seq=row["Seq Len"], phase=phase, **common)


def mpt_pretraining(folder: Path) -> Iterator[PublicRun]:
    """MosaicML's runs on 8 to 512 GPUs, with MPT described as a GPT-2 of its size."""
    devices = {"h100_80gb": "h100-sxm", "a100_80gb": "a100-sxm-80gb", "a100_40gb": "a100-sxm-40gb"}
    for row in read(folder / "llm-foundry" / "mpt_training.csv"):
        yield run(
            "train",
            {"tokens_per_s": float(row["Throughput (T/s)"])},
            model=str(Path(_mpt_configs().name) / f"mpt-{row['Model']}.json"),
            device=devices[row["GPU"]],
            engine_version="4.33",
            gpus=row["# GPUs"],
            precision="fp8" if row["Precision"] == "amp_fp8" else "mixed-bf16",
            batch=row["MicroBatchSize"],
            seq=row["SeqLen (T)"],
            accumulation=row["GradAccum"],
            sharding="fsdp" if row["Sharding Strategy"] == "FULL_SHARD" else "zero2",
            checkpointing=row["Activation Checkpointing"].lower() == "true",
            attention="flash",
            loss="fused",
        )


@cache
def _mpt_configs() -> TemporaryDirectory[str]:
    """The folder lasts until the program ends."""
    folder = TemporaryDirectory()
    for size, (width, layers, heads) in MPT_SIZES.items():
        config = {"model_type": "gpt2", "n_embd": width, "n_layer": layers, "n_head": heads, "vocab_size": 50368}
        config |= {
            "n_positions": 2048,
            "activation_function": "gelu",
            "attn_pdrop": 0,
            "resid_pdrop": 0,
            "embd_pdrop": 0,
        }
        (Path(folder.name) / f"mpt-{size}.json").write_text(json.dumps(config))
    return folder


def argonne(folder: Path) -> Iterator[PublicRun]:
    """Engines of 2024, of unstated version and format, on cards of unstated size. vLLM on H100 is a case table."""
    devices = {"H100": "h100-sxm", "A100": "a100-sxm-40gb", "GH200": "gh200", "MI300X": "mi300x", "MI250": "mi250"}
    engines = {"vLLM": "vllm", "TensorRT-LLM": "trtllm"}
    for row in read(folder / "llm-inference-bench" / "all_results.csv.gz"):
        card, length = row["Hardware"].split()[1], row["Input Output Length"]
        if (card, row["Framework"]) != ("H100", "vLLM"):
            yield run(
                "generate",
                {"total_ms": 1e3 * float(row["Latency"])},
                model=ARGONNE_MODELS.get(row["Model"]),
                device=devices[card],
                engine=engines.get(row["Framework"], row["Framework"]),
                gpus=row["Num of Hardware"],
                precision="fp16",
                batch=row["Batch Size"],
                prompt=length,
                new_tokens=length,
            )


def splitwise(folder: Path) -> Iterator[PublicRun]:
    """An early server of unstated version. A third of the runs are on power-capped cards."""
    for row in read(folder / "splitwise" / "perf_model.csv"):
        yield run(
            "generate",
            {"ttft_ms": float(row["prompt_time"]), "tpot_ms": float(row["token_time"])},
            model=row["model"].replace("llama2", "llama-2"),
            device="a100-sxm-80gb" if row["hardware"].startswith("a100") else "h100-sxm",
            gpus=row["tensor_parallel"],
            precision="fp16",
            batch=row["batch_size"],
            prompt=row["prompt_size"],
            new_tokens=row["token_size"],
        )
