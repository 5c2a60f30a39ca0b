"""Dry runs of transformers, peft and Trainer, against the graphs of `predict train`."""

import json
from pathlib import Path

import pytest

import steptime
from steptime import SteptimeError, Train
from steptime.spec.models.load import load_config
from steptime.store import Store

PLAIN = """
    from transformers import AutoModelForCausalLM
    model = AutoModelForCausalLM.from_pretrained("model", dtype=torch.bfloat16, device_map="auto").train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for ids in torch.randint(1000, (100, 4, 2048)):
        ids = ids.to(model.device)
        outputs = model(input_ids=ids, labels=ids, use_cache=False)
        outputs.loss.backward()
        del outputs
        optimizer.step()
        optimizer.zero_grad()
"""
TRAINER = """
    import peft, steptime, transformers
    model = transformers.AutoModelForCausalLM.from_pretrained("model", dtype="bfloat16")
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    ids = torch.randint(1000, (2048,))
    data = [{"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}] * 99
    args = transformers.TrainingArguments(
        "out", per_device_train_batch_size=4, gradient_accumulation_steps=2, gradient_checkpointing=True, bf16=True,
        save_steps=1, save_total_limit=1, logging_steps=1, dataloader_num_workers=2,
    )
    callbacks = [steptime.SteptimeCallback(warmup=0, steps=1)]
    transformers.Trainer(model, args, train_dataset=data, callbacks=callbacks).train(resume_from_checkpoint=True)
"""


@pytest.fixture
def model_folder(tmp_path):
    def write(config):
        (tmp_path / "model").mkdir()
        (tmp_path / "model" / "config.json").write_text(json.dumps(config))
        return str(tmp_path / "model")

    return write


@pytest.mark.parametrize("name", ["llama-3.1-8b", "mixtral-8x7b"])
def test_a_plain_script_agrees_with_the_graph(dry_run, model_folder, name):
    model = model_folder(load_config(name) | {"num_hidden_layers": 3})
    expected = steptime.predict(Train(model=model, device="h100-sxm", batch=4, seq=2048))
    answer = dry_run(PLAIN, steps=1)
    assert answer.params == expected.params
    assert answer.peak_memory_bytes == pytest.approx(expected.peak_memory_bytes, rel=0.03)
    assert answer.tokens_per_s == pytest.approx(expected.tokens_per_s, rel=0.1)


def test_trainer_with_peft_agrees_with_the_graph_and_saves_nothing(dry_run, model_folder):
    model = model_folder(load_config("llama-3.1-8b") | {"num_hidden_layers": 2})
    checkpoint = Path("out/checkpoint-1/adapter_model.safetensors")
    checkpoint.parent.mkdir(parents=True)
    checkpoint.write_text("precious")
    fields = {"method": "lora", "batch": 4, "accumulation": 2, "checkpointing": True, "autocast": True}
    expected = steptime.predict(Train(model=model, device="h100-sxm", **fields))
    answer = dry_run(TRAINER, steps=1)
    assert answer.step_ms == pytest.approx(expected.step_ms, rel=0.1)
    # Trainer lets go of the 16-bit logits before the backward pass, where a loop that keeps its outputs does not.
    logits = 4 * 2048 * 128256 * 2
    assert 0.98 * (expected.peak_memory_bytes - logits) < answer.peak_memory_bytes < 1.02 * expected.peak_memory_bytes
    assert [path for path in Path("out").rglob("*") if path.is_file()] == [checkpoint]
    assert checkpoint.read_text() == "precious"
    assert not list(Store().results())


def test_a_repositorys_code_is_never_run(dry_run, model_folder, tmp_path):
    folder = model_folder({"model_type": "homemade", "auto_map": {"AutoConfig": "code.Config"}})
    Path(folder, "code.py").write_text("raise SystemExit('the code ran')")
    with pytest.raises(SteptimeError, match="never run"):
        dry_run(
            "import transformers\ntransformers.AutoModelForCausalLM.from_pretrained('model', trust_remote_code=True)"
        )
    with pytest.raises(SteptimeError, match="not modelled"):
        steptime.predict(Train(model=folder, device="h100-sxm"))


def test_qlora_holds_its_weights_in_4_bits(dry_run, model_folder):
    pytest.importorskip("bitsandbytes")
    model = model_folder(load_config("llama-3.1-8b") | {"num_hidden_layers": 2})
    packing = "load_in_4bit=True, bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=torch.bfloat16"
    loading = f"quantization_config=transformers.BitsAndBytesConfig({packing}))"
    text = TRAINER.replace('dtype="bfloat16")', f'dtype="bfloat16", {loading}').replace(
        "bf16=True", 'bf16=True, optim="adamw_8bit"'
    )
    answer = dry_run(
        text.replace("get_peft_model(model", "get_peft_model(peft.prepare_model_for_kbit_training(model)"), steps=1
    )
    fields = {"method": "qlora", "batch": 4, "accumulation": 2, "checkpointing": True, "optimizer": "adamw-8bit"}
    case = Train(model=model, device="h100-sxm", **fields)
    assert answer.explanation.memory["weights"] == pytest.approx(steptime.explain(case).memory["weights"], rel=0.01)
    assert answer.step_ms == pytest.approx(steptime.predict(case).step_ms, rel=0.1)


# A family with no graph. Each layer has 12 squares of the width, and the head is tied.
UNMODELLED = {"model_type": "xglm", "vocab_size": 32000, "d_model": 4096, "ffn_dim": 16384, "num_layers": 2}


def test_a_family_with_no_graph_falls_back_to_a_dry_run(cli, model_folder):
    folder = model_folder(UNMODELLED)
    outcome = cli("predict train", folder, "--device", "h100-sxm", "--seq", 16, "--explain", "--format", "json")
    (row,) = outcome.json
    assert row["params"] == pytest.approx(32000 * 4096 + 2 * 12 * 4096**2, rel=1e-3)
    assert row["explain_optimizer_bytes"] == pytest.approx(4 * row["params"], rel=1e-3)
    assert (row["route"], row["fits"], row["seq"]) == ("dry run", True, 16)
    assert "comes from a dry run" in outcome.err


def test_the_fallback_refuses_a_field_that_it_would_ignore(model_folder):
    with pytest.raises(SteptimeError, match="lacks sharding fsdp; use ddp"):
        steptime.predict(Train(model=model_folder(UNMODELLED), device="h100-sxm", gpus=8))
