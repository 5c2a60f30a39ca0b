"""The ways in which llama.cpp can hold less on a GPU."""

from steptime.graph.engines.llama_cpp.loaded import LoadedModel
from steptime.graph.engines.llama_cpp.weights import weights_of
from steptime.spec.case import Generate
from steptime.spec.gguf_types import names_gguf_file

#: The types that publishers usually offer, from the most accurate. Past q8_0 there is nothing to gain.
FILE_TYPE_LADDER = ("q8_0", "q6_k", "q5_k_m", "q4_k_m", "iq4_xs", "q3_k_m", "iq3_xxs", "iq2_m")

Changes = list[dict[str, object]]


def memory_savers(case: Generate, loaded: LoadedModel) -> list[Changes]:
    settings = loaded.settings
    savers: list[Changes] = [_smaller_files(case, loaded)]
    if not settings.flash:
        savers.append([{"attention": "flash"}])
    elif settings.cache_type in ("f32", "f16", "bf16"):
        savers.append([{"kv_dtype": "q8_0"}])
    if settings.build.backend == "cpu":
        return savers
    if loaded.model.has_experts:
        savers.append([{"cpu_experts": count} for count in range(settings.cpu_experts + 1, settings.gpu_layers)])
    savers.append([{"gpu_layers": count} for count in reversed(range(settings.gpu_layers))])
    return [*savers, [{"gpus": count} for count in range(case.gpus + 1, loaded.device.gpus_per_node + 1)]]


def _smaller_files(case: Generate, loaded: LoadedModel) -> Changes:
    if names_gguf_file(case.model):
        return []
    forget: dict[str, object] = {"weights_bytes": None} if case.weights_bytes else {}
    return [
        {"quantization": name, **forget}
        for name in FILE_TYPE_LADDER
        if weights_of(case.model, loaded.model, name, None).tensor_bytes < 0.98 * loaded.weights.tensor_bytes
    ]
