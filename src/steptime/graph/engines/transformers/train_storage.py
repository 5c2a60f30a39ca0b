"""How transformers holds the frozen weights under adapters."""

from steptime.graph.storage import IN_LAYERS, UNQUANTIZED, Storage, Unpacking, requested_storage
from steptime.spec.architecture import Architecture
from steptime.spec.case import Train
from steptime.spec.errors import SteptimeError

# AWQ, GPTQ and bitsandbytes have a backward pass. A checkpoint in any other format is unpacked as it loads.
_TRAINS_PACKED = ("int4", "int8", "nf4")


def frozen_storage(case: Train, architecture: Architecture, *, experts_are_modules: bool) -> Storage:
    """At training's batch sizes, every library writes out a 16-bit weight for each matmul, in both passes."""
    asked, own = case.quantization, architecture.quantization
    if case.method == "qlora" and asked:
        raise SteptimeError(f"qlora quantises to NF4; for frozen weights in {asked}, use method lora")
    if case.method == "full" or asked == "none":
        return UNQUANTIZED
    if case.method == "qlora":
        name = "nf4"
    elif asked or own in _TRAINS_PACKED:
        name = str(asked or own)
    else:
        return UNQUANTIZED
    # bitsandbytes also unpacks NF4's scales, in two kernels.
    unpacking = Unpacking((name, *_TRAINS_PACKED), scale_kernels=2 if name == "nf4" else 0)
    if name == own:
        return requested_storage(architecture, None)._replace(unpacking=unpacking)
    unpacking = unpacking._replace(whole_stacks=not experts_are_modules)
    # Quantising at load replaces Linear modules, which stacked experts are not.
    parts = IN_LAYERS if case.quantize_experts or experts_are_modules else IN_LAYERS - {"experts"}
    return Storage(name, parts | {"router"}, unpacking=unpacking)
