"""An oracle for parallel training: one rank of torch's own parallelisms, set up as torchtitan sets them up.

The process group is torch's fake one, so collectives have their real sizes and move no data.
"""

import weakref
from collections import Counter
from contextlib import contextmanager
from functools import partial
from itertools import count

import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel
from torch.distributed.tensor.experimental._context_parallel import _attention as ring
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

aten, functional, c10d = torch.ops.aten, torch.ops._c10d_functional, torch.ops.c10d
FLASH = aten._scaled_dot_product_flash_attention_for_cpu.default
FLASH_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
COLLECTIVES = {
    functional.all_reduce: "all_reduce",
    functional.all_gather_into_tensor: "all_gather",
    functional.reduce_scatter_tensor: "reduce_scatter",
    functional.all_to_all_single: "send",
    c10d.allreduce_: "all_reduce",
    c10d._allgather_base_: "all_gather",
    c10d._reduce_scatter_base_: "reduce_scatter",
    c10d.send: "send",
}


class Watcher(TorchDispatchMode):
    """Sees this rank's own tensors: collectives by their whole buffer, matmuls by shape, and the bytes alive."""

    def __init__(self, model):
        super().__init__()
        self.collectives, self.gemms, self.pairs, self.alive = Counter(), Counter(), 0, {}
        weights = (weight.to_local() if isinstance(weight, DTensor) else weight for weight in model.parameters())
        self.weights = {weight.untyped_storage()._cdata for weight in weights}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types or AsyncCollectiveTensor in types:
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        if func is c10d.recv_.default:
            # Nothing arrives. A pipeline's ranks vote on whether all know their shapes, and 1 is yes.
            args[0][0].fill_(1)
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
        # DTensor works out its layouts on fake tensors.
        if any(isinstance(tensor, FakeTensor) or tensor.is_meta for tensor in tensors):
            return result
        if name := COLLECTIVES.get(func.overloadpacket):
            self.collectives[name, max(tensor.nbytes for tensor in tensors)] += 1
        elif func is aten.mm.default:
            (m, k), (_, n) = args[0].shape, args[1].shape
            self.gemms[(*sorted((m, n)), k)] += 1
        elif func is FLASH:
            is_causal = args[4] if len(args) > 4 else (kwargs or {}).get("is_causal")
            self.pairs += args[0].shape[0] * args[0].shape[2] * args[1].shape[2] / (2 if is_causal else 1)
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor:
                self.follow(tensor.untyped_storage())
        return result

    def follow(self, storage):
        if storage._cdata not in self.alive and storage._cdata not in self.weights:
            self.alive[storage._cdata] = storage.nbytes()
            weakref.finalize(storage, self.alive.pop, storage._cdata)


class RingAttention(torch.autograd.Function):
    """torch's context_parallel() binds its ring only to CUDA kernels. This binds the same ring to the CPU's."""

    @staticmethod
    def forward(ctx, *operands):
        output, log_sum = ring._templated_ring_attention(dist.group.WORLD, 2, FLASH, *operands, is_causal=True)
        ctx.save_for_backward(*operands, output, log_sum)
        return output

    @staticmethod
    def backward(ctx, gradient):
        operands = (gradient, "grad_out", *ctx.saved_tensors)
        return ring._templated_ring_attention_backward(dist.group.WORLD, 2, flash_backward, *operands, is_causal=True)


def flash_backward(*, grad_out, query, key, value, out, logsumexp, is_causal):
    return FLASH_BACKWARD(grad_out, query, key, value, out, logsumexp, 0.0, is_causal)


class Attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        hidden, self.head_dim = config["hidden_size"], config["head_dim"]
        queries, keys = (config[name] * self.head_dim for name in ("num_attention_heads", "num_key_value_heads"))
        self.q, self.k, self.v = (nn.Linear(hidden, width, bias=False) for width in (queries, keys, keys))
        self.o = nn.Linear(queries, hidden, bias=False)
        self.kernel = partial(nn.functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True)

    def forward(self, x):
        heads = (linear(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for linear in (self.q, self.k, self.v))
        return self.o(self.kernel(*heads).transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, config):
        super().__init__()
        hidden, width = config["hidden_size"], config["intermediate_size"]
        self.gate, self.up = nn.Linear(hidden, width, bias=False), nn.Linear(hidden, width, bias=False)
        self.down = nn.Linear(width, hidden, bias=False)

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


def norm(config):
    """RMSNorm is one kernel only on a GPU. LayerNorm is one here too, and like it saves its input."""
    return nn.LayerNorm(config["hidden_size"], bias=False)


class Layer(nn.Module):
    """Llama's, without the rotary embedding, which sends nothing and saves nothing."""

    def __init__(self, config):
        super().__init__()
        self.attention_norm, self.attention = norm(config), Attention(config)
        self.mlp_norm, self.mlp = norm(config), Mlp(config)

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Llama(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embedding = nn.Embedding(config["vocab_size"], config["hidden_size"])
        self.layers = nn.Sequential(*(Layer(config) for _ in range(config["num_hidden_layers"])))
        self.norm, self.head = norm(config), nn.Linear(config["hidden_size"], config["vocab_size"], bias=False)

    def forward(self, ids):
        return self.head(self.norm(self.layers(self.embedding(ids))))


@contextmanager
def as_rank(rank, gpus):
    dist.init_process_group("fake", rank=rank, world_size=gpus, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def split_tensors(model, case):
    between = Shard(1) if case.sequence_parallel else Replicate()
    gathered = partial(parallel.PrepareModuleInput, input_layouts=between, desired_input_layouts=Replicate())
    plan = {
        "embedding": parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        "layers.*.attention": gathered(),
        "layers.*.mlp": gathered(),
        "layers.*.attention.[qkv]": parallel.ColwiseParallel(),
        "layers.*.mlp.gate": parallel.ColwiseParallel(),
        "layers.*.mlp.up": parallel.ColwiseParallel(),
        "layers.*.attention.o": parallel.RowwiseParallel(output_layouts=between),
        "layers.*.mlp.down": parallel.RowwiseParallel(output_layouts=between),
        "head": parallel.ColwiseParallel(input_layouts=between),
    }
    if case.sequence_parallel:
        plan |= {name: parallel.SequenceParallel(use_local_output=True) for name in ("norm", "layers.*.*_norm")}
    parallel.parallelize_module(model, init_device_mesh("cpu", (case.tensor_parallel,)), plan, src_data_rank=None)


def selective_contexts():
    """torchtitan's per-operator policy: it keeps attention, reduce-scatters, and the first of every two matmuls."""
    matmuls = {False: count(), True: count()}

    def policy(context, func, *args, **kwargs):
        keeps = func in (FLASH, functional.reduce_scatter_tensor.default)
        if func is aten.mm.default:
            keeps = next(matmuls[context.is_recompute]) % 2 == 0
        return CheckpointPolicy.MUST_SAVE if keeps else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def one_pass(config, case, rank=0):
    """A forward and a backward pass under tensor or context parallelism. `saved_bytes` is all that lives between."""
    with as_rank(rank, case.gpus):
        model = Llama(config).bfloat16()
        if case.tensor_parallel > 1:
            split_tensors(model, case)
        for number, layer in enumerate(model.layers):
            if case.context_parallel > 1:
                layer.attention.kernel = RingAttention.apply
            if case.checkpointing:
                selective = {"context_fn": selective_contexts} if case.checkpointing == "selective" else {}
                model.layers[number] = checkpoint_wrapper(layer, preserve_rng_state=False, **selective)
        ids = torch.zeros(case.batch, case.seq // case.context_parallel, dtype=torch.long)
        with Watcher(model) as watcher:
            loss = model(ids).sum()
            watcher.saved_bytes, watcher.forward_pairs = sum(watcher.alive.values()), watcher.pairs
            loss.backward()
    return watcher


def sharded_step(config, case):
    """A step's passes under FSDP2, with fp32 shards that are gathered in bf16. HSDP shards within a node."""
    with as_rank(0, case.gpus):
        shape = (case.nodes, case.gpus // case.nodes) if case.sharding == "hsdp" else (case.gpus,)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
        model = Llama(config)
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        with Watcher(model) as watcher:
            for _ in range(case.accumulation):
                model(torch.zeros(case.batch, case.seq, dtype=torch.long)).sum().backward()
    return watcher


def pipelined_step(config, case, rank):
    """A step of one rank. `in_flight` is the most micro-batches' worth of its layers that had yet to run backward."""
    ranks, chunks = case.pipeline_parallel, case.virtual_stages
    last, depth = ranks * chunks - 1, config["num_hidden_layers"] // (ranks * chunks)
    ids = torch.zeros(case.batch, case.seq, dtype=torch.long)
    stream = torch.zeros(case.batch, case.seq, config["hidden_size"], dtype=torch.bfloat16, requires_grad=True)
    logits = stream.new_zeros(case.batch, case.seq, config["vocab_size"], requires_grad=True)
    waiting = [0]

    def on_forward(module, inputs, output):
        waiting.append(waiting[-1] + 1)
        output.register_hook(lambda gradient: waiting.append(waiting[-1] - 1))

    def stage(number):
        model = Llama(config | {"num_hidden_layers": depth}).bfloat16()
        first_part, last_part = [model.embedding] if number == 0 else [], [model.norm, model.head]
        part = nn.Sequential(*first_part, model.layers, *(last_part if number == last else []))
        part.register_forward_hook(on_forward)
        ends = {"input_args": ids if number == 0 else stream, "output_args": logits if number == last else stream}
        return PipelineStage(part, number, last + 1, torch.device("cpu"), **ends)

    with as_rank(rank, ranks):
        stages = [stage(number) for number in range(rank, last + 1, ranks)]
        kind, its_stages = (ScheduleInterleaved1F1B, stages) if chunks > 1 else (Schedule1F1B, stages[0])
        schedule = kind(its_stages, case.accumulation, loss_fn=lambda output, target: output.sum())
        batch = ids.repeat(case.accumulation, 1)
        with Watcher(nn.ModuleList(stage.submod for stage in stages)) as watcher:
            schedule.step(*[batch] if rank == 0 else [], target=batch if rank == ranks - 1 else None)
    watcher.in_flight = max(waiting) / chunks
    return watcher
