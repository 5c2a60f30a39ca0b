"""Makes Hugging Face's libraries build models from their configs alone, and neither save nor upload them."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from steptime.dryrun.patching import Function, rebind, returning, wrap
from steptime.dryrun.recorder import StepRecorder
from steptime.spec.errors import SteptimeError

_HUB_WRITERS = ("create_commit", "upload_file", "upload_folder", "upload_large_folder", "create_branch", "delete_repo")


def patches(recorder: StepRecorder) -> dict[str, Callable[[Any], None]]:
    return {
        "transformers.utils.import_utils": _forget_devices,
        "accelerate.state": lambda module: module.AcceleratorState._reset_state(reset_partial_state=True),
        "transformers.modeling_utils": partial(_patch_models, recorder),
        "transformers.tokenization_utils_base": _patch_tokenizers,
        "transformers.dynamic_module_utils": _refuse_remote_code,
        "transformers.trainer": partial(_patch_trainer, recorder),
        "huggingface_hub.hf_api": _stop_uploads,
        "peft.peft_model": lambda module: setattr(module.PeftModel, "save_pretrained", returning()),
    }


def _forget_devices(module: Any) -> None:
    """The parent process may already have asked, and been told that there is no GPU."""
    for name, function in vars(module).items():
        if name.startswith("is_torch_") and hasattr(function, "cache_clear"):
            function.cache_clear()


def _patch_models(recorder: StepRecorder, module: Any) -> None:
    model = module.PreTrainedModel
    model.from_pretrained = classmethod(_from_config_alone)
    model.save_pretrained = lambda *args, **kwargs: recorder.assume("save_pretrained wrote nothing.")
    # There are no values to draw.
    model.initialize_weights = returning()
    wrap(model, "_check_and_adjust_attn_implementation", partial(_without_flash_package, recorder))


def _from_config_alone(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
    name, config = pretrained_model_name_or_path, kwargs.pop("config", None)
    dtype = kwargs.pop("dtype", None) or kwargs.pop("torch_dtype", None) or "auto"
    device_map, quantized = kwargs.pop("device_map", None), kwargs.pop("quantization_config", None)
    chosen = {key: kwargs.pop(key) for key in ("attn_implementation", "experts_implementation") if kwargs.get(key)}
    if config is None or isinstance(config, str):
        config, _ = cls.config_class.from_pretrained(config or name, return_unused_kwargs=True, **kwargs)
    quantized = quantized or getattr(config, "quantization_config", None)
    if dtype == "auto":
        dtype = config.dtype or torch.get_default_dtype()
    config.name_or_path = name
    model = cls._from_config(config, dtype=getattr(torch, dtype) if isinstance(dtype, str) else dtype, **chosen)
    if quantized:
        _quantize(model, quantized)
        device_map = device_map or "cuda"
    places = device_map.values() if isinstance(device_map, dict) else [device_map]
    if torch.cuda.is_available() and any(str(place) not in ("None", "cpu", "meta", "disk") for place in places):
        torch.nn.Module.to(model, "cuda")
    return model.eval()


def _quantize(model: Any, settings: Any) -> None:
    """Swap in bitsandbytes' layers, which pack their weights as they move to the device."""
    given = settings if isinstance(settings, dict) else settings.to_dict()
    if not given.get("load_in_4bit"):
        raise SteptimeError("of quantised weights, only bitsandbytes' 4-bit ones can be dry-run")
    from bitsandbytes.nn import Linear4bit, Params4bit
    from transformers import BitsAndBytesConfig

    settings = BitsAndBytesConfig.from_dict(given)
    packing = {
        "compress_statistics": settings.bnb_4bit_use_double_quant,
        "quant_type": settings.bnb_4bit_quant_type,
        "quant_storage": settings.bnb_4bit_quant_storage,
    }
    for name, linear in list(model.named_modules()):
        if type(linear) is torch.nn.Linear and linear is not model.get_output_embeddings():
            shape = linear.in_features, linear.out_features
            packed = Linear4bit(*shape, False, settings.bnb_4bit_compute_dtype, device="meta", **packing)
            packed.weight, packed.bias = Params4bit(linear.weight.data, module=packed, **packing), linear.bias
            model.set_submodule(name, packed)
    model.is_loaded_in_4bit = model.is_quantized = True
    model.quantization_method, model.config.quantization_config = settings.quant_method, settings
    model.hf_quantizer = SimpleNamespace(is_trainable=True, is_qat_trainable=False, quantization_config=settings)


def _without_flash_package(
    recorder: StepRecorder, check: Function, model: Any, attn_implementation: Any, *args: Any, **kwargs: Any
) -> Any:
    if "flash" in str(attn_implementation):
        attn_implementation = "sdpa" if model._supports_sdpa else "eager"
        recorder.warn(
            f"The flash-attn package is priced as {attn_implementation} attention. That errs high for padded or"
            " packed batches, and for sliding windows."
        )
    return check(model, attn_implementation, *args, **kwargs)


def _patch_tokenizers(module: Any) -> None:
    module.PreTrainedTokenizerBase.save_pretrained = returning(())


def _refuse_remote_code(module: Any) -> None:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise SteptimeError("the model needs code from its own repository, which is never run")

    def resolve(trusted: Any, name: str, has_local_code: bool, has_remote_code: bool, *args: Any, **kw: Any) -> bool:
        if has_remote_code and not has_local_code:
            refuse()
        return False

    rebind("transformers", "resolve_trust_remote_code", resolve)
    module.get_class_in_module = refuse


def _patch_trainer(recorder: StepRecorder, module: Any) -> None:
    def train(original: Function, trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """A step costs the same wherever the run resumes, and loading the checkpoint would read its weights."""
        recorder.uses_trainer = True
        trainer.args.resume_from_checkpoint = None
        return original(trainer, None, *args, **kwargs)

    wrap(module.Trainer, "train", train)
    module.Trainer._save_checkpoint = lambda *args, **kwargs: recorder.assume("Trainer wrote no checkpoint.")


def _stop_uploads(module: Any) -> None:
    def create_repo(*args: Any, repo_id: str = "", **kwargs: Any) -> Any:
        return SimpleNamespace(repo_id=repo_id or next(arg for arg in args if isinstance(arg, str)))

    for name, replacement in (dict.fromkeys(_HUB_WRITERS, returning()) | {"create_repo": create_repo}).items():
        setattr(module.HfApi, name, replacement)
        for package in ("huggingface_hub", "transformers"):
            rebind(package, name, replacement)
