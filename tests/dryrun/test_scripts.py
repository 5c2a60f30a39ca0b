"""Scripts as people write them, against sizes that follow from their shapes."""

import resource

import pytest

import steptime
from steptime import SteptimeError

MIB = 2**20
LOOP = """
optimizer = torch.optim.SGD(model.parameters())
for _ in range(100):
    {step}
    optimizer.step()
    optimizer.zero_grad()
"""


def loop(model, step):
    return f"model = {model}\n" + LOOP.format(step=step)


def roles(answer):
    return {part.role for part in answer.explanation.time}


def test_weights_gradients_and_state_follow_from_the_shapes(script, cli):
    path = script("""
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--width", type=int)
        width = parser.parse_args().width
        model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(8))).to("cuda")
        optimizer = torch.optim.AdamW(model.parameters())
        while True:
            loss = model(torch.randn(1, width).cuda()).sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            print(loss.item())
    """)
    outcome = cli("predict script", path, "--device", "h100-sxm,l4", "--format", "json", "--", "--width", 16384)
    large, small = outcome.json
    # A GiB in each layer: weights, gradients, two moments and foreach AdamW's temporary.
    assert large["peak_memory_bytes"] == pytest.approx(5 * 8 * 2**30, rel=1e-4)
    assert (large["fits"], small["fits"], large["params"]) == (True, False, 8 * 16384**2)
    assert large["step_ms_low"] < large["step_ms"] < large["step_ms_high"] < small["step_ms"]
    assert "batch" not in large
    assert "Running" in outcome.err


