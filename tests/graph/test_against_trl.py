"""The graph of engine trl against TRL's own trainers, on a CPU."""

import json
import multiprocessing
import os
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TrainerCallback

from steptime import Train
from steptime.graph.batch import Batch
from steptime.graph.workloads.train.run import training_run
from steptime.measurement.timer import Rule
from steptime.ops.gemm import Gemm
from steptime.prediction.job import prepare

trl = pytest.importorskip("trl")
trl_build = pytest.importorskip("steptime.measurement.trainers.trl_build")
trl_run = pytest.importorskip("steptime.measurement.trainers.trl_run")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="watches the CPU's kernels and allocator")

ONE_SAMPLE = Rule(min_warmup_s=0, max_warmup_s=0, min_time_s=0, max_time_s=0, min_samples=1)
# Its layers outweigh its embeddings and its logits, as a real model's do.
DEEP = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "vocab_size": 128}
DEEP |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64, "tie_word_embeddings": False}


@pytest.fixture(autouse=True)
def head_as_on_a_gpu(monkeypatch):
    """There it takes only the tokens that have labels."""
    monkeypatch.setattr("trl.trainer.utils._use_triton", lambda device: True)


def job_of(model, **fields):
    # A CPU keeps dropout's mask in the input's format, where a GPU keeps a byte.
    return prepare(Train(model=model, engine="trl", device="a100-sxm-80gb", lora_dropout=0, **fields))


class Matmuls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_):
            (m, k), (_, n) = args[-2].shape, args[-1].shape
            self.shapes.append((m, n, k))
        return func(*args, **(kwargs or {}))


class OneStep(TrainerCallback):
    def on_epoch_end(self, args, state, control, **_):
        control.should_training_stop = True


def first_step(case, folder):
    """The matmuls of a real step, and the bytes that it saves for backward."""
    model, saved = trl_build.build_model(case), {}
    trainer = trl_build.build_trainer(case, model, str(folder))
    trainer.add_callback(OneStep())
    # Without this, the first layer under adapters would be a special case, with no gradient for its input.
    model.enable_input_require_grads()
    weights = {tensor.untyped_storage()._cdata for tensor in (*model.parameters(), *model.buffers())}

    def pack(tensor):
        if tensor.untyped_storage()._cdata not in weights:
            saved[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    with Matmuls() as matmuls, torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        trainer.train()
    return SimpleNamespace(
        shapes=matmuls.shapes,
        saved_bytes=sum(storage.nbytes() for storage in saved.values()),
        trainable=sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
    )


def graph_gemms(job):
    gemms = Counter()
    for stage in job.graph.stages:
        for op, role, calls in () if stage.scaled_by else stage.launches:
            if isinstance(op, Gemm) and op.batch == 1 and role != "experts":
                gemms[(*sorted((op.m, op.n)), op.k)] += calls * stage.repeats
    return gemms


def real_gemms(case, shapes):
    """TRL's head skips each row's last position, which has no label. The graph rounds that up."""
    rows = case.batch * case.sample_sequences
    rounded = {rows * (case.seq - 1): rows * case.seq}
    shapes = ([rounded.get(size, size) for size in shape] for shape in shapes)
    return Counter((*sorted((m, n)), k) for m, n, k in shapes)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {}),
        ("llama", {"precision": "bf16", "method": "lora"}),
        ("llama", {"precision": "fp32", "objective": "dpo"}),
        ("qwen3", {"precision": "fp32", "objective": "dpo", "method": "lora"}),
        ("qwen3_moe", {"precision": "fp32"}),
    ],
)
def test_matmuls_and_saved_bytes(config_file, tmp_path, family, fields):
    # In fp32 a GPU's attention repeats grouped keys and pads to 32 tokens, and a CPU's does neither.
    job = job_of(config_file(family, num_key_value_heads=4), batch=3, seq=32, checkpointing=False, **fields)
    case, real = job.case, first_step(job.case, tmp_path)
    run = training_run(case, job.architecture, job.device)
    traced, batch = run.pass_over(case.seq, masked=False), Batch.of(case.batch * case.sample_sequences, case.seq)
    assert graph_gemms(job) == real_gemms(case, real.shapes)
    assert (traced.saved + traced.ends_saved).at(batch) == pytest.approx(real.saved_bytes, rel=0.03)
    assert run.weights.trainable_params == real.trainable


