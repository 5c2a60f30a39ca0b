"""The steps that can be traced, each with the means to mark its parts."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn

from steptime.measurement import models
from steptime.measurement.engines.registry import RUNNERS
from steptime.measurement.generate import Generation
from steptime.measurement.native import NativeGeneration
from steptime.measurement.trace.native import Generator, marked_generation
from steptime.measurement.trace.records import Mark
from steptime.measurement.trace.roles import Marker, marked_modules
from steptime.measurement.train import TrainStep
from steptime.runtime.registry import load_backend
from steptime.spec.case import Generate, Train
from steptime.spec.errors import SteptimeError


class Subject(NamedTuple):
    run: Callable[[], object]
    #: The same work, inside ranges of `marker` that say what each part is.
    run_marked: Callable[[], object]
    marker: Marker


def build_subject(case: Train | Generate, layers: int | None) -> Subject:
    """`layers` is None for the whole model, and otherwise fewer than it has."""
    if isinstance(case, Generate):
        return RUNNERS[case.engine].trace_subject(case, layers)
    return transformers_subject(case, layers)


def transformers_subject(case: Train | Generate, layers: int | None) -> Subject:
    marker = Marker()
    kinds = _layer_kinds(case.model, layers) if layers else []
    step = TrainStep(case, layers=layers) if isinstance(case, Train) else Generation(case, layers=layers)
    whole, traced = Counter(kinds), Counter(kinds[:layers])
    blocks = models.decoder_layers(step.model)
    scales = {block: whole[kind] / traced[kind] for block, kind in zip(blocks, kinds, strict=False)}

    def run_marked() -> None:
        with ExitStack() as stack:
            # A range inside a compiled region would split it, and so change the kernels that it is meant to label.
            if not case.compile:
                stack.enter_context(marked_modules(step.model, marker, scales))
            if isinstance(step, TrainStep):
                _train(step, marker, _update_scale(step.model, scales))
            else:
                _generate(step, step.case, marker)

    return Subject(step, run_marked, marker)


def native_subject(case: Generate) -> Subject:
    run, marker = NativeGeneration(case), Marker()
    if simulated := [name for name in run.engine.choice.backends if load_backend(name).simulated(run.device)]:
        raise SteptimeError(f"backend {simulated[0]} is only simulated here, so it has no times to trace")
    marked = run if case.compile else marked_generation(run.engine, run.prompts, case.new_tokens, marker)
    return Subject(run, lambda: _generate(marked, case, marker), marker)


def _generate(generate: Generator, case: Generate, marker: Marker) -> None:
    outside_model = None if case.compile else "sampling"
    with ExitStack() as stage:

        def first_token() -> None:
            if case.new_tokens > 1:
                stage.close()
                stage.enter_context(marker.range("decode", Mark("decode", outside_model)))

        stage.enter_context(marker.range("prefill", Mark("prefill", outside_model)))
        generate(first_token)


def _train(step: TrainStep, marker: Marker, update_scale: float) -> None:
    marker.marks["accumulate"] = Mark(scale=update_scale)
    update = Mark("optimizer", "optimizer", scale=update_scale)
    outside_modules = Mark("forward", None if step.case.compile else "loss")
    with marker.around(step.updater, "step", "optimizer", update), marker.range("step", outside_modules):
        step()


def _layer_kinds(model: str, traced: int) -> list[object]:
    """One key for each layer of the whole model, equal for layers that do the same work."""
    skeleton = models.build_skeleton(model, torch.float32, None)
    blocks = models.decoder_layers(skeleton)
    types = getattr(skeleton.config, "layer_types", None) or [None] * len(blocks)
    kinds: list[object] = [
        (kind, *((name, weight.shape) for name, weight in block.named_parameters()))
        for block, kind in zip(blocks, types, strict=False)
    ]
    if (needed := max(map(kinds.index, kinds)) + 1) > traced:
        raise SteptimeError(f"layer {needed} of {model} is unlike those before it; use --layers {needed} or more")
    return kinds


def _update_scale(model: Any, scales: dict[nn.Module, float]) -> float:
    """The optimizer's work follows the parameters that train, and only those in layers grow with depth."""

    def trainable(module: nn.Module) -> int:
        return sum(weight.numel() for weight in module.parameters() if weight.requires_grad)

    return 1 + sum((scale - 1) * trainable(block) for block, scale in scales.items()) / trainable(model)
