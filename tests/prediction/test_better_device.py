"""A device that is better in every figure is never slower."""

import random

import pytest

from steptime import Generate, Op, Train, predict_cases
from steptime.prediction.job import prepare
from steptime.prediction.predictor import predict_jobs
from steptime.prediction.profile import load_profile
from steptime.spec.device import load_device

DEVICES = ("h100-sxm", "h100-nvl", "a100-pcie-80gb", "l40s", "rtx-4090", "gb200", "mi300x", "h20")
# Figures that rise together: a format's rate is compared with the others' to choose kernels.
FIGURES = (
    ("fp32_tflops", "tf32_tflops", "fp16_tflops", "bf16_tflops", "fp8_tflops", "fp4_tflops"),
    ("memory_gbps",),
    ("memory_mib",),
    ("l2_mb",),
    ("link_gbps",),
    ("host_link_gbps",),
)
TIMES = ("step_ms", "total_ms", "time_us")


def train(rng):
    return Train(
        model=rng.choice(["llama-3.2-1b", "qwen3-4b", "llama-3.1-8b"]),
        method=rng.choice(["full", "lora", "qlora"]),
        batch=rng.choice([1, 4]),
        seq=rng.choice([128, 1024, 4096]),
        gpus=rng.choice([1, 2, 8, 16]),
        checkpointing=rng.random() < 0.5,
    )


def generate(rng):
    return Generate(
        model=rng.choice(["llama-3.2-1b", "qwen3-8b", "qwen3-30b-a3b"]),
        engine=rng.choice(["vllm", "sglang"]),
        batch=rng.choice([1, 8, 64]),
        prompt=rng.choice([16, 128, 4000]),
        gpus=rng.choice([1, 2, 4, 8]),
        quantization=rng.choice([None, "int4"]),
    )


def op(rng):
    size, other = (rng.choice([1, 96, 1024, 5000, 16384]) for _ in range(2))
    shapes = [
        {"op": "gemm", "m": size, "n": other, "k": 4096},
        {"op": "add", "rows": size, "cols": other},
        {"op": "attention", "heads": 32, "head_dim": 128, "q_len": size, "kv_len": size + other},
        {"op": "all_reduce", "bytes": 8 * size * other, "gpus": rng.choice([2, 4, 8, 16])},
        {"op": "all_gather", "bytes": 8 * size * other, "gpus": rng.choice([2, 4, 8, 16])},
    ]
    return Op(**rng.choice(shapes))


def improved(device, rng):
    changes = {}
    for group in rng.sample(FIGURES, rng.randint(1, len(FIGURES))):
        factor = rng.choice([1.05, 1.3, 2])
        changes |= {name: type(value)(value * factor) for name in group if (value := getattr(device, name))}
    if "bf16_tflops" in changes and rng.random() < 0.5:
        # The added rate comes from more SMs.
        changes["sms"] = int(device.sms * changes["bf16_tflops"] / device.bf16_tflops)
    return changes


def time_of(result):
    return next(result.metrics[name] for name in TIMES if name in result.metrics)


@pytest.mark.parametrize("draw", [train, generate, op])
def test_better_figures_are_never_slower(draw):
    rng, profile, breaches, compared = random.Random(0), load_profile(), [], 0
    for _ in range(100):
        device = load_device(rng.choice(DEVICES))
        case, changes = draw(rng).replace(device=device.name), improved(device, rng)
        before, after = (
            predict_jobs([prepare(case, each)], profile)[0] for each in (device, device.model_copy(update=changes))
        )
        if before.fits:
            compared += 1
            if not after.fits or time_of(after) > time_of(before) * (1 + 1e-9):
                breaches.append((round(time_of(after) / time_of(before), 3), case.given(), changes))
    assert compared > 50
    assert breaches == []


@pytest.mark.parametrize(
    ("better", "worse"), [("h100-sxm", "h800"), ("a100-sxm-80gb", "a800-sxm-80gb"), ("h100-nvl", "h100-pcie")]
)
def test_nor_is_a_better_card_of_the_catalogue(better, worse):
    """Each may have constants fitted to its own measurements, so a tenth is allowed."""
    rng = random.Random(0)
    cases = [Generate(model="qwen3-30b-a3b", gpus=8, prompt=128)]
    cases += [draw(rng) for draw in (train, generate, op) for _ in range(20)]
    fast, slow = (predict_cases(case.replace(device=name) for case in cases) for name in (better, worse))
    ratios = [(time_of(one) / time_of(other), one.case.given()) for one, other in zip(fast, slow, strict=True)]
    assert [(round(ratio, 2), case) for ratio, case in ratios if ratio > 1.1] == []
