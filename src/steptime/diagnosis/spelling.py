"""How each training tool spells a setting."""

from collections.abc import Mapping

from steptime.spec.errors import flag

# A key is a setting, or setting=value where the value changes the spelling. {} stands for the value.
_TRAINER = {
    "batch": "per_device_train_batch_size: {}",
    "accumulation": "gradient_accumulation_steps: {}",
    "workers": "dataloader_num_workers: {}",
    "logging": "logging_steps: {}",
    "evaluating": "eval_strategy: steps, eval_steps: {}",
    "saving": "save_strategy: steps, save_steps: {}",
    "packing=true": "data_collator=DataCollatorWithFlattening()",
    "checkpointing=false": "gradient_checkpointing: false",
    "optimizer=adamw-fused": "optim: adamw_torch_fused",
    "attention=sdpa": "attn_implementation: sdpa",
    "precision=amp-bf16": "bf16: true",
    "precision=amp-fp16": "fp16: true",
    "sharding=ddp": "remove fsdp and deepspeed",
    "sharding=zero2": "deepspeed: a config with zero_optimization.stage 2",
    "offload=none": "turn off offloading",
}
_SPELLINGS = {
    "trainer": _TRAINER,
    "trl": _TRAINER | {"packing=true": "packing: true"},
    "llama-factory": _TRAINER
    | {
        "packing=true": "neat_packing: true",
        "checkpointing=false": "disable_gradient_checkpointing: true",
        "attention=sdpa": "flash_attn: sdpa",
    },
    "axolotl": _TRAINER
    | {
        "batch": "micro_batch_size: {}",
        "evaluating": "eval_steps: {}",
        "saving": "save_steps: {}",
        "packing=true": "sample_packing: true",
        "optimizer=adamw-fused": "optimizer: adamw_torch_fused",
    },
    "ms-swift": _TRAINER | {"packing=true": "packing: true", "attention=sdpa": "attn_impl: sdpa"},
    "torchtune": {
        "batch": "batch_size: {}",
        "accumulation": "gradient_accumulation_steps: {}",
        "packing=true": "dataset.packed: true",
        "checkpointing=false": "enable_activation_checkpointing: false",
        "optimizer=adamw-fused": "optimizer.fused: true",
    },
    "pytorch": {
        "batch": "DataLoader(batch_size={})",
        "accumulation": "{} micro-batches in a step",
        "workers": "DataLoader(num_workers={}, pin_memory=True)",
        "optimizer=adamw-fused": "AdamW(fused=True)",
        "precision=amp-bf16": 'torch.autocast("cuda", torch.bfloat16)',
    },
}


def spell(tool: str, changes: Mapping[str, object]) -> str:
    """`tool` is a name such as "TRL 1.20". What it has no known key for is given as steptime's own flag."""
    spellings = _SPELLINGS.get(tool.lower().partition(" ")[0], {})
    words = []
    for name, value in changes.items():
        text = str(value).lower()
        fallback = flag(name) + " {}"
        words.append((spellings.get(f"{name}={text}") or spellings.get(name, fallback)).format(text))
    return ", ".join(words)