def test_matmuls_with_checkpointing_and_a_head_of_two_tiles(config_file, tmp_path):
    job = job_of(config_file("llama", vocab_size=33_000), batch=1, seq=7, precision="fp32")
    assert graph_gemms(job) == real_gemms(job.case, first_step(job.case, tmp_path).shapes)


def test_matmuls_of_grpo_from_generation_to_the_last_update(config_file, tmp_path):
    fields = {"objective": "grpo", "rollouts": 6, "accumulation": 1, "new_tokens": 4, "reference": True}
    job = job_of(config_file("llama"), batch=3, seq=25, precision="fp32", **fields)
    assert graph_gemms(job) == real_gemms(job.case, first_step(job.case, tmp_path).shapes)


@pytest.fixture
def deep(config_file, monkeypatch):
    # A tile of logits is 32,768 words wide however few there are, and it would dwarf this model.
    monkeypatch.setattr("steptime.graph.blocks.loss._TILE_WORDS", DEEP["vocab_size"])
    monkeypatch.setattr("trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE", DEEP["vocab_size"])
    return config_file("llama", **DEEP)


def real_peak(case):
    return trl_run.measure_trl(case, ONE_SAMPLE, False).peak_memory_bytes


@pytest.mark.parametrize(
    "fields", [{"batch": 2, "seq": 64, "checkpointing": False}, {"batch": 1, "seq": 8, "objective": "dpo"}]
)
def test_peak_memory(deep, fields):
    job = job_of(deep, precision="fp32", **fields)
    assert job.graph.memory.peak_bytes == pytest.approx(real_peak(job.case), rel=0.05)


def as_on_two_gpus(rank, folder, cases):
    """One rank. accelerate shards only on accelerators, so it is told that these processes are GPUs."""
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "ACCELERATE_TORCH_DEVICE": "cpu"}
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), 2), rank=rank, world_size=2)
    stage_collectives()
    (folder / f"{rank}.json").write_text(json.dumps([real_peak(case) for case in cases]))


def stage_collectives():
    """gloo copies what it gathers or scatters, and NCCL does not. So they pass through a buffer that is not counted."""
    staging = torch.empty(2**21)

    def all_gather(output_tensor, input_tensor, *_, **__):
        parts = staging[: output_tensor.numel()].zero_().view(2, -1)
        parts[dist.get_rank()] = input_tensor
        dist.all_reduce(parts)
        output_tensor.copy_(parts.view(-1))

    def reduce_scatter(output, input, *_, op, **__):
        parts = staging[: input.numel()].copy_(input).view(2, -1)
        dist.all_reduce(parts, op)
        output.copy_(parts[dist.get_rank()])

    dist.all_gather_single, dist.reduce_scatter_single = all_gather, reduce_scatter


@pytest.mark.skipif(not hasattr(dist, "all_gather_single"), reason="FSDP2 in this torch calls other collectives")
def test_peak_memory_on_two_fsdp2_ranks(deep, tmp_path):
    shared = {"gpus": 2, "sharding": "fsdp", "precision": "fp32", "batch": 1, "seq": 8}
    variants = [
        {"precision": "amp-bf16"},
        {"accumulation": 2},
        {"objective": "dpo"},
        {"seq": 128, "checkpointing": False},
    ]
    jobs = [job_of(deep, **shared | fields) for fields in variants]
    # Forks inherit what is imported by now.
    assert trl.SFTTrainer
    fork, cases = multiprocessing.get_context("fork"), [job.case for job in jobs]
    ranks = [fork.Process(target=as_on_two_gpus, args=(rank, tmp_path, cases)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(300)
        rank.kill()
    real = json.loads((tmp_path / "0.json").read_text())
    assert [job.graph.memory.peak_bytes for job in jobs] == pytest.approx(real, rel=0.05)