def test_time_and_memory_are_given_by_module_and_by_line(script, cli):
    path = script("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.small, self.large = nn.Linear(4096, 4096), nn.Linear(4096, 16 * 4096)
            def forward(self, x):
                x = self.small(x)
                return self.large(x)
        model = Net().cuda()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(9):
            model(torch.randn(8192, 4096, device="cuda")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    """)
    (answer,) = steptime.predict_script(path, device="h100-sxm")
    large, small = answer.modules[:2]
    assert (large.name, small.name, answer.lines[0].name) == ("large", "small", "train.py:10")
    # 16 times the FLOPs in each matmul, and three matmuls to the first layer's two.
    assert large.time_ms / small.time_ms == pytest.approx(24, rel=0.1)
    assert sum(share.memory_bytes for share in answer.modules) == answer.peak_memory_bytes
    shown = cli("predict script", path, "--device", "h100-sxm", "--explain").out
    assert all(text in shown for text in ("Step time", "Fits", "train.py:10", "matmul"))


def test_autocast_with_a_grad_scaler_takes_cudas_formats(dry_run):
    answer = dry_run("""
        model = nn.Linear(512, 512).cuda()
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cuda")
        data = torch.utils.data.TensorDataset(torch.randn(4096, 512), torch.randint(512, (4096,)))
        for x, y in torch.utils.data.DataLoader(data, 64, shuffle=True, num_workers=2, pin_memory=True):
            with torch.autocast("cuda"):
                hidden = model(x.to("cuda:0", non_blocking=True))
                assert hidden.is_cuda and hidden.dtype == torch.float16
                assert hidden.softmax(-1).dtype == hidden.pow(2).dtype == hidden.sum().dtype == torch.float32
                loss = nn.functional.cross_entropy(hidden, y.cuda())
            assert not torch.isnan(loss) and loss.cpu().device.type == "cpu"
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
    """)
    assert answer.case.precision == "fp16"
    assert answer.warnings == ()
    assert answer.explanation.memory["optimizer"] >= 2 * 4 * 512**2


@pytest.mark.parametrize(
    ("device", "dtype", "kv_heads", "writes_scores"),
    [("h100-sxm", "float16", 2, False), ("h100-sxm", "float32", 8, False), ("t4", "float16", 2, True)],
)
def test_attention_takes_the_kernel_that_cuda_would(dry_run, device, dtype, kv_heads, writes_scores):
    step = (
        f"q = model(torch.randn(1, 8, 4096, 64, device=0, dtype=torch.{dtype})); kv = q[:, :{kv_heads}]; "
        "nn.functional.scaled_dot_product_attention(q, kv, kv, is_causal=True, enable_gqa=True).sum().backward()"
    )
    answer = dry_run(loop(f"nn.Linear(64, 64).to('cuda', torch.{dtype})", step), device=device)
    assert (answer.peak_memory_bytes > 8 * 4096**2 * 2) == writes_scores
    assert ("attention" in roles(answer)) != writes_scores


def test_checkpointing_trades_memory_for_a_second_forward_pass(dry_run):
    model = "nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.Tanh()) for _ in range(16))).cuda()"
    x = "torch.randn(65536, 1024, device='cuda')"
    plain = dry_run(loop(model, f"model({x}).sum().backward()"))
    step = f"torch.utils.checkpoint.checkpoint_sequential(model, 4, {x}, use_reentrant=False).sum().backward()"
    checkpointed = dry_run(loop(model, step))
    # Of 16 outputs of 256 MiB, the last segment keeps its 4, and the other three only their inputs.
    assert plain.peak_memory_bytes - checkpointed.peak_memory_bytes == pytest.approx(9 * 256 * MIB, rel=0.05)
    # 47 matmuls, and 12 more to recompute three segments.
    assert checkpointed.step_ms / plain.step_ms == pytest.approx(59 / 47, rel=0.03)


def test_what_is_not_modelled_is_named(dry_run):
    step = "y = torch.fft.rfft(model(torch.randn(4096, 1024).cuda())).real; y[y > 0].sum().backward()"
    answer = dry_run(loop("torch.compile(nn.Linear(1024, 1024).cuda())", step))
    assert "_fft_r2c" in [share.name for share in answer.unmodelled]
    said = " ".join(answer.warnings)
    assert all(text in said for text in ("torch.compile", "indexing by a mask at train.py:7", "only by their bytes"))


def test_experts_get_equal_shares_of_the_tokens(dry_run):
    answer = dry_run("""
        router, expert = nn.Linear(1024, 8).cuda(), nn.Linear(1024, 1024).cuda()
        optimizer = torch.optim.SGD(expert.parameters())
        for _ in range(9):
            x = torch.randn(4096, 1024, device="cuda")
            chosen = router(x).topk(2).indices
            assert torch.zeros(4096, 8).cuda().scatter(1, chosen, 1).sum(0).tolist() == [1024] * 8
            rows = [x[(chosen == number).any(1)] for number in range(8)]
            assert [len(part) for part in rows] == [1024] * 8
            sum(expert(part).sum() for part in rows).backward()
            optimizer.step()
    """)
    assert "Shapes depend on the weights" in answer.warnings[0]
    assert sum(answer.syncs.values()) == 1 + 8


def test_a_triton_kernel_is_priced_by_its_tensors(dry_run):
    pytest.importorskip("triton")
    kernel = "import triton\n@triton.jit\ndef fancy(x, y):\n    pass\n"
    step = "y = model(torch.ones(2**20, 64).cuda()); fancy[(1,)](y, torch.empty_like(y)); y.sum().backward()"
    (share,) = dry_run(kernel + loop("nn.Linear(64, 64).cuda()", step)).unmodelled
    assert share.name == "fancy (Triton)"
    assert 1 < share.time_ms / (2 * 256 * MIB / 3350e6) < 2.5


DDP = """
    import os
    torch.distributed.init_process_group("nccl")
    rank = int(os.environ["LOCAL_RANK"])
    model = nn.parallel.DistributedDataParallel(nn.Linear(8192, 8192, bias=False).to(rank), device_ids=[rank])
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(9):
        model(torch.ones(1, 8192, device=rank)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def test_ddp_pays_for_its_buckets_and_their_reduction(dry_run):
    answer = dry_run(DDP, gpus=8)
    assert answer.peak_memory_bytes == pytest.approx(3 * 256 * MIB, rel=0.01)
    reduction = steptime.predict(steptime.Op(op="all_reduce", bytes=256 * MIB, gpus=8, device="h100-sxm"))
    exposed_us = sum(part.time_us for part in answer.explanation.time if part.group == "communication")
    assert 0.7 * reduction.time_us < exposed_us <= reduction.time_us


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (DDP, "give --gpus"),
        ("x = 1 / 0", r"train.py:3 with ZeroDivisionError"),
        ("def broken(:", "SyntaxError"),
        ("import argparse\np = argparse.ArgumentParser()\np.add_argument('data')\np.parse_args()", "required: data"),
        ("print('no model')", "ran nothing on the device"),
        ("nn.Linear(999, 999).cuda()(torch.ones(99, 7).cuda())", "RuntimeError"),
        ("torch.ones(3).to('cuda:1')", "one GPU"),
        ("from torch.distributed.fsdp import fully_shard\nfully_shard(nn.Linear(2, 2))", "FSDP cannot be dry-run"),
        ("torch.multiprocessing.spawn(print, nprocs=4)", "give --gpus 4"),
        ("import os\nos._exit(7)", "status 7"),
    ],
)
def test_a_failure_names_its_cause(dry_run, text, message):
    with pytest.raises(SteptimeError, match=message):
        dry_run(text)


def test_a_script_that_never_steps_is_stopped(dry_run):
    with pytest.raises(SteptimeError, match="raise --timeout"):
        dry_run("import time\ntime.sleep(60)", timeout_s=0.3)


def test_a_script_cannot_change_or_delete_the_users_files(dry_run, tmp_path):
    (tmp_path / "old").mkdir()
    kept = [tmp_path / name for name in ("model.pt", "model.safetensors", "raw.bin", "array.npy", "old/weights")]
    for path in kept:
        path.write_text("precious")
    saving = """
import json, os, pathlib, pickle, shutil, numpy, safetensors.torch
model = nn.Linear(512, 512).cuda()
torch.save(model.state_dict(), "model.pt")
torch.serialization.save(model, "model.pt", _use_new_zipfile_serialization=False)
safetensors.torch.save_file(model.state_dict(), "model.safetensors")
pickle.dump([1], open("raw.bin", "wb"))
numpy.save("array.npy", model.bias.detach().cpu().numpy())
torch.save(model.state_dict(), "draft.pt")
os.replace("draft.pt", "model.pt")
shutil.rmtree("old")
os.remove("raw.bin")
os.makedirs("runs/new")
pathlib.Path("runs/new/config.json").write_text("[5]")
assert json.load(open("runs/new/config.json")) == [5] and os.listdir("runs/new") == ["config.json"]
"""
    dry_run(saving + LOOP.format(step="model(torch.ones(512).cuda()).sum().backward()"))
    assert [path.read_text() for path in kept] == ["precious"] * len(kept)
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == {*kept, tmp_path / "train.py"}
    assert not (tmp_path / "runs").exists()


def test_the_hubs_cache_is_written_as_usual(dry_run, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "new" / "hub"))
    caching = """
import os, pathlib
os.makedirs("new/hub/snapshot")
os.chdir("new")
pathlib.Path("hub/draft").write_text("config")
os.rename("hub/draft", "hub/blob")
os.symlink("../blob", "hub/snapshot/config.json")
"""
    dry_run(caching + loop("nn.Linear(2, 2).cuda()", "model(torch.ones(2).cuda()).sum().backward()"))
    assert (tmp_path / "new/hub/snapshot/config.json").read_text() == "config"


def test_a_notebooks_step_is_predicted_and_its_model_left_alone():
    import torch

    model = torch.nn.Linear(1024, 1024, bias=False)
    optimizer, before = torch.optim.AdamW(model.parameters(), fused=True), model.weight.clone()

    def step():
        model(torch.ones(1, 1024)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    answer = steptime.predict_step(step, device="l40s")
    assert answer.peak_memory_bytes == pytest.approx(4 * 4 * MIB, rel=0.01)
    assert "as if the model and its inputs were on the GPU" in answer.warnings[0]
    assert torch.equal(model.weight, before)
    assert not optimizer.state


def test_a_limit_on_address_space_is_named(dry_run):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (2**39, limits[1]))
    try:
        with pytest.raises(SteptimeError, match=r"1 TiB of address space.*ulimit -v"):
            dry_run(loop("nn.Linear(2, 2).cuda()", "model(torch.ones(2).cuda()).sum().backward()"))
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
