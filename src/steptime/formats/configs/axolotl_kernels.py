"""Axolotl's plug-ins, and its switches for attention, the loss and fused kernels."""

from steptime.formats.configs import choices, effects
from steptime.formats.configs.settings import Settings

_ATTENTION_SWITCHES = {
    "flash_attention": "flash",
    "sdp_attention": "sdpa",
    "eager_attention": "eager",
    "xformers_attention": "xformers",
    "flex_attention": "flex",
    "sage_attention": "sage",
}
_LAYER_LORA_KERNELS = ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel")
_LORA_KERNELS = (*_LAYER_LORA_KERNELS, "lora_embedding_kernel")
_LIGER_MLP = ("liger_swiglu", "liger_glu_activation")
_LIGER_KERNELS = ("liger_rope", "liger_rms_norm", "liger_rms_norm_gated", "liger_layer_norm", *_LIGER_MLP)
_OTHER_KERNELS = (
    *("liger_cross_entropy", "flash_attn_cross_entropy", "flash_attn_rms_norm", "flash_attn_fuse_mlp"),
    *("flash_attn_fuse_qkv", "use_kernels", "use_scattermoe", "use_sonicmoe", "fused_attn_kernel"),
    *("gemma4_hybrid_attn_impl", "use_dsv4_kernels", "use_glm_dsa_kernels", "experts_implementation"),
)
# The effect of each plug-in that is not modelled. None marks one that does only what its own keys ask for.
_PLUGINS = dict.fromkeys(("Liger", "CutCrossEntropy", "LMEval", "SwanLab", "Kernels", "ExpertParallel"))
_PLUGINS |= {"Diffusion": effects.WHOLE_LOGITS, "LLMCompressor": effects.WEIGHT_COPIES, "KD": effects.WHOLE_LOGITS}


def read_kernels(settings: Settings) -> None:
    """Call it once `method` and `objective` are set."""
    plugins = [name.rpartition(".")[2] for name in settings.names("plugins")]
    for plugin in plugins:
        if effect := _PLUGINS.get(plugin.removesuffix("Plugin"), effects.UNKNOWN):
            settings.unmodelled("plugins", plugin, effect)
    _read_loss(settings, plugins)
    if "LigerPlugin" in plugins and settings.enabled("liger_rms_norm") and settings.enabled(*_LIGER_MLP):
        settings.get(*_LIGER_KERNELS)
        settings.put("fused_kernels", True)
    else:
        settings.saving(*_LIGER_KERNELS)
    settings.saving(*_OTHER_KERNELS)
    _read_lora_kernels(settings)

    switched = [name for key, name in _ATTENTION_SWITCHES.items() if settings.flag(key)]
    attention = settings.text("attn_implementation", default=switched[0] if switched else "")
    choices.put_attention(settings, attention, "attn_implementation", *_ATTENTION_SWITCHES)
    settings.put("compile", settings.enabled("torch_compile"))


def _read_loss(settings: Settings, plugins: list[str]) -> None:
    # A plug-in's keys do nothing unless it is listed.
    cut = settings.flag("cut_cross_entropy", default=True) and "CutCrossEntropyPlugin" in plugins
    liger = settings.flag("liger_fused_linear_cross_entropy") and "LigerPlugin" in plugins
    if settings.enabled("liger_fused_linear_cross_entropy", "cut_cross_entropy") and not (cut or liger):
        settings.remark("The fused loss has no effect, since its plug-in is not under plugins.")
    chunked = settings.flag("chunked_cross_entropy")
    # Every other objective runs in one of TRL's trainers, with its loss.
    if settings.fields["objective"] == "sft":
        loss = "fused" if cut or liger else "chunked" if chunked else "plain"
        settings.put("loss", loss, "plugins", "chunked_cross_entropy")


def _read_lora_kernels(settings: Settings) -> None:
    """Axolotl turns them on itself unless one is named (lora_kernels_auto_enable), which is the engine's default."""
    if settings.has(*_LORA_KERNELS):
        switches = [settings.flag(key) for key in _LAYER_LORA_KERNELS]
        if not settings.put("fused_lora", all(switches)):
            settings.saving(*_LORA_KERNELS)
        settings.get(*_LORA_KERNELS)
    elif settings.enabled("trust_remote_code") and settings.fields["method"] != "full":
        settings.put("fused_lora", False)
