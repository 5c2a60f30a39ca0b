"""Plants one fault in each of several real Trainer runs, and asks `diagnose` what is wrong.

python benchmarks/diagnosing.py [ROUNDS]
"""

import contextlib
import io
import os
import sys
import tempfile
import time

import torch
import transformers

import steptime

#: Width, layers and sequence length.
MODELS = [(64, 2, 128), (128, 4, 128), (256, 2, 64)]
HEALTHY_BATCH = 16


class Samples(torch.utils.data.Dataset):
    def __init__(self, seq: int, real: int, wait_s: float) -> None:
        ids = torch.randint(1000, (seq,))
        self.sample = {"input_ids": ids, "labels": ids, "attention_mask": (torch.arange(seq) < real).long()}
        self.wait_s = wait_s

    def __len__(self) -> int:
        return 10_000

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        if self.wait_s:
            time.sleep(self.wait_s)
        return self.sample


def run(width: int, layers: int, seq: int, fault: str, folder: str) -> steptime.Diagnosis:
    config = transformers.LlamaConfig(
        vocab_size=1000, hidden_size=width, intermediate_size=3 * width, num_hidden_layers=layers, num_attention_heads=4
    )
    seq = seq // 4 if fault == "small batch" else seq
    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1 if fault == "small batch" else HEALTHY_BATCH,
        save_steps=1 if fault == "saving" else 500,
        max_steps=8,
        logging_steps=2,
        disable_tqdm=True,
    )
    data = Samples(seq, seq // 8 if fault == "padding" else seq, 0.5 / HEALTHY_BATCH if fault == "data" else 0)
    callback = steptime.SteptimeCallback(f"{folder}/results.db")
    trainer = transformers.Trainer(
        transformers.LlamaForCausalLM(config), args, train_dataset=data, callbacks=[callback]
    )
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        trainer.train()
    return steptime.diagnose(store=f"{folder}/results.db")


def main() -> None:
    right = []
    for model in MODELS * int(sys.argv[1] if sys.argv[1:] else 1):
        for fault in ("", "data", "padding", "small batch", "saving"):
            with tempfile.TemporaryDirectory() as folder:
                os.environ["STEPTIME_HOME"] = folder
                found = run(*model, fault, folder)
            right.append(found.causes[0].name.startswith(fault or "?") if found.causes else not fault)
            causes = ", ".join(f"{cause.name} {cause.lost_ms / found.measured_ms:.0%}" for cause in found.causes)
            times = f"{found.parts['step']:5.0f} ms, predicted {found.predicted.step_ms:4.0f}"
            print(f"{model!s:14} {fault or 'healthy':12} {times}  {causes or 'none'}", flush=True)
    print(f"right in {sum(right)} of {len(right)} runs")


if __name__ == "__main__":
    main()
