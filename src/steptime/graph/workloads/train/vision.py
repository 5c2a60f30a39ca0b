"""What a vision tower adds to training: its weights always, and its work for each image."""

from math import ceil

from steptime.graph.blocks.vision import Images, as_model, tower_flops, tower_pass
from steptime.graph.graph import Graph, Stage
from steptime.graph.parallel import ONE_GPU
from steptime.graph.setup import PassSetup
from steptime.graph.weights import Weights, linear_modules, weigh
from steptime.spec.architecture import Architecture, VisionTower
from steptime.spec.case import Train
from steptime.spec.errors import SteptimeError

# 768 by 768 pixels, LLaMA-Factory's default limit, at the 32 by 32 pixels a token of Qwen3-VL.
DEFAULT_IMAGE_TOKENS = 576


def with_tower_weights(weights: Weights, case: Train, architecture: Architecture, setup: PassSetup) -> Weights:
    """The tower joins the totals. It is too small beside the language model for its FSDP units to matter."""
    if not (tower := architecture.vision):
        return weights
    own_setup = _tower_setup(case, tower, setup)
    own = weigh(as_model(tower), own_setup)
    weights = weights._replace(
        weight_bytes=weights.weight_bytes + own.weight_bytes, modules=weights.modules + own.modules
    )
    if not _trains(case):
        return weights
    # The audio encoder never runs, so it gets no gradient.
    trained = own.trainable_params - (tower.audio_params if own_setup.trains_weights else 0)
    return weights._replace(
        trainable_params=weights.trainable_params + trained,
        trainable_tensors=weights.trainable_tensors + own.trainable_tensors,
    )


def with_images(graph: Graph, case: Train, architecture: Architecture, setup: PassSetup, replicas: int) -> Graph:
    """`graph` is the language model's step, whose sequences already hold the images' tokens."""
    tower = architecture.vision
    if not tower:
        if case.images:
            raise SteptimeError(f"{case.model} has no vision tower that is modelled; leave images out")
        return graph
    size = f"{tower.params / 1e9:.2g}B parameters"
    if not case.images:
        note = f"The vision tower ({size}) is loaded but idle; give images if samples have any."
        return graph._replace(assumptions=(*graph.assumptions, note))

    tokens = case.image_tokens or tower.image_tokens or DEFAULT_IMAGE_TOKENS
    images, traced = _images_in_a_pass(case, tower, tokens), tower_pass(tower, _tower_setup(case, tower, setup))
    forward = traced.forward(images)
    stages = [Stage("forward", forward, case.micro_steps, {"dispatch_us": forward.calls})]
    memory, passes = graph.memory, 1
    if _trains(case):
        # They are saved first and used last, so they are live whenever the language model's memory peaks.
        saved = traced.saved_bytes(images, tower.hidden * setup.weight_size if case.checkpointing else None)
        memory = memory._replace(parts={**memory.parts, "activations": memory.parts.get("activations", 0) + saved})
    if _trains(case) and case.phase != "forward":
        backward = forward + traced.backward(images) if case.checkpointing else traced.backward(images)
        stages.append(Stage("backward", backward, case.micro_steps, {"backward_dispatch_us": backward.calls}))
        passes = 3 if setup.trains_weights else 2
    state = "trains" if _trains(case) else "is frozen"
    note = f"Each image is {tokens:,} of a sample's tokens. The vision tower ({size}) {state}."
    return graph._replace(
        stages=[*stages, *graph.stages],
        memory=memory,
        model_flops=graph.model_flops + passes * replicas * case.micro_steps * tower_flops(tower, images),
        assumptions=(*graph.assumptions, note),
    )


def _trains(case: Train) -> bool:
    """A tower that sees no image gets no gradient, and so no optimizer state."""
    return case.train_vision and case.images > 0


def _tower_setup(case: Train, tower: VisionTower, setup: PassSetup) -> PassSetup:
    setup = setup._replace(parallel=ONE_GPU, masked=False, filled_window=0)
    if not _trains(case):
        return setup._replace(trains_weights=False, adapters=None)
    if not setup.adapters:
        return setup
    names = frozenset(linear.name for layer, _ in tower.layers for linear in linear_modules(layer))
    return setup._replace(adapters=setup.adapters._replace(targets=names))


def _images_in_a_pass(case: Train, tower: VisionTower, tokens: int) -> Images:
    sample = case.mean_seq or case.seq
    if case.images * tokens > sample:
        limit = "mean_seq" if case.mean_seq else "seq"
        raise SteptimeError(
            f"{case.images} images of {tokens:,} tokens do not fit in a sample of {sample:,.0f};"
            f" raise {limit}, which counts them, or lower image_tokens"
        )
    samples = case.batch * case.seq / sample if case.packing else case.batch
    tile = tower.image_tokens if tower.tiled and tower.image_tokens else tokens
    return Images(round(samples * case.images) * ceil(tokens / tile), tile)
