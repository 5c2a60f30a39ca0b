"""IBM Research's fine-tuning runs (LLMFineTuningBench), made with ado's SFTTrainer experiments."""

from collections.abc import Collection, Iterator
from functools import partial

from steptime.formats.importing import Importing, imported
from steptime.formats.table import Row, Table
from steptime.spec.dtypes import TORCH_DTYPE_NAMES
from steptime.spec.errors import SteptimeError
from steptime.spec.result import Result

NAME = "IBM fine-tuning runs"

# The table does not log these. They are the experiments' defaults: IBM/ado, plugins/actuators/sfttrainer.
_SET_UP = {"host": "ibm-ado", "precision": "bf16", "accumulation": 4, "attention": "flash", "optimizer": "adamw"}
# The experiments predate transformers 5, so their fsdp is FSDP1.
_TRANSFORMERS_VERSION = "4.45"
_LORA = {"lora_rank": 4, "lora_dropout": 0.05}
# These two are GPT-BigCode models. The others adapt q_proj and v_proj.
_FUSED_QKV = ("granite-13b", "granite-20b")
# At 0.70 of its speed in every group, v2.1.0 pays for one more forward pass than v2.0.0.
_WITHOUT_CHECKPOINTING = "v2.0.0"


def recognises(columns: Collection[str]) -> bool:
    return "dataset_tokens_per_second" in columns and "number_gpus" in columns


def read(table: Table, importing: Importing) -> Iterator[Result]:
    importing.note("assumed IBM's set-up: bf16, 4 accumulation steps, FSDP1, FlashAttention, AdamW, LoRA rank 4")
    return importing.each(table, partial(_result, importing))


def _result(importing: Importing, row: Row) -> Result:
    row.require("method", "number_gpus", "batch_size", "tokens_per_sample")
    gpus, global_batch, seq = row.whole("number_gpus"), row.whole("batch_size"), row.whole("tokens_per_sample")
    if not gpus or not global_batch or global_batch % gpus:
        raise SteptimeError(f"the global batch of {global_batch} does not split over {gpus} GPUs")
    method, model, experiment = row.keyword("method"), row.text("model_name"), row.text("experiment")
    version = row.text("version") or (experiment and experiment.rpartition("-")[2])
    found = {
        "model": model,
        "device": row.text("gpu_model"),
        "gpus": gpus,
        "nodes": row.whole("number_nodes"),
        "method": method,
        "precision": TORCH_DTYPE_NAMES.get(row.keyword("torch_dtype") or ""),
        "batch": global_batch // gpus,
        "seq": seq,
    }
    name = f"{model or 'model'} {method} batch {global_batch // gpus} seq {seq}"
    if method in ("full", "lora") and row.keyword("fast_kernels") in (None, "0", "0.0", "none", "false"):
        case = importing.case_or_custom("train", name, ("model", "device"), found, _set_up(found, version, importing))
    else:
        importing.note("runs with GPTQ or fused kernels are only tracked, since no training case describes them")
        case = importing.case("custom", {"name": f"{name} fused", "device": found["device"], "gpus": gpus})
    tags = {"version": version, "experiment": experiment, "train_runtime_s": row.number("train_runtime", "s")}
    if row.flag("is_valid") is False:
        return imported(case, {}, tags, status="error", message="out of memory, or an illegal memory access")
    if row.keyword("dataset_tokens_per_second") == "oom":
        return imported(case, {}, tags, status="oom", fits=False)
    row.require("dataset_tokens_per_second")
    return imported(case, {"tokens_per_s": row.number("dataset_tokens_per_second", "tokens/s")}, tags, fits=True)


def _set_up(found: dict[str, str | int | None], version: str | None, importing: Importing) -> dict[str, object]:
    assumed: dict[str, object] = {**_SET_UP, "checkpointing": version != _WITHOUT_CHECKPOINTING}
    assumed["engine_version"] = _TRANSFORMERS_VERSION
    if version == _WITHOUT_CHECKPOINTING:
        importing.note(f"assumed checkpointing except in {version}, whose speed shows that it had none")
    if found["gpus"] != 1:
        assumed["sharding"] = "fsdp"
    if found["method"] == "lora":
        targets = "c_attn+c_proj" if str(found["model"]).startswith(_FUSED_QKV) else "q_proj+v_proj"
        assumed |= {**_LORA, "lora_targets": targets}
    return assumed
