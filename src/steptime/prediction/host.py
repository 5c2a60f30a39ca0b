"""The constants of the machine and software that drive a step, whatever the engine."""

from steptime.spec.constant import Constant

CONSTANTS = (
    Constant("dispatch_us", "us", 18, 0.5, "host", "Host time for each kernel that eager Python code launches."),
    Constant("backward_dispatch_us", "us", 14, 0.5, "host", "The same in the backward pass, which autograd drives."),
    Constant("compiled_dispatch_us", "us", 18, 0.5, "host", "The same in a compiled graph."),
    Constant("micro_step_us", "us", 1000, 1.1, "host", "Between micro-steps: loading, logging, reading the loss."),
    Constant("module_walk_us", "us", 5, 1.0, "host", "What Trainer adds to that for each module; a bare loop, none."),
    Constant("gather_unit_us", "us", 600, 0.6, "host", "To gather and free one FSDP unit, in one pass."),
    Constant("gather_tensor_us", "us", 40, 0.8, "host", "What each of a unit's parameters adds to that."),
    Constant(
        "cache_flush_us",
        "us/GiB",
        6000,
        1.0,
        "host",
        "To free and regain the allocator's cache when FSDP is short.",
        quirk=True,
    ),
    Constant("crowded_share", "share", 0.65, 0.02, "host", "Of the GPU, the long-lived tensors at which that begins."),
    Constant("crowded_width_share", "share", 0.1, 0.1, "host", "How much more it takes to happen in every step."),
    # Kernel benchmarks replay one kernel with warm caches. This prior is what a real step's mix of kernels adds, fitted
    # to the vLLM and SGLang servers in aiconfigurator's silicon sample.
    Constant("graph_kernel_us", "us", 1.5, 0.7, "host", "For each kernel of a decode step in a CUDA graph."),
    Constant(
        "slowest_gpu_ratio", "ratio", 1.02, 0.02, "host", "Kernel time on the slowest of several GPUs against one."
    ),
    Constant(
        "optimizer_tensor_us",
        "us",
        45,
        1.1,
        "host",
        "The optimizer's host time for each tensor; a third of it if fused.",
    ),
    Constant("hand_over_us", "us", 1.5e7, 0.5, "engine", "To swap a GPU between a trainer's and a server's process."),
    Constant("refit_tensor_us", "us", 1500, 0.5, "engine", "To gather, convert and load one tensor between them."),
    Constant("optimizer_factor", "ratio", 1.05, 0.3, "host", "The optimizer's memory traffic against torch's own."),
    Constant("cpu_optimizer_us", "us/M", 600, 0.7, "host", "An offloaded update of a million parameters."),
    Constant("exposed_share", "share", 0.35, 0.6, "host", "Of overlapped transfers, what compute fails to hide.", 1),
    Constant("adapter_exposed_share", "share", 0.55, 0.4, "host", "The same in a step with adapters.", 1),
    Constant(
        "replay_tail_share", "share", 0.3, 1.2, "host", "1 if checkpoints replay whole layers, 0 if they stop early.", 1
    ),
    Constant(
        "queue_sharpness", "exponent", 4.5, 0.3, "host", "Host and device time add at 1, and overlap as it grows."
    ),
)
