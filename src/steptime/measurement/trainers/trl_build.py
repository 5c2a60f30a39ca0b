"""Builds the TRL trainer that a case describes. Whatever the case leaves open keeps TRL's own default."""

import copy
import os
from typing import Any

import huggingface_hub.constants
import torch
import trl

from steptime.measurement import models, ranks
from steptime.measurement.environment import torch_device
from steptime.measurement.train import attention_name, lora_config
from steptime.measurement.trainers.runner import uses_fsdp
from steptime.measurement.trainers.trl import OPTIM, updates_of
from steptime.measurement.trainers.trl_data import group_size, number_tokenizer, random_dataset
from steptime.spec.case import Train
from steptime.spec.dtypes import PRECISIONS

_ENDLESS = 10**9
# transformers 5.23 renamed it.
_CHECKPOINTING = (
    "activation_checkpointing" if hasattr(trl.SFTConfig, "activation_checkpointing") else "gradient_checkpointing"
)
# The weight of GRPO's KL term in the DeepSeekMath paper. Any above zero runs the reference.
_KL_WEIGHT = 0.04


def build_model(case: Train, real_weights: bool = False) -> Any:
    """As from_pretrained would leave it. FSDP takes it from the host."""
    formats = PRECISIONS[case.precision]
    device = torch.device("cpu" if uses_fsdp(case) else torch_device())
    dtype = models.DTYPES[formats.weights]
    model = models.build_skeleton(case.model, dtype, attention_name(case), real_weights=real_weights)
    models.place_outer(model, device)
    for layer in models.decoder_layers(model):
        models.place_layer(model, layer, device)
        if case.method == "qlora":
            models.quantise_layer(layer, 4, models.DTYPES[formats.activations])
    model.is_loaded_in_4bit = case.method == "qlora"
    return model


def build_trainer(case: Train, model: Any, folder: str) -> Any:
    """It trains until a callback stops it, and each epoch is one step of the case. It writes only to `folder`."""
    # Each trainer would report to the Hub. The variable of this name is read at import, which has happened by now.
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    _announce_rank(case)
    tokenizer = number_tokenizer(model.config.vocab_size)
    rows = case.gpus * case.batch * case.accumulation * updates_of(case)
    parts = {"processing_class": tokenizer, "train_dataset": random_dataset(case, rows, len(tokenizer))}
    if case.eval_batch:
        parts["eval_dataset"] = random_dataset(case, case.gpus * case.eval_batch, len(tokenizer))
    if case.method != "full":
        parts["peft_config"] = lora_config(model, case)
    trainer_type, arguments = _objective(case, _shared_arguments(case, folder))
    # Trainer would otherwise spread one process over every GPU that it can see.
    arguments._n_gpu = min(arguments.n_gpu, 1)
    copies_reference = case.method == "full" and case.reference
    if case.objective == "dpo" and copies_reference:
        parts["ref_model"] = copy.deepcopy(model)
    if case.objective == "grpo":
        parts["reward_funcs"] = _parity_reward
        if copies_reference:
            # GRPOTrainer can only load its reference from where the model came from.
            model.save_pretrained(folder)
            model.config._name_or_path = folder
    trainer = trainer_type(model, args=arguments, **parts)
    if case.compile == "layers":
        for layer in models.decoder_layers(model):
            layer.compile(dynamic=False)
    return trainer


def _announce_rank(case: Train) -> None:
    """accelerate joins the process group that exists, but reads its place in it from the environment."""
    rank, world = ranks.rank(), case.gpus
    local_rank = torch.cuda.current_device() if torch_device() == "cuda" else rank
    place = {"RANK": rank, "WORLD_SIZE": world, "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": world // case.node_count}
    for name, value in place.items():
        if world > 1:
            os.environ[name] = str(value)
        else:
            os.environ.pop(name, None)


def _shared_arguments(case: Train, folder: str) -> dict[str, Any]:
    cast = _mixed_precision(case)
    return {
        "output_dir": folder,
        "use_cpu": torch_device() == "cpu",
        "max_steps": _ENDLESS,
        "per_device_train_batch_size": case.batch,
        "per_device_eval_batch_size": case.eval_batch or 1,
        "gradient_accumulation_steps": case.accumulation,
        _CHECKPOINTING: bool(case.checkpointing),
        "optim": OPTIM[case.optimizer],
        "bf16": cast == "bf16",
        "fp16": cast == "fp16",
        "tf32": case.precision == "tf32" or None,
        "torch_compile": case.compile is True,
        "fsdp": uses_fsdp(case) or None,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _mixed_precision(case: Train) -> str | None:
    formats = PRECISIONS[case.precision]
    if formats.activations == "fp32":
        return None
    if not formats.autocast and case.method == "lora" and not case.autocast:
        return None
    # Under FSDP2 and mixed precision, accelerate would widen the weights that train to fp32.
    if not formats.autocast and case.method == "full" and uses_fsdp(case):
        return None
    return formats.activations


def _objective(case: Train, shared: dict[str, Any]) -> tuple[Any, Any]:
    """The trainer's class, and its arguments."""
    offloads = case.offload == "activations"
    if case.objective == "sft":
        config = trl.SFTConfig(max_length=case.seq, packing=case.packing, activation_offloading=offloads, **shared)
        return trl.SFTTrainer, config
    if case.objective == "dpo":
        return trl.DPOTrainer, trl.DPOConfig(max_length=case.seq, activation_offloading=offloads, **shared)
    assert case.rollouts
    return trl.GRPOTrainer, trl.GRPOConfig(
        generation_batch_size=case.rollouts,
        num_generations=group_size(case.rollouts),
        max_completion_length=case.new_tokens,
        generation_kwargs={"min_new_tokens": case.new_tokens},
        beta=_KL_WEIGHT if case.reference else 0.0,
        **shared,
    )


def _parity_reward(completion_ids: list[list[int]], **_: object) -> list[float]:
    """Costs nothing, and differs within a group, so that the gradients are not zero."""
    return [float(ids[0] % 2) for ids in completion_ids]
