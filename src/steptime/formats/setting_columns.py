"""Columns in which other tools state a setting that changes the answer, such as `tp_size` or `zero_stage`.

Ignoring such a column would give the answer for another case, so it either sets a field or is an error.
"""

from collections.abc import Collection, Iterable
from math import prod
from typing import Any

from steptime.formats.table import Row
from steptime.spec.errors import SteptimeError
from steptime.spec.other_names import AXES, parallel_axis

#: By the field that states the same thing, whether or not every kind has it. Their values need not be ours.
_OTHER_SETTINGS = {
    "tensor_parallel": ("mp", "mp_size", "model_parallel", "model_parallel_size", "etp", "expert_tensor_parallel_size"),
    "context_parallel": ("sp_size", "sequence_parallel_size", "sequence_parallel_degree", "ulysses_size"),
    "sequence_parallel": ("sp", "sequence_parallel", "sequence_parallelism"),
    "virtual_stages": ("vp", "vpp", "virtual_stages", "virtual_pipeline_model_parallel_size"),
    "sharding": ("zero", "zero_stage", "deepspeed", "deepspeed_stage", "fsdp", "sharding_strategy", "parallelism"),
    "gpus": ("ngpus", "ngpu", "num_gpu", "num_devices", "devices", "gpus_per_node", "nproc_per_node"),
    "batch": ("global_batch", "global_batch_size", "gbs", "mbs", "train_batch_size", "num_seqs"),
    "seq": ("max_length", "max_seq_len", "cutoff_len", "sequence_len", "block_size"),
    "prompt": ("isl", "input_length"),
    "new_tokens": ("osl", "output_length", "max_tokens", "gen_len"),
    "method": ("lora", "qlora", "use_lora", "peft", "use_peft", "adapter", "finetuning_type"),
    "precision": ("fp16", "fp8", "mixed_precision", "amp"),
    "quantization": ("quant", "quantize", "quantized", "quantization_bit", "bits", "load_in_4bit", "load_in_8bit"),
    "kv_dtype": ("kv_cache_dtype",),
    "attention": ("flash_attention", "flash_attn", "use_flash_attention", "attn_implementation"),
    "checkpointing": ("recompute", "activation_recompute", "recompute_granularity", "grad_checkpointing"),
    "offload": ("cpu_offload", "offload_optimizer", "offload_param", "cpu_offload_gb"),
    "compile": ("torch_compile",),
    "fused_kernels": ("liger", "use_liger", "use_liger_kernel"),
    "memory_utilization": ("gpu_memory_utilization", "mem_fraction_static"),
    "max_len": ("max_model_len",),
    "speculative_tokens": ("num_speculative_tokens", "speculative_tokens", "speculative_model", "draft_model"),
    "beam search": ("num_beams", "beam_width", "best_of"),
}
_FIELD_OF = {column: field for field, columns in _OTHER_SETTINGS.items() for column in columns}
_OFF = frozenset(("false", "no", "off", "none", "nan", "0", "0.0"))
# For these, a count of 1 is the plain case too.
_OFF_AT_ONE = frozenset((*AXES, "virtual_stages", "gpus", "parallelism", "beam search"))


def is_setting(column: str) -> bool:
    return column in _FIELD_OF or "parallel" in column or parallel_axis(column) is not None


def apply_settings(row: Row, columns: Iterable[str], fields: dict[str, Any], own: Collection[str]) -> None:
    """Adds to `fields` what the row's setting `columns` state, or raises. `own` are the fields of the row's kind."""
    degrees: dict[str, tuple[str, int]] = {}
    for column in columns:
        if row.keyword(column) in _OFF:
            continue
        if (axis := parallel_axis(column)) is None:
            _check_restated(row, column, fields, own)
        elif degree := row.whole(column):
            if fields.get(axis, degree) != degree or degrees.setdefault(axis, (column, degree))[1] != degree:
                raise SteptimeError(f"{column} is {degree}, but another column gives a different {axis}; remove one")
            if axis in own:
                fields[axis] = degree
    for axis, (column, degree) in degrees.items():
        if axis not in own:
            _apply_through_gpus(axis, column, degree, fields)


def _apply_through_gpus(axis: str, column: str, degree: int, fields: dict[str, Any]) -> None:
    """Each kind spreads its `gpus` over one axis that has no field: replicas in training, and shards in generation."""
    kind = fields["kind"]
    if axis != {"train": "data_parallel", "generate": "tensor_parallel"}.get(kind):
        if degree > 1:
            raise SteptimeError(
                f"{column} is {degree}, but {axis.replace('_', ' ')}ism is not modelled for {kind};"
                f" to keep it as a mere tag, rename it tag_{column}"
            )
        return
    # Experts are spread over GPUs that the other axes count already.
    gpus = degree * prod(fields.get(name, 1) for name in ("tensor_parallel", "pipeline_parallel", "context_parallel"))
    if fields.setdefault("gpus", gpus) != gpus:
        raise SteptimeError(f"{column} is {degree}, which makes {gpus} GPUs, but gpus is {fields['gpus']}")


def _check_restated(row: Row, column: str, fields: dict[str, Any], own: Collection[str]) -> None:
    field = _FIELD_OF.get(column, "parallelism")
    if field in fields or (field in _OFF_AT_ONE and row.keyword(column) in ("1", "1.0")):
        return
    if field == "quantization" and fields.get("method") == "qlora":
        return
    problem = f"state it in the column {field}" if field in own else f"it is not modelled for {fields['kind']}"
    raise SteptimeError(
        f"{column} would change the answer: {problem}. To keep it as a mere tag, rename it tag_{column}"
    )
