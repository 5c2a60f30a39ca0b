"""Vision towers in training and generation, against transformers' own."""

import json
from pathlib import Path

import pytest

from steptime import Generate, SteptimeError, Train
from steptime.graph.workloads.train.run import training_run
from steptime.prediction.job import prepare

FIXTURES = Path(__file__).parents[1] / "fixtures" / "models"
QWEN = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64, "patch_size": 4}
TOWERS = {
    "qwen3_vl": QWEN | {"deepstack_visual_indexes": [0], "num_position_embeddings": 64},
    "qwen2_5_vl": QWEN | {"fullatt_block_indexes": [1], "window_size": 16},
}


def fields_of(outer):
    text = json.loads((FIXTURES / f"{outer}_text.json").read_text())
    return {"model_type": outer, "text_config": text, "vision_config": TOWERS[outer]}


@pytest.fixture
def model(tmp_path, request):
    path = tmp_path / "model.json"
    path.write_text(json.dumps(fields_of(getattr(request, "param", "qwen3_vl"))))
    return str(path)


def train(model, **fields):
    return prepare(Train(model=model, device="h100-sxm", **{"batch": 3, "seq": 100, "image_tokens": 16} | fields))


def weights_of(job):
    return training_run(job.case, job.architecture, job.device).weights


def launched_flops(job):
    launches = [(stage.repeats, launch) for stage in job.graph.stages for launch in stage.launches]
    return sum(repeats * calls * op.flops for repeats, (op, _, calls) in launches if hasattr(op, "dtype"))


@pytest.mark.parametrize(("model", "outer"), [(outer, outer) for outer in TOWERS], indirect=["model"])
def test_the_towers_flops_and_saved_bytes_are_those_of_transformers(model, outer):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from torch.utils.flop_counter import FlopCounterMode

    config = transformers.AutoConfig.for_model(**fields_of(outer))
    build = transformers.AutoModelForImageTextToText.from_config
    # Six images of 8 by 8 patches, each of two frames of 4 by 4 pixels.
    pixels, grid = torch.randn(6 * 64, 3 * 2 * 4 * 4, dtype=torch.bfloat16), torch.tensor([[1, 8, 8]] * 6)
    with FlopCounterMode(display=False) as counter:
        build(config, attn_implementation="eager", dtype=torch.bfloat16).model.visual(pixels, grid)
    without, frozen = train(model, phase="forward"), train(model, phase="forward", images=2)
    assert launched_flops(frozen) - launched_flops(without) == pytest.approx(counter.get_total_flops(), rel=1e-3)
    assert frozen.graph.model_flops - without.graph.model_flops == pytest.approx(counter.get_total_flops(), rel=1e-3)

    tower, saved = build(config, attn_implementation="sdpa", dtype=torch.bfloat16).model.visual, {}
    parameters = {parameter.untyped_storage().data_ptr() for parameter in tower.parameters()}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        tower(pixels, grid)
    theirs = sum(storage.nbytes() for address, storage in saved.items() if address not in parameters)
    trained = train(model, phase="forward", images=2, train_vision=True)
    ours = trained.graph.memory.parts["activations"] - frozen.graph.memory.parts["activations"]
    assert ours == pytest.approx(theirs, rel=0.15)


def test_the_tower_is_loaded_always_and_trains_only_on_images(model):
    idle = train(model, train_vision=True)
    language, tower = idle.architecture.params, idle.architecture.vision.params
    assert idle.graph.memory.parts["weights"] == 2 * (language + tower)
    assert any("vision tower" in note for note in idle.graph.assumptions)
    assert weights_of(idle).trainable_params == weights_of(train(model, images=1)).trainable_params == language
    assert weights_of(train(model, images=1, train_vision=True)).trainable_params == language + tower


def test_lora_adapts_the_towers_layers(model):
    frozen, trained = (train(model, method="lora", lora_rank=4, images=1, train_vision=flag) for flag in (False, True))
    sides = (32 + 96) + (32 + 32) + 2 * (32 + 48)
    assert weights_of(trained).trainable_params - weights_of(frozen).trainable_params == 2 * 4 * sides


def test_packed_rows_hold_the_images_of_all_their_samples(model):
    def added(**fields):
        return launched_flops(train(model, images=1, **fields)) - launched_flops(train(model, **fields))

    assert added(packing=True, mean_seq=25) == pytest.approx(4 * added())
    assert added(accumulation=5) == pytest.approx(5 * added())


@pytest.mark.parametrize("engine", ["vllm", "sglang", "transformers"])
def test_generation_loads_the_tower(model, engine):
    job = prepare(Generate(model=model, device="h100-sxm", engine=engine))
    assert job.graph.memory.parts["weights"] == 2 * (job.architecture.params + job.architecture.vision.params)


def test_images_that_cannot_be(model):
    with pytest.raises(SteptimeError, match="no vision tower"):
        train("llama-3.2-1b", images=1)
    with pytest.raises(SteptimeError, match="7 images of 16 tokens do not fit in a sample of 100"):
        train(model, images=7)
