import json
import shlex
from datetime import timedelta
from itertools import product

import pytest
import yaml

import steptime
from steptime import SteptimeError, Train
from steptime.api.predict import predict_cases
from steptime.planning.limits import seconds
from steptime.planning.prices import load_prices
from steptime.spec.device import all_devices
from steptime.spec.models.load import load_config
from steptime.spec.paths import home

PRICES = {"l4": 0.8, "l40s": 0.9, "a100-sxm-80gb": 1.6, "h100-sxm": 2.5}
SMALL = "plan train llama-3.2-1b --tokens 1e8 --gpus 1,2,4 --price l40s:0.9+h100-sxm:2.5"
JOB = Train(model="llama-3.1-8b", method="lora", tokens=10**8)


def points(results):
    return [(pytest.approx(result.cost), pytest.approx(result.hours)) for result in results]


def exhaustive_frontier(job, global_batch, deadline_h):
    grid = product(PRICES, (1, 2, 4, 8), (1, 2, 4, 8, 16), ("ddp", "zero2", "fsdp"), (False, True))
    cases = [
        job.replace(
            device=device, price=PRICES[device], gpus=gpus, batch=batch, sharding=sharding, checkpointing=saves
        ).replace(accumulation=global_batch // (gpus * batch))
        for device, gpus, batch, sharding, saves in grid
        if global_batch % (gpus * batch) == 0
    ]
    allowed = {(r.cost, r.hours) for r in predict_cases(cases) if r.fits and r.hours <= deadline_h}
    return sorted(a for a in allowed if not any(b != a and b[0] <= a[0] and b[1] <= a[1] for b in allowed))


@pytest.mark.parametrize("deadline_h", [1000, 2])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"method": "full", "seq": 512},
        {"method": "full", "precision": "mixed-bf16", "loss": "fused"},
        {"method": "qlora", "seq": 8192, "mean_seq": 900},
        {"model": "qwen3-30b-a3b", "offload": "activations", "packing": True, "mean_seq": 300},
    ],
)
def test_the_frontier_is_that_of_exhaustive_prediction(fields, deadline_h):
    job = JOB.replace(**fields)
    found = steptime.plan(job, gpus=[1, 2, 4, 8], global_batch=16, price=PRICES, deadline=f"{deadline_h}h")
    assert points(found.choices) == exhaustive_frontier(job, 16, deadline_h)
    assert found.choices or (deadline_h == 2 and found.binding == ("hours",))


def test_given_fields_are_fixed_and_lists_bound_the_search(cli):
    rows = cli(
        SMALL, "--batch", "3,6", "--checkpointing", "--sharding", "zero1", "--global-batch", 24, "--format", "json"
    ).json
    assert [row["cost"] for row in rows] == sorted(row["cost"] for row in rows)
    assert len(rows) > 1
    for row in rows:
        assert row["gpus"] * row["batch"] * row["accumulation"] == row["global_batch"] == 24
        assert (row["batch"] in (3, 6), row["checkpointing"], row.get("sharding", "zero1")) == (True, True, "zero1")
        assert row["cost_low"] < row["cost"] < row["cost_high"]
        assert 0 < row["headroom"] < 1
        assert row["price"] == PRICES[row["device"]]


def test_with_no_global_batch_or_size_the_rule_is_stated():
    found = steptime.plan(Train(model="llama-3.2-1b"), device="l40s")
    assert {choice.tags["global_batch"] for choice in found.choices} == {128}
    for words in ("at least 128 sequences", "a billion tokens", "examples of 2026-03, not quotes"):
        assert words in " ".join(found.notes)


def test_nodes_bound_the_gpu_count():
    assert {choice.case.gpus for choice in steptime.plan(JOB, nodes=2, device="h100-sxm").choices} <= {2, 4, 8, 16}


def test_the_limit_that_binds_is_named_with_the_closest_choice():
    search = {"gpus": [1, 8], "price": {"l40s": 0.1, "h100-sxm": 2.5}}
    cheapest, *_, fastest = steptime.plan(JOB, **search).choices
    late = steptime.plan(JOB, deadline=timedelta(hours=fastest.hours / 2), budget=1e6, **search)
    assert (late.choices, late.binding, late.closest.case) == ([], ("hours",), fastest.case)
    dear = steptime.plan(JOB, deadline="99d", budget=cheapest.cost / 2, **search)
    assert (dear.binding, dear.closest.case) == (("cost",), cheapest.case)
    both = steptime.plan(JOB, deadline=timedelta(hours=fastest.hours * 1.01), budget=cheapest.cost * 1.01, **search)
    assert both.binding == ("hours", "cost")


