"""A test of llama-bench as a generation case, which can be predicted and so calibrates."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path, PureWindowsPath

from steptime.formats.importing import Importing, present
from steptime.spec.case import Case
from steptime.spec.device import catalogue_devices
from steptime.spec.engines import GGUF_ENGINE
from steptime.spec.errors import SteptimeError
from steptime.spec.gguf_types import FILE_TYPES, PUBLISHERS_MIXES, usual_spelling
from steptime.spec.other_names import catalogue_name

#: A test's settings under the names that llama-bench's JSON gives them, in lower case but for the file's name.
Test = Mapping[str, str]

# Any other value of these changes the work in a way that is not modelled.
_MODELLED = {
    "split_mode": ("layer", "none"),
    "no_kv_offload": ("0",),
    "no_op_offload": ("0",),
    "embeddings": ("0",),
    "tensor_buft_overrides": ("none",),
    "tensor_split": ("0.00", "0"),
    "fit_target": ("0",),
}
#: Our name for each of llama-bench's backends.
BACKENDS = {"cuda": "cuda", "rocm": "rocm", "hip": "rocm", "vulkan": "vulkan", "metal": "metal", "mtl": "metal"}
_SIZES = {"small": "s", "medium": "m", "large": "l"}
# GGUF holds a few values that transformers does not, such as rotary frequencies.
_PARAMS_TOLERANCE = 2e-6


def generation_case(importing: Importing, name: str, test: Test) -> Case | None:
    """None, with a note that says why, for a test that can only be tracked."""
    try:
        return importing.case("generate", _fields(importing, test) | {"name": name})
    except SteptimeError as error:
        importing.note(f"only for tracking, since {error}")
        return None


def _count(test: Test, key: str, usual: int = 0) -> int:
    try:
        return int(test.get(key, usual))
    except ValueError:
        raise SteptimeError(f"{key} is not a whole number") from None


def _fields(importing: Importing, test: Test) -> dict[str, object]:
    for key, values in _MODELLED.items():
        if test.get(key, values[0]) not in values:
            raise SteptimeError(f"{key} {test[key]} is not modelled")
    if test.get("type_k") != test.get("type_v"):
        raise SteptimeError("keys and values of different types are not modelled")
    prompt, generated, depth = (_count(test, key) for key in ("n_prompt", "n_gen", "n_depth"))
    if prompt and generated:
        raise SteptimeError("a -pg test does not time its two parts apart")
    model, backend = _model(importing, test), _backend(test)
    fields: dict[str, object] = {
        "engine": GGUF_ENGINE,
        "engine_version": test.get("build_number") and f"b{test['build_number']}",
        "model": None if "model" in importing.defaults else model,
        "backend": backend,
        "quantization": _file_type(importing, test),
        "weights_bytes": test.get("model_size"),
        # Each token of a tg test is a pass of its own, so the first one is a prompt of one token.
        "prompt": depth + (prompt or 1),
        "prefix_tokens": depth or None,
        "new_tokens": generated or 1,
        "attention": "eager" if test.get("flash_attn", "0") in ("0", "off") else "flash",
        "ubatch": min((_count(test, key) for key in ("n_ubatch", "n_batch") if key in test), default=None),
        "kv_dtype": None if test.get("type_k") == "f16" else test.get("type_k"),
    }
    return present(fields | _hardware(importing, test, backend) | _offload(test, model, backend))


def _model(importing: Importing, test: Test) -> str:
    """The user's, or else the catalogue's with just as many parameters, or else the file if it is here."""
    if "model" in importing.defaults:
        return str(importing.defaults["model"])
    file = test.get("model_filename", "")
    if name := _catalogue_model(_count(test, "model_n_params"), PureWindowsPath(file).name.lower()):
        importing.note(f"the model is taken to be {name}, which has as many parameters; --model names another")
        return name
    if file.lower().endswith(".gguf") and Path(file).is_file():
        return str(Path(file).resolve())
    raise SteptimeError("the model is unknown; to calibrate on it too, give --model")


@cache
def _catalogue_model(params: int, file_name: str) -> str | None:
    # Every import loads this module, and few need the models.
    from steptime.spec.models.catalogue import catalogue_names
    from steptime.spec.models.load import load_architecture

    models = ((name, load_architecture(name)) for name in (catalogue_names() if params else ()))
    equal = [name for name, model in models if abs(model.params / params - 1) < _PARAMS_TOLERANCE]
    # Releases of one shape run alike, and the file's name may say which this is.
    return min(
        equal,
        key=lambda name: (name not in file_name, -(load_architecture(name).context or 0), len(name)),
        default=None,
    )


def _backend(test: Test) -> str:
    """Builds of 2023 have a column for each backend."""
    chosen = test.get("devices", "auto")
    if chosen == "none":
        return "cpu"
    words = re.findall("[a-z]+", test.get("backends", "") if chosen == "auto" else chosen)
    words += [name for name in BACKENDS if test.get(name) == "1"]
    if unknown := {"sycl", "opencl", "cann", "musa"}.intersection(words):
        raise SteptimeError(f"the backend {unknown.pop()} is not modelled")
    return next((BACKENDS[word] for word in words if word in BACKENDS), "cpu")


def _hardware(importing: Importing, test: Test, backend: str) -> dict[str, object]:
    """The file's own device where the catalogue has it, and else the user's."""
    if backend == "cpu":
        names = [test.get("cpu_info", "")]
    else:
        names = [name.partition(" (")[0].strip() for name in test.get("gpu_info", "").split(",")]
    if len(set(names)) > 1:
        raise SteptimeError("GPUs of different kinds are not modelled together")
    chosen = test.get("devices", "auto")
    gpus = 1 if test.get("split_mode") == "none" else len(names if chosen == "auto" else chosen.split("/"))
    device = catalogue_name(names[0]) if names[0] else None
    if device not in catalogue_devices() and "device" not in importing.defaults:
        raise SteptimeError("the device is unknown; to calibrate on it too, give --device")
    return {"device": device if device in catalogue_devices() else None, "gpus": gpus if gpus > 1 else None}


def _offload(test: Test, model: str, backend: str) -> dict[str, object]:
    from steptime.spec.models.load import load_architecture

    architecture = load_architecture(model)
    gpu_layers = _count(test, "n_gpu_layers", -1)
    if backend == "cpu":
        return {}
    cpu_layers = 0 if gpu_layers < 0 else max(architecture.depth + 1 - gpu_layers, 0)
    moved = min(_count(test, "n_cpu_moe"), architecture.depth) - cpu_layers if architecture.has_experts else 0
    return {"gpu_layers": gpu_layers if cpu_layers else None, "cpu_experts": moved if moved > 0 else None}


def _file_type(importing: Importing, test: Test) -> str | None:
    """A publisher's mix shows only in the file's name. Otherwise the label says, as in "llama 8B Q4_K - Medium"."""
    if "quantization" in importing.defaults:
        return None
    name = test.get("model_filename", "").lower()
    if mix := max((mix for mix in PUBLISHERS_MIXES if mix in name), key=len, default=None):
        return mix
    found = re.search(r"\b([it]?q\d\w*|b?f16|f32|mxfp4)(?: - (small|medium|large))?", test.get("model_type", ""))
    if found and found[1] == "iq3_s" and "mix" in test["model_type"]:
        return "iq3_m"
    sized = [f"{found[1]}_{_SIZES[found[2]]}"] if found and found[2] else []
    for label in (*sized, usual_spelling(found[1])) if found else ():
        if isinstance(label, str) and label in FILE_TYPES:
            return label
    raise SteptimeError("the type of file is unknown; to calibrate on it too, give --quantization")
