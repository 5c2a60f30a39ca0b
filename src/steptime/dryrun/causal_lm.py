"""A plain training loop over a model of transformers, for a family that steptime has no graph for."""

import json
import tempfile
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from steptime.dryrun.process import RunLimits, UserCode, dry_run
from steptime.dryrun.recording import Recording, Target
from steptime.spec.case import Train
from steptime.spec.dtypes import PRECISIONS
from steptime.spec.errors import SteptimeError, either

# What the loop honours, with the values that it can, or None for any.
_HONOURED: dict[str, tuple[str, ...] | None] = {
    **dict.fromkeys(("model", "name", "device", "memory_gb", "host", "gpus", "nodes", "price", "phase", "attention")),
    **dict.fromkeys(("batch", "seq", "accumulation", "checkpointing", "autocast", "tokens", "samples", "epochs")),
    **dict.fromkeys(("lora_rank", "lora_targets", "lora_dropout")),
    "method": ("full", "lora"),
    "precision": ("fp32", "tf32", "fp16", "bf16", "amp-bf16", "amp-fp16"),
    "optimizer": ("adamw", "adamw-fused", "sgd"),
    "sharding": ("ddp",),
}
_NOT_RUN = ("name", "device", "memory_gb", "host", "nodes", "price", "tokens", "samples", "epochs")


def can_dry_run(config: dict[str, Any]) -> bool:
    """Whether the installed transformers has this model's code."""
    if not (find_spec("torch") and find_spec("transformers")):
        return False
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return config.get("model_type") in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def record_training(case: Train, config: dict[str, Any], target: Target) -> Recording:
    usual = Train(model=case.model).effective()
    for name, value in case.effective().items():
        allowed = _HONOURED.get(name, (usual.get(name, Train.model_fields[name].default),))
        if allowed is not None and value not in allowed:
            choices = f"; use {either(map(str, allowed))}" if name in _HONOURED else "; leave it out"
            lacked = f"{name} {str(value).lower()}"
            raise SteptimeError(f"{config['model_type']} is predicted only by a dry run, which lacks {lacked}{choices}")
    fields = {name: value for name, value in case.given().items() if name not in _NOT_RUN}
    return _record(json.dumps(fields), json.dumps(config), target)


@lru_cache(maxsize=16)
def _record(fields: str, config: str, target: Target) -> Recording:
    """Remembered, since an answer and its explanation are asked for one after the other."""
    case = Train(**json.loads(fields))
    # Imported before the fork, so that a sweep pays for it once.
    import transformers.modeling_utils  # noqa: F401

    code = UserCode(
        f"the dry run of {case.model}",
        _TrainingLoop(case, json.loads(config)),
        repeat=True,
        hint="Check that the config is whole, and that transformers can train it",
        timeout_hint="some recurrent models run Python for each token, so try a shorter --seq",
    )
    return dry_run(code, target, RunLimits(steps=1, gpus=case.gpus))


class _TrainingLoop:
    def __init__(self, case: Train, config: dict[str, Any]) -> None:
        self._case, self._config = case, config
        self._model: Any = None

    def __call__(self) -> None:
        import torch

        case, device = self._case, "cuda" if torch.cuda.is_available() else "cpu"
        formats = PRECISIONS[case.precision]
        dtypes = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
        if self._model is None:
            self._build(dtypes[formats.weights], device)
        for micro_step in range(1, case.micro_steps + 1):
            self._model.require_backward_grad_sync = micro_step == case.micro_steps
            ids = torch.randint(3, 16, (case.batch, case.seq)).to(device)
            with torch.autocast(device, dtypes[formats.activations], enabled=formats.autocast or case.autocast):
                outputs = self._model(input_ids=ids, labels=ids, use_cache=False)
            if case.phase != "forward":
                outputs.loss.backward()
            del outputs
        if case.phase == "step":
            self._optimizer.step()
        self._model.zero_grad()

    def _build(self, dtype: Any, device: str) -> None:
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        case, options = self._case, {}
        if "attention" in case.model_fields_set:
            options["attn_implementation"] = (
                case.attention if case.attention in ("sdpa", "eager") else "flash_attention_2"
            )
        if case.precision == "tf32":
            torch.set_float32_matmul_precision("high")
        with tempfile.TemporaryDirectory() as folder:
            # Only transformers' own reader knows how its files spell values such as infinity.
            Path(folder, "config.json").write_text(json.dumps(self._config), encoding="utf-8")
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False, **options)
        model = model.to(device).train()
        if case.checkpointing:
            (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
        if case.method == "lora":
            import peft

            targets = case.lora_targets if case.lora_targets == "all-linear" else case.lora_targets.split("+")
            adapters = peft.LoraConfig(r=case.lora_rank, target_modules=targets, lora_dropout=case.lora_dropout)
            model = peft.get_peft_model(model, adapters)
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        if case.optimizer == "sgd":
            self._optimizer: Any = torch.optim.SGD(trained)
        else:
            self._optimizer = torch.optim.AdamW(trained, fused=case.optimizer == "adamw-fused" or None)
        if case.gpus > 1:
            torch.distributed.init_process_group()
            model = torch.nn.parallel.DistributedDataParallel(model)
        self._model = model