def test_when_nothing_fits_it_says_what_comes_closest(cli):
    outcome = cli("plan train llama-3.1-405b --device l4,h100-sxm --gpus 1,2 --format json")
    assert (outcome.status, outcome.json) == (0, [])
    assert "Nothing fits in memory. The closest is 2 x h100-sxm: needs" in outcome.err


def test_two_devices_at_about_the_same_cost_are_too_close_to_call():
    job = JOB.replace(gpus=1)
    hours = {device: steptime.plan(job, device=device).best.hours for device in ("l40s", "h100-sxm")}
    level = hours["l40s"] / hours["h100-sxm"]
    close = steptime.plan(job, price={"l40s": 1.02, "h100-sxm": level})
    assert (close.best.case.device, close.rival.case.device) == ("h100-sxm", "l40s")
    assert steptime.plan(job, price={"l40s": 1, "h100-sxm": 5 * level}).rival is None


@pytest.mark.parametrize("format", ["table", "markdown"])
def test_people_get_the_verdicts_and_a_command(cli, format):
    outcome = cli(SMALL, "--format", format)
    for words in ("Cheapest: ", "free", "90%", "steptime measure train llama-3.2-1b --device"):
        assert words in outcome.out
    if format == "table":
        assert max(len(line) for line in outcome.out.splitlines() if "steptime measure" not in line) <= 80


def test_the_printed_command_measures_the_winner(cli, tmp_path, monkeypatch):
    model = tmp_path / "it's a $model" / "config.json"
    model.parent.mkdir()
    model.write_text(json.dumps(load_config("llama-3.2-1b")))
    found = steptime.plan(JOB.replace(model=str(model), lora_targets="q_proj+v_proj", gpus=2), device="l40s")
    asked = []
    monkeypatch.setattr("steptime.api.measure.measure", lambda cases, **options: asked.extend(cases) or [])
    words = shlex.split(found.commands[0])
    cli(words[1], *words[2:])
    assert [case.replace(tokens=JOB.tokens, price=0.9).effective() for case in asked] == [found.best.case.effective()]


def test_no_command_is_printed_that_measure_would_refuse():
    found = steptime.plan(JOB, precision="fp8", device="h100-sxm", gpus=1)
    assert found.commands == ()
    assert "cannot confirm this: precision fp8" in found.notes[-1]


def test_a_config_is_kept_unless_a_flag_opens_it(cli, tmp_path):
    settings = {"base_model": "llama-3.2-1b", "micro_batch_size": 3, "sequence_len": 1024, "max_steps": 100}
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(settings | {"tiled_mlp": True}))
    command = ("plan train --device l40s --gpus 1,2 --format json --from-config", tmp_path / "a.yaml")
    kept = cli(*command)
    assert {(row["batch"], row["seq"], row["tokens"], row.get("fits")) for row in kept.json} == {
        (3, 1024, 307200, True)
    }
    assert "tiled_mlp" in kept.err
    opened = cli(*command, "--global-batch", 8).json
    assert {(row["global_batch"], row["tokens"]) for row in opened} == {(8, 100 * 8 * 1024)}


def test_one_price_covers_every_device_that_can_run_the_job():
    found = steptime.plan(Train(model="llama-3.2-1b", gpus=1, batch=1), price=1)
    priced = load_prices(1, None).hourly
    assert {"t4", "rtx-4090", "mi300x", "gb200"} <= priced.keys()
    assert {device.type for device in all_devices() if device.name in priced} == {"gpu"}
    assert "t4" in next(note for note in found.notes if note.startswith("Left out"))


def test_the_users_file_replaces_the_examples():
    assert load_prices(None, None).are_examples
    home().mkdir()
    (home() / "prices.toml").write_text('date = 2027-01-05\n[prices]\n"NVIDIA L40S" = 1.1\nb200 = 5')
    prices = load_prices(None, ["l40s"])
    assert (prices.hourly, prices.are_examples) == ({"l40s": 1.1}, False)
    assert prices.origin.endswith("dated 2027-01-05")


