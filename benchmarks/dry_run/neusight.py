"""Dry runs beside the whole-model GPU times that NeuSight published, and beside a roofline on the same kernels.

python benchmarks/dry_run/neusight.py ../shared/data/neusight

Left out: runs on several GPUs or under torch.compile, and Switch Transformers, whose experts NeuSight rewrote. The
steps follow NeuSight's own: fp32, eager attention, a batch of ones, and no optimizer. Its times leave out the forward
pass of the loss, and ours include it.
"""

import csv
import json
import re
import statistics
import sys
from collections import defaultdict
from functools import cache, partial
from pathlib import Path

import torch
import transformers
import transformers.modeling_utils

from steptime import Train
from steptime.dryrun.pricing import price
from steptime.dryrun.process import RunLimits, UserCode, dry_run
from steptime.dryrun.recording import Target
from steptime.ops.roofline import roofline_us
from steptime.prediction.profile import load_profile
from steptime.reporting.tables import Format, write_rows
from steptime.spec.device import load_device

RUN = re.compile(r"(?!switch)(\w+)-(inf|train)-(\d+)-(\d+)")


@cache
def build(config_text, trains):
    config = transformers.AutoConfig.for_model(**json.loads(config_text))
    kind = transformers.AutoModelForCausalLM
    if config.model_type == "bert":
        kind = transformers.AutoModelForPreTraining if trains else transformers.AutoModelForSequenceClassification
    return kind.from_config(config, attn_implementation="eager").cuda().train(trains)


def step(config_text, trains, seq, batch):
    model, ids = build(config_text, trains), torch.ones(batch, seq, dtype=torch.int64, device="cuda")
    with torch.set_grad_enabled(trains):
        logits = model(ids)[0]
    if trains:
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten()).backward()


def main():
    folder = Path(sys.argv[1])
    configs = json.loads((folder / "model_configs.json").read_text(encoding="utf-8"))
    with (folder / "e2e_labels.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    recordings, errors = {}, defaultdict(list)
    for row in rows:
        if not (match := RUN.fullmatch(row["run"])):
            continue
        name, mode, seq, batch = match.groups()
        device = load_device(row["device"].replace("_", " "))
        if row["run"] not in recordings:
            # In fp32 with eager attention, every GPU launches the same kernels.
            work = partial(step, json.dumps(configs[name]), mode == "train", int(seq), int(batch))
            recordings[row["run"]] = dry_run(UserCode(name, work, repeat=True), Target.of(device), RunLimits(steps=1))
        recording, measured_ms = recordings[row["run"]], float(row["e2e_latency"])
        answer = price(recording, Train(model=name, device=device.name), device, load_profile())
        calls = [queued.call for segment in recording.steps[0].segments for queued in segment.calls]
        roofline_ms = sum(roofline_us(kernel, device) for call in calls for kernel in call.kernels) / 1e3
        low, high = answer.interval("step_ms")
        for group in (device.name, "AMD" if device.name.startswith("mi") else "NVIDIA", "all"):
            errors[group].append(
                (answer.step_ms / measured_ms - 1, roofline_ms / measured_ms - 1, low <= measured_ms <= high)
            )
    table = []
    for group, found in sorted(errors.items()):
        ours, roofline, covered = zip(*found, strict=True)
        table.append(
            {
                "device": group,
                "runs": len(found),
                "mean error": f"{statistics.fmean(map(abs, ours)):.1%}",
                "bias": f"{statistics.median(ours):+.0%}",
                "covered": f"{statistics.fmean(covered):.0%}",
                "roofline": f"{statistics.fmean(map(abs, roofline)):.1%}",
            }
        )
    write_rows(table, Format.MARKDOWN)
    print(f"\n{len(errors['all'])} of {len(rows)} runs.")


if __name__ == "__main__":
    main()
