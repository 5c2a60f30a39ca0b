"""Real Trainer runs with one planted fault each. The clock is the process's own, so other load does not count."""

import time

import pytest

import steptime

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


class Samples(torch.utils.data.Dataset):
    def __init__(self, seq, real, on_load):
        ids = torch.randint(500, (seq,))
        self.sample = {"input_ids": ids, "labels": ids, "attention_mask": (torch.arange(seq) < real).long()}
        self.on_load = on_load

    def __len__(self):
        return 999

    def __getitem__(self, index):
        self.on_load()
        return self.sample


@pytest.fixture
def train(tmp_path, monkeypatch):
    waited = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: time.thread_time() + waited[0])

    def run(batch=16, seq=128, real=128, load_s=0.0, **arguments):
        def load():
            waited[0] += load_s / batch

        sizes = {"vocab_size": 500, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes))
        args = transformers.TrainingArguments(
            str(tmp_path), per_device_train_batch_size=batch, max_steps=5, use_cpu=True, disable_tqdm=True, **arguments
        )
        data = Samples(seq, real, load)
        evaluated = torch.utils.data.Subset(data, range(2 * batch))
        callback = steptime.SteptimeCallback()
        transformers.Trainer(model, args, train_dataset=data, eval_dataset=evaluated, callbacks=[callback]).train()
        return callback.result

    return run


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({}, None),
        ({"load_s": 0.5}, "data"),
        ({"real": 16}, "padding"),
        ({"batch": 1, "seq": 32}, "small batch (host-bound)"),
        ({"save_steps": 1}, "saving"),
        ({"eval_strategy": "steps", "eval_steps": 1}, "evaluating"),
    ],
)
def test_the_planted_fault_is_ranked_first(train, cli, fault, cause):
    train(**fault)
    assert cli("diagnose --format json").json[0]["cause"] == cause


def test_the_wait_and_the_padding_are_recorded_beside_the_step_and_printed(train, capsys):
    result = train(real=16, load_s=50)
    assert result.tags["data_wait_ms"] == pytest.approx(50_000, rel=0.02)
    assert result.tags["padding_share"] == 7 / 8
    assert result.step_ms < 10_000
    printed = capsys.readouterr().err
    assert "s waiting for data" in printed
    assert "88% of each batch is padding" in printed