@pytest.mark.parametrize(
    ("text", "expected"), [("12h", 43200), ("90m", 5400), ("1h 30min", 5400), ("40ms", 0.04), (".5d", 43200)]
)
def test_durations(text, expected):
    assert seconds("deadline", text) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--tokens 1e8 --deadline 12", "with its unit"),
        ("--tokens 1e8 --deadline 0h", "above 0"),
        ("--tokens 1e8 --budget nan", "above 0"),
        ("--deadline 12h", "needs the job's size"),
        ("--global-batch 10 --gpus 4", "global batch of 10"),
        ("--global-batch 0", "counts sequences"),
        ("--sharding ddp,fdsp", "fdsp"),
        ("--gpus 3 --nodes 2", "evenly"),
        ("--price l40s:0.9 --device h100-sxm", "no price for h100-sxm"),
        ("--price l40s:0.9+l40s:1", "two prices"),
        ("--price h100:2", "ambiguous device"),
        ("--price -1", "cannot be '-1'"),
        ("--price 2,5", "cannot be '2,5'"),
        ("--price none.toml", "cannot read"),
        ("--device t4 --price 1", "no bf16"),
        ("--prompt 5", "a field of `steptime plan generate`"),
    ],
)
def test_bad_input_gets_one_line(cli, flags, complaint):
    outcome = cli(f"plan train llama-3.2-1b {flags}")
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert complaint in outcome.err


def test_a_limit_of_the_other_kind_is_refused():
    with pytest.raises(SteptimeError, match="rate does not apply to training"):
        steptime.plan(JOB, rate=3)


def test_a_winner_that_barely_fits_comes_with_the_price_of_room():
    job = JOB.replace(device="h100-sxm", gpus=1, checkpointing=False, price=2)
    lengths = predict_cases([job.replace(seq=seq, batch=8, accumulation=2) for seq in range(512, 1024, 16)])
    job = job.replace(seq=max(result.case.seq for result in lengths if result.fits))
    small, large = (steptime.predict(job.replace(batch=batch, accumulation=16 // batch)) for batch in (1, 8))
    found = steptime.plan(job, batch=[1, 8], global_batch=16)
    assert found.best.case.batch == 8
    assert "batch=1 accumulation=16 leaves" in found.notes[0]
    assert f"for {small.cost / large.cost - 1:.1%} more" in found.notes[0]
    assert "narrowly" not in " ".join(steptime.plan(job, batch=[1, 2], global_batch=16).notes)


@pytest.mark.parametrize(
    ("fields", "replicas"),
    [
        ({"context_parallel": 2}, {2: 1, 4: 2, 8: 4}),
        ({"tensor_parallel": 4}, {4: 1, 8: 2}),
        ({"objective": "grpo", "generation_gpus": 1}, {2: 1, 3: 2, 5: 4}),
    ],
)
def test_gpus_that_are_not_replicas_are_planned_for(fields, replicas):
    job = {"model": "llama-3.2-1b", "engine": "axolotl", "device": "h100-sxm", "seq": 1024, "tokens": 10**8, "price": 2}
    every = [
        Train(
            **job,
            **fields,
            gpus=gpus,
            batch=batch,
            accumulation=4 // (count * batch),
            sharding=how,
            checkpointing=again,
        )
        for gpus, count in replicas.items()
        for batch, how, again in product((1, 2, 4), ("ddp", "zero2", "fsdp"), (False, True))
        if count * batch <= 4
    ]
    found = steptime.plan(Train(**job), **fields, gpus=[1, *replicas], global_batch=4)
    assert found.best.cost == pytest.approx(min(one.cost for one in steptime.predict_cases(every) if one.fits))
    assert {choice.tags["global_batch"] for choice in found.choices} == {4}
    assert steptime.plan(Train(**job), **fields, global_batch=4).best.cost <= found.best.cost
    with pytest.raises(SteptimeError, match=f"the fewest is {min(replicas)}"):
        steptime.plan(Train(**job), **fields, gpus=1)


def test_every_divisor_of_the_global_batch_is_tried_as_a_gpu_count():
    job = Train(model="qwen3-32b", engine="unsloth", method="lora", objective="dpo", seq=512, tokens=10**8)
    free, listed = (
        steptime.plan(job, global_batch=48, price="l4:0.35", gpus=gpus) for gpus in (None, [1, 2, 3, 4, 6, 8, 16, 24])
    )
    assert free.best.cost == listed.best.cost
